//! Lines of the user's source files, where those are at hand.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read};

use super::record::Frame;

/// In bytes. Generated code may be one line of any length.
const LONGEST_LINE: u64 = 2000;

/// The frame's line and up to `context` lines on each side, each with its number. It is empty if
/// the file cannot be read, or is too short to be the one that was compiled.
pub fn excerpt(frame: &Frame, context: u32) -> Vec<(u32, String)> {
    let read = || {
        let (path, line) = (frame.file.as_ref()?, frame.line?);
        // Opening a pipe would block.
        fs::metadata(path).ok().filter(fs::Metadata::is_file)?;
        let mut file = BufReader::new(File::open(path).ok()?);
        let mut lines = Vec::new();
        for number in 1..=line.saturating_add(context) {
            if file.fill_buf().ok()?.is_empty() {
                break;
            }
            if number < line.saturating_sub(context) {
                file.skip_until(b'\n').ok()?;
            } else {
                lines.push((number, next_line(&mut file)?));
            }
        }
        Some(lines).filter(|lines| lines.iter().any(|&(number, _)| number == line))
    };
    read().unwrap_or_default()
}

fn next_line(file: &mut impl BufRead) -> Option<String> {
    let mut bytes = Vec::new();
    file.take(LONGEST_LINE).read_until(b'\n', &mut bytes).ok()?;
    if !bytes.ends_with(b"\n") && file.skip_until(b'\n').ok()? > 1 {
        bytes.extend(b"...");
    }
    Some(
        String::from_utf8_lossy(&bytes)
            .trim_end()
            .replace('\t', "    "),
    )
}

#[test]
fn an_excerpt_has_the_lines_that_exist() {
    let around = |file: &str, line| {
        let frame = Frame {
            file: Some(file.into()),
            line: Some(line),
            ..Frame::default()
        };
        excerpt(&frame, 2)
    };
    let this = concat!(env!("CARGO_MANIFEST_DIR"), "/report/source.rs");
    let lines = (1..).zip(include_str!("source.rs").lines().map(String::from));
    assert_eq!(around(this, 2), lines.take(4).collect::<Vec<_>>());
    for (file, line) in [(this, 0), (this, u32::MAX), ("/dev/zero", 1), ("gone.c", 1)] {
        assert_eq!(around(file, line), []);
    }
}
