//! The one place that joins the shadow map to a device. Every check is written here, once for all
//! vendors: a hook decodes its arguments, makes one call to this module and translates the result.
//!
//! All of it runs inside the re-entry guard. The lock on the map is never held while a driver is
//! called, a stack is captured or a finding is reported.

mod access;
mod allocate;
mod backlog;
mod device;
pub mod faults;
mod foreign;
mod free;
pub mod ipc;
mod life;
pub mod pools;
pub mod scope;
mod verify;
mod work;

use std::ops::{Deref, DerefMut};
use std::sync::{Arc, MutexGuard, OnceLock};

use devsan_shadow::{Finding, Index, Leak, Limits, ScopeId, Shadow, Site};
use hashbrown::HashMap;

pub use self::access::{Refused, access, copy, fill};
pub use self::allocate::{Request, allocate, retrying};
pub use self::device::{Code, Device, Trouble, attach, fill_host, read_host};
pub use self::foreign::{Foreign, Known, adopt, disown, lookup, never_hold, never_reuse, unmap};
pub use self::free::{Free, Timing, drain, drain_device, free, held_bytes};
pub use self::life::{device_fault, exiting, finish, forked, is_exiting, shut_down};
pub use self::verify::verify_all;
pub use self::work::*;
use crate::options;
use crate::process::Lock;
use crate::report::sink;

/// How many buffers are remembered after they went back to their driver.
const HISTORY: usize = 1 << 14;

struct State {
    shadow: Shadow,
    devices: Vec<Arc<device::Attached>>,
    backlog: backlog::Backlog,
    /// What drivers gave for allocations of no bytes, and how often. There is nothing to check in
    /// one, but its free must be no finding.
    empties: HashMap<u64, usize>,
}

/// Empty until the first GPU call, so that other processes pay nothing.
static STATE: Lock<Option<State>> = Lock::new(None);
static INDEX: OnceLock<Arc<Index>> = OnceLock::new();

#[inline]
fn state() -> Locked {
    let mut state = STATE.lock();
    state.get_or_insert_with(State::new);
    Locked(state)
}

/// [`STATE`], locked and not empty.
struct Locked(MutexGuard<'static, Option<State>>);

impl Deref for Locked {
    type Target = State;

    #[inline]
    fn deref(&self) -> &State {
        self.0.as_ref().expect("filled by `state`")
    }
}

impl DerefMut for Locked {
    #[inline]
    fn deref_mut(&mut self) -> &mut State {
        self.0.as_mut().expect("filled by `state`")
    }
}

/// Whether there has been a call to check.
pub fn has_started() -> bool {
    INDEX.get().is_some()
}

impl State {
    #[cold]
    fn new() -> Self {
        let options = options::get();
        let quarantine = options.quarantine_mb << 20;
        let shadow = Shadow::new(Limits {
            redzone: options.redzone,
            quarantine,
            history: HISTORY,
        });
        INDEX.get_or_init(|| shadow.index());
        Self {
            shadow,
            devices: Vec::new(),
            backlog: backlog::Backlog::default(),
            empties: HashMap::new(),
        }
    }

    fn take_empty(&mut self, address: u64) -> bool {
        match self.empties.get_mut(&address) {
            Some(count) if *count > 1 => *count -= 1,
            _ => return self.empties.remove(&address).is_some(),
        }
        true
    }
}

/// Charges a finding to the current scope. Returns 1, or 0 if it is suppressed.
fn report(finding: Finding) -> usize {
    sink::finding(finding, scope::current())
}

fn report_leaks(leaks: Vec<Leak>, ended_by: Option<Site>, scope: Option<ScopeId>) {
    // After a fault, runtimes refuse the frees that would have come.
    if !leaks.is_empty() && options::get().detect_leaks && !life::has_faulted() {
        sink::leaks(leaks, ended_by, scope);
    }
}
