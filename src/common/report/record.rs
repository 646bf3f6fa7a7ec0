//! What is stored: plain values that mean the same outside the process they came from.
//!
//! Each [`Record`] is one line of a report file. Readers ignore fields and events that they do
//! not know, so only a change of meaning needs a new [`VERSION`]. Reading a record twice has the
//! effect of reading it once: every count is a running total.

use serde::{Deserialize, Serialize};

use super::memory::Profile;
use crate::options::sensitivity::Sensitivity;

/// The version of the report format.
pub const VERSION: u32 = 1;

/// The variable by which launchers ask the processes below them for reports. Each line is a path
/// prefix, to which a process appends its own file name.
pub const LAUNCHERS: &str = "DEVSAN_LAUNCHERS";

/// The exit code, and the reason, when `require_device` fails a run.
pub const UNCHECKED_EXIT: u8 = 24;
pub const POOL_STAYED_ON: &str = "pools=off could not be honoured, so the run fails";
pub const NO_DEVICE_MESSAGE: &str =
    "require_device is on, but no device call was checked; `devsan doctor PROGRAM` may say why";

/// A name that no other thread, process or host will pick.
pub fn unique_name() -> String {
    use std::hash::{BuildHasher, RandomState};
    // A forked child has its parent's random keys, but not its id.
    format!("{:016x}", RandomState::new().hash_one(std::process::id()))
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Record {
    /// The format's version. The key also tells our files from others.
    pub devsan: u32,
    #[serde(flatten)]
    pub process: Process,
    #[serde(flatten)]
    pub event: Event,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Process {
    /// Random, because containers repeat host names and process ids alike.
    #[serde(rename = "process")]
    pub token: String,
    pub host: String,
    pub pid: u32,
    /// Its place in an MPI or Slurm job.
    pub rank: Option<u32>,
    pub program: String,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(tag = "event", rename_all = "snake_case")]
pub enum Event {
    /// The first occurrence of a finding. `id` counts from 0 in each process.
    Finding {
        id: usize,
        finding: Box<Finding>,
    },
    /// Finding `id` has now occurred `count` times, this time in `scope`.
    Repeat {
        id: usize,
        count: u64,
        scope: Option<String>,
        /// For a leak, the most that one occurrence has lost.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        leaked_bytes: Option<u64>,
    },
    /// One of the repeats of finding `id` had a buffer that was allocated elsewhere.
    OtherBuffer {
        id: usize,
        finding: Box<Finding>,
    },
    /// A redzone or a fault has shown the bug of finding `id` again. A rule that hides either hides both.
    Echo {
        id: usize,
        finding: Box<Finding>,
    },
    /// This rule has now hidden `count` distinct findings.
    Suppressed {
        rule: String,
        count: u64,
    },
    /// The rule for its fingerprint has hidden this finding. No other process may need that rule for
    /// another line.
    Hidden {
        finding: Box<Finding>,
    },
    /// A later one replaces an earlier one. Without any, the process has the defaults.
    Options {
        options: Sensitivity,
    },
    Warning {
        message: String,
    },
    /// A client's pool is on, and hides what the message says.
    Pool {
        message: String,
        /// `pools=off` was given, so the run fails.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        is_unwanted: bool,
    },
    /// A check was left out, so that the program would work as it does without devsan.
    Limit {
        message: String,
    },
    /// The record's `program` was started with no devsan in its environment. Its other fields are empty.
    Unchecked,
    /// The GPU of this runtime was one of devsan's simulated ones.
    Simulated {
        gpu: String,
    },
    Totals(Totals),
    /// Under `memory=1`. A later one replaces an earlier one.
    Memory {
        memory: Box<Profile>,
    },
    /// An allocation failed for lack of memory. The lines say who held it.
    Shortage {
        lines: Vec<String>,
    },
    /// The process reached its exit handlers.
    End {
        leak_check: bool,
    },
    /// Written by a later release.
    #[serde(other)]
    Unknown,
}

/// The line of an [`Event::Unchecked`], made in `buffer` by a caller that must not allocate.
pub fn unchecked_line<'a>(program: &str, buffer: &'a mut [u8]) -> std::io::Result<&'a [u8]> {
    use std::io::Write;
    let mut line = std::io::Cursor::new(buffer);
    write!(
        line,
        r#"{{"devsan":{VERSION},"process":"","host":"","pid":0,"event":"unchecked","program":"#
    )?;
    serde_json::to_writer(&mut line, program)?;
    line.write_all(b"}\n")?;
    let len = line.position() as usize;
    Ok(&line.into_inner()[..len])
}

/// How much has been checked.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Totals {
    pub allocations: u64,
    pub copies: u64,
    /// Frees, launches and the like.
    pub other_calls: u64,
    /// The allocations that got guard pages.
    #[serde(default, skip_serializing_if = "is_none")]
    pub guarded: u64,
    /// The allocations that got less padding, as `padding_mb` was used up.
    #[serde(default, skip_serializing_if = "is_none")]
    pub over_budget: u64,
    /// The launches of the program's own kernels that ran with checks, and without.
    #[serde(default, skip_serializing_if = "is_none")]
    pub checked_launches: u64,
    #[serde(default, skip_serializing_if = "is_none")]
    pub unchecked_launches: u64,
    /// The accesses in the code of the checked kernels, however often each ran.
    #[serde(default, skip_serializing_if = "is_none")]
    pub checked_accesses: u64,
    #[serde(default, skip_serializing_if = "is_none")]
    pub unchecked_accesses: u64,
    /// The launches that a simulated GPU did not run.
    #[serde(default, skip_serializing_if = "is_none")]
    pub skipped_launches: u64,
}

fn is_none(count: &u64) -> bool {
    *count == 0
}

impl Totals {
    pub fn is_zero(self) -> bool {
        self == Self::default()
    }

    /// Applies `operation` to each count and its like in `other`.
    pub fn combine(self, other: Self, operation: fn(u64, u64) -> u64) -> Self {
        Self {
            allocations: operation(self.allocations, other.allocations),
            copies: operation(self.copies, other.copies),
            other_calls: operation(self.other_calls, other.other_calls),
            guarded: operation(self.guarded, other.guarded),
            over_budget: operation(self.over_budget, other.over_budget),
            checked_launches: operation(self.checked_launches, other.checked_launches),
            unchecked_launches: operation(self.unchecked_launches, other.unchecked_launches),
            checked_accesses: operation(self.checked_accesses, other.checked_accesses),
            unchecked_accesses: operation(self.unchecked_accesses, other.unchecked_accesses),
            skipped_launches: operation(self.skipped_launches, other.skipped_launches),
        }
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Finding {
    pub kind: String,
    pub address: u64,
    pub message: String,
    /// Where it happened. Empty when no call is to blame, as for a kernel's stray write.
    pub stack: Vec<Frame>,
    #[serde(default)]
    pub notes: Vec<Note>,
    /// For a leak, how much.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub leaked_bytes: Option<u64>,
    /// For a leak, the program is known to have no pointer to some of it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub lost: bool,
    /// The runtime's function that was misused, without the suffixes of its variants, or else `kernel`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub call: Option<String>,
    /// In an [`Event::Hidden`], the rule.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub hidden_by: Option<String>,
    /// The test or other scope that was running.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub scope: Option<String>,
    /// The kernels that the report names, most recent first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub kernels: Vec<String>,
    /// The kernel that is the first suspect for a stray write or a fault.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub suspect: Option<String>,
    /// The buffer and what was done to it, for a picture.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub layout: Option<Layout>,
    /// See [`super::fingerprint::of`].
    pub fingerprint: String,
    /// See [`super::fingerprint::v2`]. Older files have none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub fingerprint_v2: Option<String>,
    /// Differs between builds of the user's code, whose line numbers cannot be compared.
    #[serde(default)]
    pub build: String,
}

/// Where an access lies in relation to a buffer. For an overlap, those are the destination and the source.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Layout {
    pub buffer_bytes: u64,
    pub freed: bool,
    /// From the start of the buffer to that of the access.
    pub offset: i64,
    /// 0 if only the address is known.
    pub access_bytes: u64,
}

/// A sentence about the history of a finding, and maybe the stack that goes with it.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Note {
    pub message: String,
    #[serde(default)]
    pub stack: Vec<Frame>,
    /// It is about the suspect's launch, so it is shown first. Fingerprints go by the stored order.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub leads: bool,
    /// Its stack allocated the buffer that the guilty call misused.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub allocation: bool,
}

impl Finding {
    /// Each sentence with its stack, in the order in which to show them.
    pub fn passages(&self) -> Vec<(&str, &[Frame])> {
        let notes = |leads| {
            let notes = self.notes.iter().filter(move |note| note.leads == leads);
            notes.map(|note| (&*note.message, &*note.stack))
        };
        let mut passages = vec![(&*self.message, &*self.stack)];
        passages.extend(notes(true));
        // The call that noticed what a kernel did is the least of it.
        let noticed = (passages.len() > 1 && !self.stack.is_empty())
            .then(|| ("found by:", std::mem::take(&mut passages[0].1)));
        passages.extend(notes(false).chain(noticed));
        passages
    }

    pub fn stacks(&self) -> impl Iterator<Item = &[Frame]> {
        [&*self.stack]
            .into_iter()
            .chain(self.notes.iter().map(|note| &*note.stack))
    }

    /// The frames that identify the bug: the user's in the first stored stack that has any, or
    /// else the first stack whole.
    pub fn blamed(&self) -> Vec<&Frame> {
        self.blamed_among(|frame| !frame.vendor)
    }

    /// The blamed frames, by another idea of which frames are the user's.
    pub(super) fn blamed_among(&self, is_users: fn(&&Frame) -> bool) -> Vec<&Frame> {
        first_of_users(&self.stacks().collect::<Vec<_>>(), is_users)
    }

    /// The blamed frames of the stacks as they are shown, without wrappers unless there are no others.
    pub fn callers(&self) -> Vec<&Frame> {
        let stacks: Vec<_> = self
            .passages()
            .into_iter()
            .map(|passage| passage.1)
            .collect();
        let mut frames = first_of_users(&stacks, |frame| !frame.vendor);
        if frames.iter().any(|frame| !frame.wrapper) {
            frames.retain(|frame| !frame.wrapper);
        }
        frames
    }

    /// The line to look at.
    pub fn site(&self) -> Option<&Frame> {
        self.callers().first().copied()
    }

    /// Whether the user's code was compiled with no debug information.
    pub fn lacks_line(&self) -> bool {
        self.site()
            .is_some_and(|site| site.is_own() && site.line.is_none())
    }

    /// This call, with what `other` says of its buffer.
    pub fn with_buffer_of(&self, other: Self) -> Self {
        Self {
            stack: self.stack.clone(),
            fingerprint: self.fingerprint.clone(),
            fingerprint_v2: self.fingerprint_v2.clone(),
            ..other
        }
    }

    pub fn frames_mut(&mut self) -> impl Iterator<Item = &mut Frame> {
        let notes = self.notes.iter_mut().flat_map(|note| &mut note.stack);
        self.stack.iter_mut().chain(notes)
    }
}

fn first_of_users<'a>(stacks: &[&'a [Frame]], is_users: fn(&&Frame) -> bool) -> Vec<&'a Frame> {
    let first = |keep: fn(&&Frame) -> bool| {
        let kept = |stack: &&'a [Frame]| stack.iter().filter(keep).collect::<Vec<_>>();
        stacks.iter().map(kept).find(|frames| !frames.is_empty())
    };
    first(is_users)
        .or_else(|| first(|_| true))
        .unwrap_or_default()
}

/// One line of a stack. An inlined call is a frame of its own, at its caller's address.
///
/// A frame of an interpreted language has a function, a file and a line, and nothing else.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default)]
pub struct Frame {
    /// The instruction's address in the process.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub address: Option<u64>,
    /// The path of the executable or library.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub module: Option<String>,
    /// The address within `module`, as `addr2line` takes it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub offset: Option<u64>,
    /// Demangled, and without the hash of a Rust symbol.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub function: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub file: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub line: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub column: Option<u32>,
    /// The text of the line, if this is a finding's site and the file was at hand.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub source: Option<String>,
    /// In a runtime, a framework or the system, rather than in the user's code.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub vendor: bool,
    /// Named by `skip_frames`, or part of a test runner or of Python. Fingerprints take no notice.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub wrapper: bool,
}

impl Frame {
    /// Whether a reader would look here.
    pub fn is_own(&self) -> bool {
        !self.vendor && !self.wrapper
    }

    /// What a pattern is tried against.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        let names = [&self.function, &self.file, &self.module];
        names.into_iter().flatten().map(String::as_str)
    }
}
