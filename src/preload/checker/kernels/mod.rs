//! Kernels that check their own accesses.
//!
//! A runtime has a [`CheckedKernel`] compiled, and launches that in place of the original. The host tells it the
//! [`bounds`] of its pointers, and it leaves records of bad accesses in a [`mailbox`]. Launches stay in a [`log`]
//! until a wait covers them. Then their records get a [`verdict`], of which other checks may find an [`echo`].

mod bounds;
mod descriptors;
mod directory;
mod echo;
mod log;
mod mailbox;
mod strays;
mod unwritten;
mod verdict;

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};
use std::time::Duration;

use devsan_common::report::suppressions::{glob, patterns};
use devsan_instrument::{Checked, Place, Site, Word};
use devsan_shadow::{BusyLane, DeviceId, SourceLine, Time};
use hashbrown::HashMap;

pub use self::bounds::{CheckedLaunch, Table};
pub use self::descriptors::Descriptor;
pub use self::directory::Directory;
pub(super) use self::log::Logged;
pub use self::mailbox::Mailbox;
use super::{Checker, Counter, Progress};
use crate::options;
use crate::report::{kernels, sink};
use crate::sys::{Backoff, Lock};

/// Leaving its buffer is slow for a checked kernel. A pointer that has had an excuse so many times is no
/// longer checked.
const MOST_EXCUSES: u8 = 4;

/// Finds the source of an instruction, if the code that was rewritten does not have it.
pub type LineTable = Box<dyn Fn(&Place) -> Vec<SourceLine> + Send + Sync>;

/// What a runtime knows of a kernel that it has loaded with checks.
pub struct Loaded {
    pub symbol: String,
    pub checked: Checked,
    /// The bytes of each parameter of the original, among all of them.
    pub params: Vec<Range<usize>>,
    /// The address of each [`Word::Variable`].
    pub variables: HashMap<String, u64>,
    pub lines: Option<LineTable>,
    pub mailbox: Arc<Mailbox>,
    /// For a kernel with a [`Word::Directory`].
    pub directory: Option<Arc<Directory>>,
}

pub struct CheckedKernel {
    loaded: Loaded,
    /// How many buffers it searches for the pointers that it loads.
    searched: usize,
    /// For each of its pointers, and then for each of those buffers.
    excuses: Box<[AtomicU8]>,
    /// What its line table has said, by the line of the code.
    sources: Lock<HashMap<u32, Vec<SourceLine>>>,
}

#[derive(Default)]
pub(super) struct Kernels {
    log: log::Log,
    echoes: echo::Echoes,
    descriptors: descriptors::Descriptors,
    /// Some device may be able to use memory that was never allocated for it.
    reaches_host: bool,
    /// Some kernel may have left the address of a module's variable in memory, and only its driver knows that to be good.
    has_unknown_addresses: bool,
}

impl CheckedKernel {
    pub fn params(&self) -> &[Range<usize>] {
        &self.loaded.params
    }

    #[inline]
    fn is_excused(&self, slot: usize) -> bool {
        self.excuses[slot].load(Relaxed) >= MOST_EXCUSES
    }

    fn source_of(&self, site: &Site) -> Vec<SourceLine> {
        self.loaded
            .checked
            .stack(&site.place)
            .flat_map(|place| self.lines_of(place))
            .collect()
    }

    fn lines_of(&self, place: &Place) -> Vec<SourceLine> {
        let Some(lines) = &self.loaded.lines else {
            // Where lines have no names, the outermost still has.
            let line = |(index, line): (usize, &devsan_instrument::SourceLine)| SourceLine {
                function: if line.function.is_empty() && index + 1 == place.source.len() {
                    place.function.clone()
                } else {
                    line.function.clone()
                },
                file: line.file.clone(),
                line: line.line,
            };
            return place.source.iter().enumerate().map(line).collect();
        };
        self.sources
            .lock_as_it_is()
            .entry(place.code_line)
            .or_insert_with(|| lines(place))
            .clone()
    }
}

/// Whether the user has asked to leave a kernel as it is.
pub fn is_kernel_skipped(symbol: &str) -> bool {
    let name = kernels::name(symbol);
    patterns(&options::get().skip_kernels).any(|pattern| glob(pattern, &name))
}

/// `why` completes "a kernel is not checked if".
pub fn note_unchecked_kernel(symbol: &str, why: &str) {
    sink::limit(format_args!("a kernel is not checked if {why}"));
    sink::note(format_args!(
        "kernel {} is not checked, as {why}",
        kernels::name(symbol)
    ));
}

impl Checker {
    pub fn adopt_kernel(&self, loaded: Loaded) -> Arc<CheckedKernel> {
        let Checked {
            table,
            pointers,
            coverage,
            ..
        } = &loaded.checked;
        self.sink
            .count_many(Counter::CheckedAccesses, coverage.checked as u64);
        self.sink
            .count_many(Counter::UncheckedAccesses, coverage.unchecked as u64);
        self.state().kernels.log.watch(&loaded.mailbox);
        let searched = table
            .iter()
            .filter(|word| matches!(word, Word::StartOfNth(_)))
            .count();
        let excuses = (0..pointers.len() + searched)
            .map(|_| AtomicU8::new(0))
            .collect();
        Arc::new(CheckedKernel {
            loaded,
            searched,
            excuses,
            sources: Lock::new(HashMap::new()),
        })
    }

    /// Must come before a driver takes the memory of a mailbox back.
    pub fn close_mailbox(&self, mailbox: &Mailbox) {
        let _state = self.state();
        mailbox.close();
    }

    /// From now on, a kernel's use of plain host memory is no finding.
    pub fn allow_host_memory(&self) {
        self.state().kernels.reaches_host = true;
    }

    /// From now on, a kernel's use of an address that leads to no known memory is no finding.
    pub fn allow_unknown_addresses(&self) {
        self.state().kernels.has_unknown_addresses = true;
    }

    /// Counts launches of the program's own kernels.
    #[inline]
    pub fn count_launches(&self, checked: u64, unchecked: u64) {
        for (counter, count) in [
            (Counter::CheckedLaunches, checked),
            (Counter::UncheckedLaunches, unchecked),
        ] {
            if count > 0 {
                self.sink.count_many(counter, count);
            }
        }
    }

    /// Whether the device has no work that could be waiting for a later launch. A lane may be gone, or another thread's,
    /// so that it cannot be asked.
    pub fn is_idle_within(&self, device: DeviceId, patience: Duration) -> bool {
        let mut backoff = Backoff::default();
        loop {
            let (lanes, mut is_idle) = (self.state().shadow.lanes_beside(device, Time::MAX), true);
            for BusyLane {
                lane,
                may_stall,
                may_spin,
            } in lanes
            {
                match lane.map(|lane| self.progress_of_lane(lane)) {
                    // Another thread has just waited for the lane or destroyed it.
                    Some(None) => is_idle = false,
                    Some(Some(Progress::Reached)) => {}
                    None | Some(Some(Progress::Unknown)) if !may_stall && !may_spin => {}
                    // Even a lane that may stall seldom does, and giving up would leave a launch unchecked.
                    Some(_) if backoff.elapsed() < patience => is_idle = false,
                    _ => return false,
                }
            }
            if is_idle {
                return true;
            }
            backoff.pause();
        }
    }
}
