//! The checked copy of a kernel. The driver compiles it, and keeps the result in its cache for the next run.
//!
//! Checks take registers, so fewer blocks may fit on the GPU. A launch that needs as many as the original has gets a
//! second twin, with fewer registers. That one spills, so it is slower.

use std::ffi::CStr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use devsan_instrument::Rewritten;
use devsan_shadow::Shape;
use parking_lot::{RwLockUpgradableReadGuard, RwLockWriteGuard};

use super::image::Parsed;
use crate::checker::{CheckedKernel, Code, WORK_TIMEOUT, output};
use crate::process::checker;
use crate::process::hook::hooks;
use crate::runtime::cuda::DRIVER;
use crate::runtime::cuda::abi::*;
use crate::runtime::cuda::context::{Context, has_green_ones};
use crate::runtime::cuda::driver::*;
use crate::runtime::cuda::module::cuModuleLoadDataEx;
use crate::sys::{In, Lock, Map, Text, map, with_large_stack};

/// The attributes that a program can set.
const SETTINGS: [u32; 7] = [
    FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
    FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT,
    FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED,
    FUNC_ATTRIBUTE_REQUIRED_CLUSTER_WIDTH,
    FUNC_ATTRIBUTE_REQUIRED_CLUSTER_HEIGHT,
    FUNC_ATTRIBUTE_REQUIRED_CLUSTER_DEPTH,
    FUNC_ATTRIBUTE_CLUSTER_SCHEDULING_POLICY_PREFERENCE,
];

/// A thread gets its registers in such groups.
const REGISTER_GROUP: u32 = 8;

pub struct Twin {
    parsed: Arc<Parsed>,
    original: Handle,
    pub kernel: Arc<CheckedKernel>,
    /// With as many registers as it needs.
    loose: Compiled,
    /// With no more than the original, which is slower. The error is that it cannot be compiled.
    tight: Option<Result<Compiled, ()>>,
    /// A launch has waited for the device, so that this could be loaded.
    has_waited: bool,
    /// By the threads and the shared memory of a block.
    capacities: Map<(u32, u32), Capacities>,
    /// What [`SETTINGS_CHANGED`] was for those.
    settings: u64,
}

#[derive(Clone, Copy)]
pub struct Compiled {
    pub module: Handle,
    pub function: Handle,
}

/// How many blocks the GPU holds at once.
#[derive(Clone, Copy)]
struct Capacities {
    original: u64,
    loose: u64,
    tight: u64,
}

fn attribute_of(function: Handle, name: u32) -> Option<i32> {
    // SAFETY: the function is loaded.
    output(|out| unsafe { cuFuncGetAttribute(out, name, function) }).ok()
}

/// How many blocks a multiprocessor holds.
fn occupancy(function: Handle, (threads, shared_bytes): (u32, u32)) -> u32 {
    // SAFETY: the function is loaded.
    let blocks = output(|out| unsafe {
        cuOccupancyMaxActiveBlocksPerMultiprocessor(out, function, threads, shared_bytes.into())
    });
    blocks.unwrap_or(0)
}

fn count(extents: [u32; 3]) -> u64 {
    extents
        .into_iter()
        .fold(1, |all, extent| all.saturating_mul(extent.into()))
}

/// To load code, the driver waits for all the context's work, and that may be waiting for the very launch that needs the
/// code. So this is `None` unless the context is idle, and keeps other threads from launching until it is dropped.
/// `is_patient` allows some time for that.
pub fn keep_idle(context: &Context, is_patient: bool) -> Option<RwLockWriteGuard<'_, ()>> {
    let patience = if is_patient {
        WORK_TIMEOUT
    } else {
        Duration::ZERO
    };
    let in_turn = context.shared.launches.upgradable_read();
    let alone = RwLockUpgradableReadGuard::try_upgrade_for(in_turn, patience).ok()?;
    checker()
        .is_idle_within(context.device, patience)
        .then_some(alone)
}

impl Compiled {
    pub fn load(
        Rewritten { code, checked }: &Rewritten<String>,
        symbol: &CStr,
    ) -> Result<Self, Status> {
        let code = format!("{code}\0");
        let (option, level, options) = (
            JIT_OPTIMIZATION_LEVEL,
            0_usize,
            checked.is_unoptimized.into(),
        );
        // SAFETY: the code ends in a zero, and there is one option.
        unsafe {
            let module = output(|out| {
                cuModuleLoadDataEx(
                    out,
                    In::to_all(code.as_bytes()),
                    options,
                    In::to(&option),
                    In::to(&level),
                )
            })?;
            let function = output(|out| cuModuleGetFunction(out, module, Text::of(symbol)))?;
            cuFuncLoad(function)
                .result()
                .map(|()| Self { module, function })
        }
    }
}

impl Twin {
    pub fn new(
        parsed: Arc<Parsed>,
        original: Handle,
        kernel: Arc<CheckedKernel>,
        loose: Compiled,
    ) -> Self {
        Self {
            parsed,
            original,
            kernel,
            loose,
            tight: None,
            has_waited: false,
            capacities: map(),
            settings: 0,
        }
    }

    pub fn variants(&self) -> impl Iterator<Item = Compiled> + use<> {
        [self.loose]
            .into_iter()
            .chain(self.tight.and_then(Result::ok))
    }

    /// `None` if only the original is sure to do what the original would.
    #[inline]
    pub fn function_for(
        &mut self,
        symbol: &CStr,
        context: &Context,
        shape: Shape,
    ) -> Option<Handle> {
        let (blocks, block) = (
            count(shape.grid),
            (u32::try_from(count(shape.block)).ok()?, shape.shared_bytes),
        );
        let settings = SETTINGS_CHANGED.load(Relaxed);
        let known = self
            .capacities
            .get(&block)
            .copied()
            .filter(|_| self.settings == settings);
        let Capacities {
            original,
            loose,
            tight,
        } = known.or_else(|| self.measure(context, block, settings))?;
        // Blocks that the GPU holds all at once may wait for each other.
        let suffices = |capacity| capacity > 0 && (blocks <= capacity || blocks > original);
        if original == 0 {
            None
        } else if suffices(loose) {
            Some(self.loose.function)
        } else if let Some(variant) = self.tight {
            variant
                .ok()
                .filter(|_| suffices(tight))
                .map(|variant| variant.function)
        } else {
            self.tighten(symbol, context)?;
            self.function_for(symbol, context, shape)
        }
    }

    /// Gives the twins the settings of the original, and asks how many such blocks fit.
    #[cold]
    fn measure(
        &mut self,
        context: &Context,
        block: (u32, u32),
        settings: u64,
    ) -> Option<Capacities> {
        const MOST_KEPT: usize = 1 << 10;
        if std::mem::replace(&mut self.settings, settings) != settings
            || self.capacities.len() >= MOST_KEPT
        {
            self.capacities.clear();
        }
        let processors = attribute(context.ordinal, DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?;
        let capacity = |function| {
            for name in SETTINGS {
                if let Some(value) = attribute_of(self.original, name)
                    .filter(|&value| attribute_of(function, name) != Some(value))
                {
                    // SAFETY: the function is loaded.
                    unsafe { cuFuncSetAttribute(function, name, value) };
                }
            }
            // A green context has only some of the multiprocessors, so a grid of any size may just fit.
            match occupancy(function, block) {
                fewer if has_green_ones() && fewer < occupancy(self.original, block) => 0,
                blocks => u64::from(blocks) * processors as u64,
            }
        };
        let capacities = context.shared.enter(|| Capacities {
            original: capacity(self.original),
            loose: capacity(self.loose.function),
            tight: self
                .variants()
                .nth(1)
                .map_or(0, |variant| capacity(variant.function)),
        });
        capacities
            .ok()
            .inspect(|&capacities| _ = self.capacities.insert(block, capacities))
    }

    /// `None` if the device is busy.
    #[cold]
    fn tighten(&mut self, symbol: &CStr, context: &Context) -> Option<()> {
        let is_patient = !std::mem::replace(&mut self.has_waited, true);
        let _idle = keep_idle(context, is_patient)?;
        let load = || {
            let registers = attribute_of(self.original, FUNC_ATTRIBUTE_NUM_REGS)? as u32;
            let rewritten = self
                .parsed
                .instrument(symbol, Some(registers.next_multiple_of(REGISTER_GROUP)))
                .ok()?;
            Compiled::load(&rewritten, symbol).ok()
        };
        self.tight = Some(
            with_large_stack(|| context.shared.enter(load))
                .ok()
                .flatten()
                .ok_or(()),
        );
        self.capacities.clear();
        Some(())
    }
}

/// Counts the changes to the settings of all kernels.
static SETTINGS_CHANGED: AtomicU64 = AtomicU64::new(0);

/// Many programs make the same setting before each launch.
fn note_setting(kernel: Handle, ordinal: Ordinal, name: u32, value: i32) {
    static LATEST: Lock<Map<(Handle, Ordinal, u32), i32>> = Lock::new(map());
    if LATEST.lock().insert((kernel, ordinal, name), value) != Some(value) {
        forget_capacities();
    }
}

pub fn forget_capacities() {
    SETTINGS_CHANGED.fetch_add(1, Relaxed);
}

hooks! { pub static HOOKS in DRIVER, exported = true;
    fn cuFuncSetAttribute(function: Handle, name: u32, value: i32) -> Status =
        |_, pass, _| pass().on_success(|| note_setting(function, 0, name, value));
    fn cuKernelSetAttribute(name: u32, value: i32, kernel: Handle, ordinal: Ordinal) -> Status =
        |_, pass, _| pass().on_success(|| note_setting(kernel, ordinal, name, value));
}
