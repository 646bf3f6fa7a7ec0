//! Findings as people read them, laid out as the LLVM sanitizers do.

use std::borrow::Cow;
use std::fmt::{self, Display, Write};

use super::fold::{self, Row};
use super::record::{Finding, Frame};
use crate::options::{Color, Options};

/// What follows a report that [has no line](Finding::lacks_line).
pub const DEBUG_INFO: &str = "HINT: compile with -g, and the report names your files and lines.\n";

/// What a report of leaks ends with.
pub const LEAK_REMEDIES: &str = "\
HINT: if a buffer is meant to last, pass it to devsan_ignore(), or suppress it with leak:FUNCTION.
      If a test fills a cache that is freed before exit, set defer_leaks=1.
";

#[derive(Clone, Copy)]
pub struct Style {
    /// Use terminal colours.
    pub color: bool,
    /// Fold no frames and shorten no names.
    pub full: bool,
}

pub const RED: &str = "1;31";
pub const GREEN: &str = "1;32";
const YELLOW: &str = "1;33";
const BLUE: &str = "1;34";
const MAGENTA: &str = "1;35";
const BOLD: &str = "1";
const DIM: &str = "2";

impl Style {
    pub const PLAIN: Self = Self {
        color: false,
        full: false,
    };

    /// For text that goes to a file or a caller.
    pub fn uncolored(options: &Options) -> Self {
        Self {
            color: false,
            full: options.full_stacks,
        }
    }

    /// By default there is colour on a terminal, unless the environment asks for none.
    pub fn choose(options: &Options, stream: &impl std::io::IsTerminal) -> Self {
        let refused = std::env::var_os("NO_COLOR").is_some_and(|value| !value.is_empty())
            || std::env::var_os("TERM").is_some_and(|name| name == "dumb");
        let automatic = options.color == Color::Auto && !refused && stream.is_terminal();
        Self {
            color: automatic || options.color == Color::Always,
            ..Self::uncolored(options)
        }
    }

    /// Appends one line. Whatever `text` holds, it stays one line of inert text.
    pub fn line(self, out: &mut String, color: &str, text: impl Display) {
        let text = inert(&text.to_string());
        let _ = if self.color && !color.is_empty() {
            writeln!(out, "\x1b[{color}m{text}\x1b[0m")
        } else {
            writeln!(out, "{text}")
        };
    }

    /// The whole report. `remarks` are lines to put before the summary.
    pub fn finding(self, pid: u32, finding: &Finding, remarks: &[String]) -> String {
        let mut out = String::new();
        let Finding { kind, address, .. } = finding;
        let place = if *address == 0 {
            String::new()
        } else {
            format!(" on {address:#x}")
        };
        self.line(
            &mut out,
            RED,
            format_args!("=={pid}==ERROR: DevSanitizer: {kind}{place}"),
        );
        for (index, (message, stack)) in finding.passages().into_iter().enumerate() {
            let color = if index == 0 { BLUE } else { MAGENTA };
            self.line(&mut out, color, self.sentence(finding, message));
            self.stack(&mut out, self.rows_in(finding, stack), stack);
        }
        if let Some(scope) = &finding.scope {
            self.line(&mut out, "", format_args!("in scope {scope}"));
        }
        for remark in remarks {
            self.line(&mut out, "", remark);
        }
        self.line(
            &mut out,
            BOLD,
            format_args!("SUMMARY: DevSanitizer: {}", self.headline(finding)),
        );
        out
    }

    pub fn warning(self, pid: u32, message: &str) -> String {
        let mut out = String::new();
        self.line(
            &mut out,
            YELLOW,
            format_args!("=={pid}==WARNING: DevSanitizer: {message}"),
        );
        out
    }

    pub fn note(self, pid: u32, message: &str) -> String {
        let mut out = String::new();
        self.line(
            &mut out,
            "",
            format_args!("=={pid}==NOTE: DevSanitizer: {message}"),
        );
        out
    }

    /// One of the finding's messages, in which the names of kernels may be long.
    pub fn sentence(self, finding: &Finding, message: &str) -> String {
        let shorten = |text: String, kernel: &String| text.replace(kernel, &self.name(kernel));
        finding.kernels.iter().fold(message.into(), shorten)
    }

    pub(super) fn name(self, name: &str) -> Cow<'_, str> {
        if self.full {
            name.into()
        } else {
            fold::short_name(name)
        }
    }

    pub(super) fn rows(self, frames: &[Frame]) -> Vec<Row> {
        if self.full {
            (0..frames.len()).map(Row::Frame).collect()
        } else {
            fold::rows(frames)
        }
    }

    /// A stack with nothing of the user's is of no interest beside one that has.
    pub(super) fn rows_in(self, finding: &Finding, frames: &[Frame]) -> Vec<Row> {
        let has_own = |frames: &[Frame]| frames.iter().any(Frame::is_own);
        if !self.full && frames.len() > 1 && !has_own(frames) && finding.stacks().any(has_own) {
            return vec![Row::Folded(0..frames.len())];
        }
        self.rows(frames)
    }

    fn stack(self, out: &mut String, rows: Vec<Row>, frames: &[Frame]) {
        for row in rows {
            match row {
                Row::Frame(index) => self.frame(out, index, &frames[index]),
                Row::Folded(run) => {
                    let (first, last, places) =
                        (run.start, run.end - 1, fold::places(&frames[run]));
                    self.line(
                        out,
                        DIM,
                        format_args!("    #{first} to #{last} in {places}"),
                    );
                }
            }
        }
    }

    fn frame(self, out: &mut String, index: usize, frame: &Frame) {
        let address = frame.address.map(|address| format!(" {address:#x}"));
        let function = frame.function.as_ref();
        let function = function.map(|name| format!(" in {}", self.name(name)));
        let (address, function) = (address.unwrap_or_default(), function.unwrap_or_default());
        self.line(
            out,
            if frame.is_own() { "" } else { DIM },
            format_args!("    #{index}{address}{function} {}", location(frame)),
        );
        if let Some((line, source)) = frame.line.zip(frame.source.as_ref()) {
            self.line(out, BOLD, format_args!("       {line} | {source}"));
        }
    }

    fn headline(self, finding: &Finding) -> String {
        let mut text = finding.kind.clone();
        if let Some(site) = finding.site() {
            let _ = write!(text, " {}", location(site));
            if let Some(function) = &site.function {
                let _ = write!(text, " in {}", self.name(function));
            }
        }
        let is_named = |kernel: &&String| {
            finding
                .site()
                .is_some_and(|site| site.function.as_ref() == Some(kernel))
        };
        if let Some(kernel) = finding.suspect.as_ref().filter(|kernel| !is_named(kernel)) {
            let _ = write!(text, ", kernel {}", self.name(kernel));
        }
        inert(&text)
    }
}

/// `KIND FILE:LINE:COLUMN in FUNCTION, kernel SUSPECT`, as far as known.
pub fn headline(finding: &Finding) -> String {
    Style::PLAIN.headline(finding)
}

/// The line by which fuzzers tell crashes apart. The stack of the abort itself cannot: it is the
/// same for every leak of a scope.
pub fn dedup_token(finding: &Finding) -> String {
    // A binding's own wrappers are often three deep.
    let frames = finding.callers().into_iter().take(5);
    frames.fold(format!("DEDUP_TOKEN: {}", finding.kind), |token, frame| {
        let function = frame.function.as_deref().unwrap_or_default();
        let place = frame.line.map(u64::from).or(frame.offset).unwrap_or(0);
        format!("{token}--{function}:{place}")
    })
}

/// `FILE:LINE:COLUMN`, or else `(MODULE+OFFSET)`.
pub fn location(frame: &Frame) -> impl Display {
    fmt::from_fn(move |out| match (&frame.file, &frame.module) {
        (Some(file), _) => {
            out.write_str(file)?;
            let mut numbers = [frame.line, frame.column]
                .into_iter()
                .map_while(|number| number);
            numbers.try_for_each(|number| write!(out, ":{number}"))
        }
        (None, Some(module)) => write!(out, "({module}+{:#x})", frame.offset.unwrap_or(0)),
        (None, None) => out.write_str("(<unknown module>)"),
    })
}

/// Spells out the characters that would steer a terminal, reorder text or break an XML parser.
pub fn inert(text: &str) -> String {
    let mut out = String::with_capacity(text.len());
    for c in text.chars() {
        match c {
            '\0'..='\x1f'
            | '\x7f'..='\u{9f}'
            | '\u{2028}'..='\u{202e}'
            | '\u{2066}'..='\u{2069}'
            | '\u{fffe}'..='\u{ffff}' => out.extend(c.escape_default()),
            _ => out.push(c),
        }
    }
    out
}

/// `1 copy`, `2 copies`.
pub fn counted(count: u64, noun: &str) -> String {
    match (count, noun.strip_suffix('y')) {
        (1, _) => format!("1 {noun}"),
        (_, Some(stem)) => format!("{count} {stem}ies"),
        _ if noun.ends_with('s') || noun.ends_with("ch") => format!("{count} {noun}es"),
        _ => format!("{count} {noun}s"),
    }
}
