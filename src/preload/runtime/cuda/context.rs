//! Contexts: which there are, working in one, and their ends.

use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use devsan_shadow::{DeviceId, Span};
use parking_lot::{Mutex, RwLock, RwLockReadGuard};

use super::abi::*;
use super::channel::Channel;
use super::device::Gpu;
use super::driver::*;
use super::{API, DRIVER, checked, core_dump, launch, memory, query, sharing};
use crate::checker::{Call, Code, DeviceError, Mailbox, WORK_TIMEOUT, output};
use crate::process::checker;
use crate::process::hook::hooks;
use crate::runtime::cuda_like::Dialect;
use crate::runtime::cuda_like::stream::ReleaseStream;
use crate::sys::{Lock, Map, Out, map, with_large_stack};

pub struct Context {
    pub handle: Handle,
    pub ordinal: i32,
    /// The checker's name for the memory that ends with this context.
    pub device: DeviceId,
    pub shared: Arc<Shared>,
    is_primary: bool,
    /// The references that the hooks have seen. Of a primary context, the driver may know more.
    references: AtomicU32,
}

/// What devsan's own work in a context needs. It may be kept after the context has ended.
pub struct Shared {
    pub handle: Handle,
    /// Read while devsan works in the context, and written across a call that may end it.
    is_alive: RwLock<bool>,
    channel: Result<Channel, DeviceError>,
    /// The host may not touch managed memory here while any kernel runs, and the program has some.
    bars_kernels: AtomicBool,
    pub release_stream: ReleaseStream,
    mailbox: OnceLock<Option<Arc<Mailbox>>>,
    /// Read across each launch, and written while a twin is loaded.
    pub launches: RwLock<()>,
}

static CONTEXTS: Lock<Map<Handle, Arc<Context>>> = Lock::new(map());

impl Shared {
    /// While the result lives, so do the context and its streams. A call that may end it is given time to
    /// return, as most leave it alive, and work that a stream is not given now is lost.
    pub fn keep_alive(&self) -> Option<RwLockReadGuard<'_, bool>> {
        let alive = self.is_alive.try_read_for(WORK_TIMEOUT);
        alive.filter(|alive| **alive)
    }

    /// Runs `work` with this context current, and apart from any capture.
    pub fn enter<T>(&self, work: impl FnOnce() -> T) -> Result<T, DeviceError> {
        let _alive = self
            .is_alive
            .try_read()
            .filter(|alive| **alive)
            .ok_or(DeviceError::Gone)?;
        Ok(with_current(self.handle, || {
            Status::apart_from_captures(work)
        })?)
    }

    pub fn channel(&self) -> Result<&Channel, DeviceError> {
        if self.bars_kernels.load(Relaxed) {
            let why =
                "on this GPU a kernel of devsan's would take managed memory away from the host";
            return Err(DeviceError::Failed(why.into()));
        }
        self.channel.as_ref().map_err(DeviceError::clone)
    }

    /// The context must be current.
    pub fn mailbox(&self) -> Option<Arc<Mailbox>> {
        // SAFETY: the mailbox keeps the memory until the context has ended, and the registration with it.
        let register = |Span { start, len }| unsafe {
            sharing::cuMemHostRegister_v2(start, len, MEMHOSTREGISTER_DEVICEMAP)
                .result()
                .ok()?;
            output(|out| query::cuMemHostGetDevicePointer_v2(out, start, 0)).ok()
        };
        self.mailbox
            .get_or_init(|| Mailbox::new(register).map(Arc::new))
            .clone()
    }

    pub fn is_alive(&self) -> bool {
        self.is_alive.try_read().is_some_and(|alive| *alive)
    }
}

fn current_handle() -> Result<Handle, Status> {
    // SAFETY: it only reads a setting of this thread.
    output(|handle| unsafe { cuCtxGetCurrent(handle) })
}

/// The context must not have been destroyed.
pub fn with_current<T>(context: Handle, work: impl FnOnce() -> T) -> Result<T, Status> {
    if current_handle()? == context {
        return Ok(work());
    }
    // SAFETY: the driver is given a context that exists.
    unsafe { cuCtxPushCurrent_v2(context) }.result()?;
    let result = work();
    // SAFETY: this undoes the push.
    unsafe { cuCtxPopCurrent_v2(Out::to(&mut 0)) };
    Ok(result)
}

impl Context {
    pub fn find(wanted: impl Fn(&Self) -> bool) -> Option<Arc<Self>> {
        CONTEXTS
            .lock()
            .values()
            .find(|context| wanted(context))
            .cloned()
    }

    pub fn all() -> Vec<Arc<Self>> {
        CONTEXTS.lock().values().cloned().collect()
    }

    #[inline]
    fn known(handle: Handle) -> Option<Arc<Self>> {
        CONTEXTS.lock().get(&handle).cloned()
    }

    /// The context that the memory of `device` ends with.
    pub fn owning(device: DeviceId) -> Option<Arc<Self>> {
        Self::known(checker().place_of(device)?.context?.1)
    }

    pub fn is_the_only_one() -> bool {
        CONTEXTS.lock().len() == 1
    }

    #[inline]
    pub fn current() -> Option<Arc<Self>> {
        Self::named(current_handle().ok()?)
    }

    #[inline]
    pub fn named(handle: Handle) -> Option<Arc<Self>> {
        Self::known(handle).or_else(|| Self::behind(handle))
    }

    /// A context that no hook made is a green one, which is a view of the primary context.
    #[cold]
    fn behind(handle: Handle) -> Option<Arc<Self>> {
        // SAFETY: it only reads a setting of this thread.
        let ordinal = || output(|ordinal| unsafe { cuCtxGetDevice(ordinal) }).ok();
        Self::primary((handle != 0).then(|| with_current(handle, ordinal).ok())???)
    }

    pub fn primary(ordinal: i32) -> Option<Arc<Self>> {
        Self::find(|context| context.is_primary && context.ordinal == ordinal)
    }

    /// Loading devsan's kernel waits for the whole context, so it is done now, while that is idle.
    fn started(handle: Handle, ordinal: i32, is_primary: bool) -> Arc<Self> {
        let channel = with_large_stack(|| {
            with_current(handle, || Status::apart_from_captures(Channel::open))
        });
        let channel = channel.unwrap_or_else(|status| Err(status.into()));
        let shared = Arc::new(Shared {
            handle,
            is_alive: RwLock::new(true),
            channel,
            bars_kernels: AtomicBool::new(false),
            release_stream: ReleaseStream::default(),
            mailbox: OnceLock::new(),
            launches: RwLock::default(),
        });
        let device = Gpu::attach_context(&shared, ordinal);
        let references = AtomicU32::new((!is_primary).into());
        let context = Arc::new(Self {
            handle,
            ordinal,
            device,
            shared,
            is_primary,
            references,
        });
        CONTEXTS.lock().insert(handle, context.clone());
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
        if !checker().is_exiting() {
            self.watch(
                call,
                Status::apart_from_captures(|| {
                    memory::wait_as_a_free_would(call, self, memory::DEVICE)
                }),
            );
            checker().verify_device(call, self.device);
            // Stream-ordered memory lives on, but this may be the last context that can read it.
            checker().verify_device(call, Gpu::attach_itself(self.ordinal));
        }
        checker().forget_unrecorded_events(API.id(0).0);
        let mut is_alive = self.shared.is_alive.write();
        let status = real();
        if *is_alive && status == SUCCESS && has_ended() {
            *is_alive = false;
            drop(is_alive);
            CONTEXTS.lock().remove(&self.handle);
            launch::forget_kernels();
            checked::image::forget_modules_in(self.handle);
            checker().shut_down(call, API.id(self.handle));
        }
        status
    }

    /// Takes a reference away. Returns whether it may have been the last.
    fn release(&self) -> bool {
        self.references
            .update(Relaxed, Relaxed, |count| count.saturating_sub(1))
            <= 1
    }

    pub fn allow_for_managed_memory(&self) {
        let is_concurrent = attribute(self.ordinal, DEVICE_ATTRIBUTE_CONCURRENT_MANAGED_ACCESS);
        self.shared
            .bars_kernels
            .store(is_concurrent == Some(0), Relaxed);
    }

    /// Reports the fault that `status` may tell of.
    pub fn watch(&self, call: &Call, status: Status) {
        if let Some(reason) = status.fault() {
            checker().device_fault(Some(call), self.device, None, reason);
        } else if status.is_stop() {
            checker().device_stopped();
        }
    }
}

/// A primary context keeps its handle from one life to the next, so one thread must not start it
/// again before another has recorded its end.
fn one_at_a_time(work: impl FnOnce() -> Status) -> Status {
    static PRIMARIES: Mutex<()> = Mutex::new(());
    // The wait has a limit, because the thread that holds the lock does not exist in a forked child.
    let _alone = PRIMARIES.try_lock_for(Duration::from_secs(30));
    work()
}

fn is_inactive(ordinal: i32) -> bool {
    // SAFETY: it only fills in two integers.
    output(|active| unsafe { cuDevicePrimaryCtxGetState(ordinal, Out::to(&mut 0), active) })
        == Ok(0)
}

fn create(real: impl Fn() -> Status, out: Out<Handle>, flags: u32, ordinal: i32) -> Status {
    core_dump::prepare(flags);
    checker()
        .with_memory(real)
        .on_success(|| drop(Context::started(out.value(), ordinal, false)))
}

fn retain_primary(real: impl Fn() -> Status, out: Out<Handle>, ordinal: i32) -> Status {
    if let Ok(flags) =
        // SAFETY: it only fills in two integers.
        output(|flags| unsafe {
            cuDevicePrimaryCtxGetState(ordinal, flags, Out::to(&mut 0))
        })
    {
        core_dump::prepare(flags);
    }
    checker().with_memory(real).on_success(|| {
        let start = || Context::started(out.value(), ordinal, true);
        Context::primary(ordinal)
            .unwrap_or_else(start)
            .references
            .fetch_add(1, Relaxed);
    })
}

fn release_primary(call: &Call, real: impl FnOnce() -> Status, ordinal: i32) -> Status {
    match Context::primary(ordinal).filter(|context| context.release()) {
        Some(context) => context.end(call, real, || is_inactive(ordinal)),
        None => real(),
    }
}

/// The GPU of each green context, which holds a reference to the primary context there.
static GREEN: Lock<Map<Handle, i32>> = Lock::new(map());

pub fn has_green_ones() -> bool {
    !GREEN.lock().is_empty()
}

fn note_green(green: Handle, ordinal: i32) {
    GREEN.lock().insert(green, ordinal);
    checked::twin::forget_capacities();
    let mut primary = 0;
    let out = Out::to(&mut primary);
    // SAFETY: the green context keeps the primary one alive. This only learns its handle.
    unsafe {
        retain_primary(|| cuDevicePrimaryCtxRetain(out, ordinal), out, ordinal)
            .on_success(|| _ = cuDevicePrimaryCtxRelease_v2(ordinal));
    }
}

hooks! { pub static HOOKS in DRIVER, exported = true;
    fn cuCtxCreate_v2(out: Out<Handle>, flags: u32, ordinal: i32) -> Status =
        |_, pass, _| create(pass, out, flags, ordinal);
    fn cuCtxCreate_v3(out: Out<Handle>, affinities: Pointer, count: i32, flags: u32, ordinal: i32) -> Status =
        |_, pass, _| create(pass, out, flags, ordinal);
    fn cuCtxCreate_v4(out: Out<Handle>, parameters: Pointer, flags: u32, ordinal: i32) -> Status =
        |_, pass, _| create(pass, out, flags, ordinal);

    fn cuCtxDestroy | cuCtxDestroy_v2(handle: Handle) -> Status = |call, pass, _| {
        match Context::known(handle).filter(|context| !context.is_primary) {
            Some(context) => context.end(call, pass, || true),
            None => pass(),
        }
    };

    fn cuCtxAttach(out: Out<Handle>, flags: u32) -> Status = |_, pass, _| pass().on_success(|| {
        if let Some(context) = Context::known(out.value()) {
            context.references.fetch_add(1, Relaxed);
        }
    });
    fn cuCtxDetach(handle: Handle) -> Status = |call, pass, _| one_at_a_time(|| {
        match Context::known(handle).filter(|context| context.release()) {
            Some(context) => context.end(call, pass, || !context.is_primary || is_inactive(context.ordinal)),
            None => pass(),
        }
    });

    fn cuDevicePrimaryCtxRetain(out: Out<Handle>, ordinal: i32) -> Status =
        |_, pass, _| one_at_a_time(|| retain_primary(pass, out, ordinal));
    fn cuDevicePrimaryCtxRelease | cuDevicePrimaryCtxRelease_v2(ordinal: i32) -> Status =
        |call, pass, _| one_at_a_time(|| release_primary(call, pass, ordinal));

    fn cuGreenCtxCreate(out: Out<Handle>, resources: Handle, ordinal: i32, flags: u32) -> Status =
        |_, pass, _| one_at_a_time(|| pass().on_success(|| note_green(out.value(), ordinal)));
    fn cuGreenCtxDestroy(green: Handle) -> Status = |call, pass, _| one_at_a_time(|| {
        let ordinal = GREEN.lock().remove(&green);
        ordinal.map_or_else(pass, |ordinal| release_primary(call, pass, ordinal))
    });

    fn cuDevicePrimaryCtxReset | cuDevicePrimaryCtxReset_v2(ordinal: i32) -> Status =
    |call, pass, _| one_at_a_time(|| match Context::primary(ordinal) {
        Some(context) => context.end(call, pass, || true),
        None => pass(),
    });
}
