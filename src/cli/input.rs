//! Gives each of several runs the same standard input.

use std::fs::File;
use std::io::{self, IsTerminal, Read, Seek, SeekFrom, Write};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::process::Stdio;

use super::child::Signals;

pub(super) enum Input {
    /// A person types it each time.
    Terminal,
    /// It is read again from this offset.
    Seekable(File, u64),
    /// A pipe, which the first run reads through the launcher. Later runs get a copy of what has passed.
    Stream { source: Option<File>, copy: PathBuf },
}

impl Input {
    /// A copy goes into `folder`, if one is needed.
    pub fn new(folder: &Path) -> io::Result<Self> {
        let mut source = File::from(io::stdin().as_fd().try_clone_to_owned()?);
        Ok(match source.stream_position() {
            _ if source.is_terminal() => Self::Terminal,
            Ok(offset) => Self::Seekable(source, offset),
            Err(_) => Self::Stream {
                source: Some(source),
                copy: folder.join("input"),
            },
        })
    }

    pub fn for_next_run(&mut self) -> io::Result<Stdio> {
        match self {
            Self::Terminal => Ok(Stdio::inherit()),
            Self::Seekable(file, offset) => file
                .seek(SeekFrom::Start(*offset))
                .map(|_| Stdio::inherit()),
            Self::Stream { source, copy } => match source.take() {
                Some(source) => tee(source, File::create(copy)?),
                None => File::open(copy).map(Stdio::from),
            },
        }
    }
}

/// Reads no further ahead than a pipe holds, as the input may never end.
fn tee(mut source: File, mut copy: File) -> io::Result<Stdio> {
    let (reader, mut writer) = io::pipe()?;
    // A thread starts with its parent's mask, and this one must leave every signal to the launcher.
    let _blocked = Signals::take();
    std::thread::spawn(move || {
        let mut buffer = [0; 8192];
        while let len @ 1.. = source.read(&mut buffer)? {
            copy.write_all(&buffer[..len])?;
            writer.write_all(&buffer[..len])?;
        }
        io::Result::Ok(())
    });
    Ok(reader.into())
}
