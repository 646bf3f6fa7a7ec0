//! The one place that joins the shadow map to a device. Every rule is written here, once for all
//! vendors: a hook decodes its arguments, makes one call to a [`Checker`] and translates the result.
//!
//! A checker has no statics. It knows the world through traits: [`Device`], [`Stream`] and
//! [`VirtualMemory`] for a GPU, [`Caller`] and [`HostHeap`] for the program, and [`Sink`] for its
//! findings. Its lock is never held while it calls a driver or the sink.

mod allocate;
mod backing;
mod call;
mod canaries;
mod device;
mod fault;
mod foreign;
mod free;
mod kernels;
mod loans;
mod poll;
mod query;
mod reclaim;
mod scope;
mod shortage;
mod shutdown;
mod streams;
#[cfg(test)]
mod tests;
mod timeline;
mod unwritten;
mod usage;
mod work;

use std::collections::BTreeMap;
use std::fmt::Display;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering::Relaxed};

use devsan_shadow::{
    DeviceId, Finding, Id, Index, Leak, Limits, PAGE, Padding, Place, ScopeId, Shadow, Site, Span,
    Work,
};
use hashbrown::{HashMap, HashSet};

pub use self::allocate::Request;
pub use self::backing::pool::{PoolFigure, PoolTraits};
pub use self::backing::slot::{Guarding, Paging, VirtualMemory};
pub use self::call::{Call, Caller, Code, output};
pub use self::device::{
    Capabilities, Device, DeviceError, Progress, ReleaseWaits, read_host, split_for, write_host,
};
pub use self::foreign::host::HostHeap;
pub use self::foreign::ipc;
pub use self::free::{Free, Timing};
pub use self::kernels::{
    CheckedKernel, CheckedLaunch, Descriptor, Directory, LineTable, Loaded, Mailbox, Table,
    is_kernel_skipped, note_unchecked_kernel,
};
pub use self::query::{Known, NOWHERE, View};
pub use self::streams::async_check::{Reader, ResultBuffer, check_by_copying};
pub use self::streams::captures::Capturing;
pub use self::streams::{Fence, Stream, Streams};
pub use self::unwritten::{Input, Words};
pub use self::work::Steps;
pub use self::work::WORK_TIMEOUT;
pub use self::work::access::{Refused, Sides, unless_refused};
pub use self::work::graph::{Command, Node};
pub use self::work::launch::{Param, ParamKind, Signature};
use crate::options::{CheckAt, Leaks, Options, Pools};
use crate::report::sink::{Counter, Shortage};
use crate::sys::Lock;
use crate::sys::lock::{Guard, assert_none_held};

/// The options that decide what is checked.
#[derive(Clone, Debug)]
pub struct Config {
    pub padding: Padding,
    /// The most bytes that it may add on each GPU.
    pub padding_budget: Option<u64>,
    /// The user has asked for a front redzone by name.
    pub insists_on_front: bool,
    pub guarding: Guarding,
    pub limits: Limits,
    pub check_at: CheckAt,
    pub nan_fill: bool,
    pub detect_uninitialized: bool,
    pub require_wait: bool,
    pub leaks: Leaks,
    pub memory: bool,
    pub stands_in_for_pools: bool,
}

impl From<&Options> for Config {
    fn from(options: &Options) -> Self {
        let (back, pools_are_off) = (options.redzone, options.pools == Pools::Off);
        let bytes = |mb: u64| mb.saturating_mul(1 << 20);
        Self {
            padding: Padding {
                front: if options.front_redzone { back } else { 0 },
                back,
            },
            padding_budget: options.padding_mb.map(bytes),
            insists_on_front: options.is_given("front_redzone"),
            guarding: Guarding {
                side: options.guard_pages,
                is_explicit: options.is_given("guard_pages"),
                align: options.guard_align,
                budget: options.guard_mb.map(bytes),
            },
            limits: Limits {
                quarantine: options.quarantine_mb << 20,
                is_elastic: pools_are_off && !options.is_given("quarantine_mb"),
                poison: options.poison_kb << 10,
                history: 1 << 14,
            },
            check_at: options.check_at,
            nan_fill: options.nan_fill,
            detect_uninitialized: options.detect_uninitialized,
            require_wait: options.require_wait,
            leaks: options.leaks,
            memory: options.memory,
            stands_in_for_pools: pools_are_off,
        }
    }
}

/// Where a checker's results go.
pub trait Sink: Send + Sync {
    /// Returns 1, or 0 if the finding is suppressed.
    fn finding(&self, finding: Finding, scope: Option<ScopeId>) -> usize;

    /// Whether a rule may hide a kernel's bug by what its canaries show.
    fn may_hide_echoes(&self) -> bool {
        false
    }

    /// Whether a rule hides this finding, which is not reported either way.
    fn hides(&self, _finding: &Finding) -> bool {
        false
    }

    /// `echo` is the bug of a finding again, as another check has seen it.
    fn echo(&self, _first: &Finding, _echo: &Finding) {}

    fn leaks(&self, leaks: Vec<Leak>, ended_by: Option<Site>, scope: Option<ScopeId>);

    /// Whether a runtime or a library keeps these buffers for itself, so that no report will name them.
    fn excuses(&self, _leak: &Leak, _scope: Option<ScopeId>) -> bool {
        false
    }

    /// The call fails, although its finding is suppressed.
    fn refused(&self, _call: &str) {}

    /// A call has failed for lack of memory.
    fn shortage(&self, _shortage: Shortage) {}

    /// A device has answered, so that calls may reach one from now on.
    fn attached(&self) {}

    /// A check cannot run. Each message is shown once, however often it is given.
    fn warn(&self, message: &str);

    /// A check is left out, so that the program works as it does without devsan.
    fn limit(&self, _message: &str) {}

    /// Something that the user may need to know, although all checks run.
    fn tell(&self, _message: &str) {}

    /// For those who ask what devsan itself is doing.
    fn note(&self, message: &str);

    fn count(&self, counter: Counter);

    fn count_many(&self, _counter: Counter, _count: u64) {}
}

pub struct Checker {
    padding: Padding,
    padding_budget: Option<u64>,
    insists_on_front: bool,
    guarding: Guarding,
    check_at: CheckAt,
    nan_fill: AtomicBool,
    detect_uninitialized: bool,
    require_wait: AtomicBool,
    /// Stream-ordered memory is to behave as that of a framework's cache, which is off.
    stands_in_for_pools: bool,
    /// `quarantine_mb` in bytes. An elastic quarantine may hold more.
    quarantine: u64,
    sink: Box<dyn Sink>,
    /// The part of the map that needs no lock.
    index: Arc<Index>,
    /// A copy of the map's time, which needs no lock.
    now: AtomicU64,
    batches_verified: AtomicU64,
    /// How many times a checked kernel has been found to have raised its flag.
    alarms: AtomicU64,
    /// A bit for each runtime that the program may be calling unseen.
    distrusted: AtomicU32,
    /// An address below this may be an offset from a null pointer.
    null_range: AtomicU64,
    shutdown: shutdown::Shutdown,
    host: foreign::host::Host,
    state: Lock<State>,
}

struct State {
    shadow: Shadow,
    devices: HashMap<DeviceId, Arc<device::Attached>>,
    places: BTreeMap<Place, DeviceId>,
    /// What drivers gave for allocations of no bytes. There is nothing to check in one, but its
    /// free must be no finding.
    empty_buffers: Tally,
    /// The chunks of no bytes. An allocator may give them any address, that of a real chunk too, and
    /// need not take them back.
    empty_chunks: Tally,
    /// The variables that have been adopted, by module.
    globals: HashMap<Id, Vec<Span>>,
    /// Where the host has registered memory, by the other address that devices know it by.
    aliases: HashMap<u64, u64>,
    dropped_arrays: foreign::arrays::Dropped,
    exports: ipc::Exports,
    loans: loans::Loans,
    timelines: timeline::Timelines,
    result_buffers: streams::async_check::ResultBuffers,
    captures: streams::captures::Captures,
    unpoisoned: streams::late_poison::Unpoisoned,
    slots: backing::slot::Slots,
    pools: backing::pool::Pools,
    graphs: HashMap<Id, work::graph::Graph>,
    kernels: kernels::Kernels,
    array_fills: unwritten::ArrayFills,
    blamed: unwritten::Blamed,
    uploads: unwritten::Uploads,
    scans: unwritten::Scans,
    usage: usage::Usage,
    failed_allocation: Option<work::null::FailedAllocation>,
    /// The GPUs whose fault has been reported.
    lost_gpus: HashSet<Id>,
    /// Under `check_at`, the kernels that waits have retired and whose buffers are being read.
    retired_kernels: Vec<Arc<[Work]>>,
}

impl Checker {
    pub fn new(config: Config, sink: Box<dyn Sink>) -> Self {
        let mut shadow = Shadow::new(config.limits);
        if config.memory {
            usage::keep_books(&mut shadow);
        }
        Self {
            padding: config.padding,
            padding_budget: config.padding_budget,
            insists_on_front: config.insists_on_front,
            guarding: config.guarding,
            check_at: config.check_at,
            nan_fill: config.nan_fill.into(),
            detect_uninitialized: config.detect_uninitialized,
            require_wait: config.require_wait.into(),
            stands_in_for_pools: config.stands_in_for_pools,
            quarantine: config.limits.quarantine,
            sink,
            index: shadow.index(),
            now: AtomicU64::new(0),
            batches_verified: AtomicU64::new(0),
            alarms: AtomicU64::new(0),
            distrusted: AtomicU32::new(0),
            null_range: AtomicU64::new(PAGE),
            shutdown: shutdown::Shutdown::default(),
            host: foreign::host::Host::new(config.leaks),
            state: Lock::new(State {
                shadow,
                devices: HashMap::new(),
                places: BTreeMap::new(),
                empty_buffers: Tally::default(),
                empty_chunks: Tally::default(),
                globals: HashMap::new(),
                aliases: HashMap::new(),
                dropped_arrays: HashMap::new(),
                exports: ipc::Exports::default(),
                loans: Default::default(),
                timelines: Default::default(),
                result_buffers: Default::default(),
                captures: Default::default(),
                unpoisoned: Default::default(),
                slots: Default::default(),
                pools: Default::default(),
                graphs: HashMap::new(),
                kernels: Default::default(),
                array_fills: Default::default(),
                blamed: Default::default(),
                uploads: unwritten::Uploads::default(),
                scans: Default::default(),
                retired_kernels: Vec::new(),
                usage: usage::Usage::default(),
                failed_allocation: None,
                lost_gpus: HashSet::new(),
            }),
        }
    }

    /// Takes those parts of `config` that may change while buffers exist.
    pub fn reconfigure(&self, config: &Config) {
        self.nan_fill.store(config.nan_fill, Relaxed);
        self.require_wait.store(config.require_wait, Relaxed);
    }

    /// Has every fork wait for the checker's lock. The child must call [`forked`](Self::forked).
    pub fn survive_forks(&'static self) {
        self.state.enlist();
    }

    #[inline]
    #[track_caller]
    fn state(&self) -> Guard<'_, State> {
        crate::sys::failpoint::pass();
        self.state.lock_as_it_is()
    }

    /// Reports a finding in a call, and charges it to the caller's scope.
    /// Returns `false` if it is suppressed.
    fn report(&self, call: &Call, finding: Finding) -> bool {
        let site = Some(call.site());
        self.sink.finding(Finding { site, ..finding }, call.scope()) > 0
    }

    fn warn(&self, message: impl Display) {
        assert_none_held();
        self.sink.warn(&message.to_string());
    }
}

/// How many times each address has been handed out.
#[derive(Default)]
struct Tally(HashMap<u64, usize>);

impl Tally {
    fn add(&mut self, address: u64) {
        *self.0.entry(address).or_default() += 1;
    }

    fn has(&self, address: u64) -> bool {
        self.0.contains_key(&address)
    }

    /// Returns whether there was one to take.
    fn take(&mut self, address: u64) -> bool {
        match self.0.get_mut(&address) {
            None => return false,
            Some(1) => drop(self.0.remove(&address)),
            Some(count) => *count -= 1,
        }
        true
    }
}
