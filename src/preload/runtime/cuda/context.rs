//! Contexts: which there are, working in one, and their ends.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Duration;

use devsan_shadow::DeviceId;
use parking_lot::{Mutex, RwLock};

use super::abi::*;
use super::device::Gpu;
use super::driver::*;
use super::sweeper::Sweeper;
use super::{launch, memory};
use crate::checker::{self, Trouble};
use crate::process::hook::hooks;
use crate::process::{Call, Lock};

pub struct Context {
    pub handle: Handle,
    pub ordinal: i32,
    /// The checker's name for the memory that ends with this context.
    pub device: DeviceId,
    pub shared: Arc<Shared>,
    is_primary: bool,
    /// The references to a primary context that the hooks have seen. The driver may know more.
    references: AtomicU32,
}

/// What devsan's own work in a context needs. It may be kept after the context has ended.
pub struct Shared {
    handle: Handle,
    /// Read while devsan works in the context, and written across a call that may end it.
    is_alive: RwLock<bool>,
    pub sweeper: Result<Sweeper, Trouble>,
}

static CONTEXTS: Lock<Vec<Arc<Context>>> = Lock::new(Vec::new());

impl Shared {
    /// Runs `work` with this context current.
    pub fn enter<T>(&self, work: impl FnOnce() -> T) -> Result<T, Trouble> {
        let _alive = self
            .is_alive
            .try_read()
            .filter(|alive| **alive)
            .ok_or(Trouble::Gone)?;
        Ok(with_current(self.handle, work)?)
    }

    pub fn is_alive(&self) -> bool {
        self.is_alive.try_read().is_some_and(|alive| *alive)
    }

    pub fn handle(&self) -> Handle {
        self.handle
    }
}

fn with_current<T>(context: Handle, work: impl FnOnce() -> T) -> Result<T, Status> {
    // SAFETY: the context has not been destroyed.
    unsafe { cuCtxPushCurrent_v2(context) }.result()?;
    let result = work();
    // SAFETY: this undoes the push.
    unsafe { cuCtxPopCurrent_v2(&mut 0) };
    Ok(result)
}

impl Context {
    #[inline]
    pub fn find(wanted: impl Fn(&Self) -> bool) -> Option<Arc<Self>> {
        CONTEXTS
            .lock()
            .iter()
            .find(|context| wanted(context))
            .cloned()
    }

    pub fn is_the_only_one() -> bool {
        CONTEXTS.lock().len() == 1
    }

    #[inline]
    pub fn current() -> Option<Arc<Self>> {
        // SAFETY: it only reads a setting of this thread.
        Self::named(get(|handle| unsafe { cuCtxGetCurrent(handle) }).ok()?)
    }

    #[inline]
    pub fn named(handle: Handle) -> Option<Arc<Self>> {
        Self::find(|context| context.handle == handle).or_else(|| Self::behind(handle))
    }

    /// A context that no hook made is a green one, which is a view of the primary context.
    #[cold]
    fn behind(handle: Handle) -> Option<Arc<Self>> {
        // SAFETY: it only reads a setting of this thread.
        let ordinal = || get(|ordinal| unsafe { cuCtxGetDevice(ordinal) }).ok();
        Self::primary((handle != 0).then(ordinal)??)
    }

    fn primary(ordinal: i32) -> Option<Arc<Self>> {
        Self::find(|context| context.is_primary && context.ordinal == ordinal)
    }

    /// Loading the sweeper waits for the whole context, so it is done now, while that is idle.
    fn started(handle: Handle, ordinal: i32, is_primary: bool) -> Arc<Self> {
        let sweeper = with_current(handle, || apart_from_captures(Sweeper::new));
        let sweeper = sweeper.unwrap_or_else(|status| Err(status.into()));
        let shared = Arc::new(Shared {
            handle,
            is_alive: RwLock::new(true),
            sweeper,
        });
        let device = Gpu::attach_context(&shared, ordinal);
        let references = AtomicU32::new(0);
        let context = Arc::new(Self {
            handle,
            ordinal,
            device,
            shared,
            is_primary,
            references,
        });
        CONTEXTS.lock().push(context.clone());
        context
    }

    /// Makes a call that may end the context. Only the driver knows whether it has, and only
    /// afterwards; so the canaries are read first, and the rest follows when `has_ended`.
    fn end(
        &self,
        call: &Call,
        real: impl FnOnce() -> Status,
        has_ended: impl FnOnce() -> bool,
    ) -> Status {
        if !checker::is_exiting() {
            self.watch(
                call,
                apart_from_captures(|| memory::wait_as_a_free_would(self, memory::DEVICE)),
            );
            checker::verify_all(call);
        }
        let mut is_alive = self.shared.is_alive.write();
        let status = real();
        if *is_alive && status == SUCCESS && has_ended() {
            *is_alive = false;
            drop(is_alive);
            CONTEXTS
                .lock()
                .retain(|context| context.device != self.device);
            launch::forget_kernels();
            checker::shut_down(call, self.handle as u64);
        }
        status
    }

    /// Reports the fault that `status` may tell of.
    fn watch(&self, call: &Call, status: Status) {
        if let Some(reason) = fault(status) {
            checker::device_fault(Some(call), self.device, None, reason);
        }
    }
}

#[inline]
fn fault(status: Status) -> Option<&'static str> {
    match status {
        ERROR_ILLEGAL_ADDRESS => Some("CUDA_ERROR_ILLEGAL_ADDRESS"),
        ERROR_MISALIGNED_ADDRESS => Some("CUDA_ERROR_MISALIGNED_ADDRESS"),
        ERROR_INVALID_ADDRESS_SPACE => Some("CUDA_ERROR_INVALID_ADDRESS_SPACE"),
        _ => None,
    }
}

/// Passes a status on to the program. News of a fault may come with any call after it.
#[inline]
pub fn watched(call: &Call, status: Status) -> Status {
    if fault(status).is_some()
        && let Some(context) = Context::current()
    {
        context.watch(call, status);
    }
    status
}

/// A primary context keeps its handle from one life to the next, so one thread must not start it
/// again before another has recorded its end.
fn in_turn(work: impl FnOnce() -> Status) -> Status {
    static TURN: Mutex<()> = Mutex::new(());
    // Not for ever: in a forked child, its holder may not exist.
    let _turn = TURN.try_lock_for(Duration::from_secs(30));
    work()
}

fn is_inactive(ordinal: i32) -> bool {
    // SAFETY: it only fills in two integers.
    get(|active| unsafe { cuDevicePrimaryCtxGetState(ordinal, &mut 0, active) }) == Ok(0)
}

fn created(real: impl Fn() -> Status, place: *mut Handle, ordinal: i32) -> Status {
    // SAFETY: the driver has just stored the new context there.
    let start = |()| drop(Context::started(unsafe { *place }, ordinal, false));
    checker::retrying(|| real().result()).map(start).into()
}

hooks! { pub static HOOKS in DRIVER, exported = true;
    fn cuCtxCreate_v2(place: *mut Handle, flags: u32, ordinal: i32) -> Status =
        |_, pass, _| created(pass, place, ordinal);
    fn cuCtxCreate_v3(place: *mut Handle, affinities: Pointer, count: i32, flags: u32, ordinal: i32) -> Status =
        |_, pass, _| created(pass, place, ordinal);
    fn cuCtxCreate_v4(place: *mut Handle, parameters: Pointer, flags: u32, ordinal: i32) -> Status =
        |_, pass, _| created(pass, place, ordinal);

    fn cuCtxDestroy | cuCtxDestroy_v2(handle: Handle) -> Status = |call, pass, _| {
        match Context::find(|context| context.handle == handle && !context.is_primary) {
            Some(context) => context.end(call, pass, || true),
            None => pass(),
        }
    };

    fn cuDevicePrimaryCtxRetain(place: *mut Handle, ordinal: i32) -> Status = |_, pass, _| in_turn(|| {
        let status = pass();
        if status == SUCCESS {
            // SAFETY: the driver has just stored the context there.
            let start = || Context::started(unsafe { *place }, ordinal, true);
            Context::primary(ordinal).unwrap_or_else(start).references.fetch_add(1, Relaxed);
        }
        status
    });

    fn cuDevicePrimaryCtxRelease | cuDevicePrimaryCtxRelease_v2(ordinal: i32) -> Status =
    |call, pass, _| in_turn(|| {
        let may_be_last = |context: &Arc<Context>| {
            context.references.update(Relaxed, Relaxed, |count| count.saturating_sub(1)) <= 1
        };
        match Context::primary(ordinal).filter(may_be_last) {
            Some(context) => context.end(call, pass, || is_inactive(ordinal)),
            None => pass(),
        }
    });

    fn cuDevicePrimaryCtxReset | cuDevicePrimaryCtxReset_v2(ordinal: i32) -> Status =
    |call, pass, _| in_turn(|| match Context::primary(ordinal) {
        Some(context) => context.end(call, pass, || true),
        None => pass(),
    });
}
