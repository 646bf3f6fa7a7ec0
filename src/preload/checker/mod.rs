//! The one place that joins the shadow map to a device. Every rule is written here, once for all
//! vendors: a hook decodes its arguments, makes one call to a [`Checker`] and translates the result.
//!
//! A checker has no statics. It knows the world through traits: [`Device`], [`Stream`] and
//! [`VirtualMemory`] for a GPU, [`Caller`] and [`HostHeap`] for the program, and [`Sink`] for its
//! findings. Its lock is never held while it calls a driver or the sink.

mod access;
mod allocate;
mod call;
mod canaries;
mod deferred;
mod device;
mod foreign;
mod free;
mod graph;
mod guard;
mod host;
mod in_flight;
mod inspection;
pub mod ipc;
mod launch;
mod life;
mod loans;
mod ordered;
mod ordered_pools;
mod pools;
mod quarantine;
mod query;
mod scope;
mod slots;
#[cfg(test)]
mod tests;
mod usage;
mod wait;
mod work;

use std::collections::BTreeMap;
use std::fmt::Display;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering::Relaxed};

use devsan_shadow::{
    DeviceId, Finding, Id, Index, Leak, Limits, Padding, Place, ScopeId, Shadow, Site, Span, Work,
};
use hashbrown::HashMap;

pub use self::access::{Refused, Sides, unless_refused};
pub use self::allocate::Request;
pub use self::call::{Call, Caller, Code, output};
pub use self::device::{Device, DeviceError, Progress, read_host, split_for, write_host};
pub use self::free::{Free, Timing};
pub use self::graph::{Command, Node};
pub use self::guard::{Guarding, Paging, VirtualMemory};
pub use self::host::HostHeap;
pub use self::inspection::{Reader, Room, by_copying};
pub use self::launch::{Param, ParamKind, Signature};
pub use self::loans::Capturing;
pub use self::ordered::{Fence, Stream};
pub use self::ordered_pools::{PoolFigure, PoolTraits};
pub use self::query::{Known, NOWHERE, View};
pub use self::work::Steps;
use crate::options::{CheckAt, Leaks, Options, Pools};
use crate::report::sink::{Counter, Shortage};
use crate::sys::Lock;
use crate::sys::lock::{Guard, assert_none_held};

/// The options that decide what is checked.
#[derive(Clone, Debug)]
pub struct Config {
    pub padding: Padding,
    pub guarding: Guarding,
    pub limits: Limits,
    pub check_at: CheckAt,
    pub nan_fill: bool,
    pub require_wait: bool,
    pub leaks: Leaks,
    pub memory: bool,
    pub stands_in_for_pools: bool,
}

impl From<&Options> for Config {
    fn from(options: &Options) -> Self {
        let (back, pools_are_off) = (options.redzone, options.pools == Pools::Off);
        Self {
            padding: Padding {
                front: if options.front_redzone { back } else { 0 },
                back,
            },
            guarding: Guarding {
                side: options.guard_pages,
                align: options.guard_align,
                budget: options.guard_mb.map(|mb| mb.saturating_mul(1 << 20)),
            },
            limits: Limits {
                quarantine: options.quarantine_mb << 20,
                is_elastic: pools_are_off && !options.is_given("quarantine_mb"),
                poison: options.poison_kb << 10,
                history: 1 << 14,
            },
            check_at: options.check_at,
            nan_fill: options.nan_fill,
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

    /// For those who ask what devsan itself is doing.
    fn note(&self, message: &str);

    fn count(&self, counter: Counter);
}

pub struct Checker {
    padding: Padding,
    guarding: Guarding,
    check_at: CheckAt,
    nan_fill: AtomicBool,
    require_wait: AtomicBool,
    stands_in_for_pools: bool,
    /// `quarantine_mb` in bytes. An elastic quarantine may hold more.
    quarantine: u64,
    sink: Box<dyn Sink>,
    /// The part of the map that needs no lock.
    index: Arc<Index>,
    /// The map's time, likewise.
    now: AtomicU64,
    /// A bit for each runtime that the program may be calling unseen.
    distrusted: AtomicU32,
    life: life::Life,
    host: host::Host,
    state: Lock<State>,
}

struct State {
    shadow: Shadow,
    devices: HashMap<DeviceId, Arc<device::Attached>>,
    places: BTreeMap<Place, DeviceId>,
    /// What drivers gave for allocations of no bytes. There is nothing to check in one, but its
    /// free must be no finding.
    empty_buffers: Tally,
    /// The same for chunks. An allocator may give them any address, that of a real chunk too, and
    /// need not take them back.
    empty_chunks: Tally,
    /// The variables that have been adopted, by module.
    globals: HashMap<Id, Vec<Span>>,
    /// Where the host has registered memory, by the other address that devices know it by.
    aliases: HashMap<u64, u64>,
    exports: ipc::Exports,
    traffic: quarantine::Traffic,
    deferred: deferred::Frees,
    slots: slots::Slots,
    ordered: ordered::Blocks,
    pools: ordered_pools::Pools,
    loans: loans::Loans,
    graphs: HashMap<Id, graph::Graph>,
    usage: usage::Usage,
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
            guarding: config.guarding,
            check_at: config.check_at,
            nan_fill: config.nan_fill.into(),
            require_wait: config.require_wait.into(),
            stands_in_for_pools: config.stands_in_for_pools,
            quarantine: config.limits.quarantine,
            sink,
            index: shadow.index(),
            now: AtomicU64::new(0),
            distrusted: AtomicU32::new(0),
            life: life::Life::default(),
            host: host::Host::new(config.leaks),
            state: Lock::new(State {
                shadow,
                devices: HashMap::new(),
                places: BTreeMap::new(),
                empty_buffers: Tally::default(),
                empty_chunks: Tally::default(),
                globals: HashMap::new(),
                aliases: HashMap::new(),
                exports: ipc::Exports::default(),
                traffic: quarantine::Traffic::default(),
                deferred: deferred::Frees::default(),
                slots: slots::Slots::default(),
                ordered: ordered::Blocks::default(),
                pools: ordered_pools::Pools::default(),
                loans: loans::Loans::default(),
                graphs: HashMap::new(),
                retired_kernels: Vec::new(),
                usage: usage::Usage::default(),
            }),
        }
    }

    /// Takes those parts of `config` that may change while buffers exist.
    pub fn reconfigure(&self, config: &Config) {
        self.nan_fill.store(config.nan_fill, Relaxed);
        self.require_wait.store(config.require_wait, Relaxed);
    }

    /// Whether stream-ordered memory is to behave as that of a framework's cache, which is off.
    pub fn stands_in_for_pools(&self) -> bool {
        self.stands_in_for_pools
    }

    /// Has every fork wait for the checker's lock. The child must call [`forked`](Self::forked).
    pub fn survive_forks(&'static self) {
        self.state.enlist();
    }

    #[inline]
    #[track_caller]
    fn state(&self) -> Guard<'_, State> {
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
