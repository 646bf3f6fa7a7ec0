//! Modules and their variables; kernels, their arguments and their launches.

use std::collections::BTreeMap;
use std::ffi::{c_char, c_void};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use devsan_shadow::{DeviceId, KernelId, Memory, Origin, Role, Span, Step};

use super::abi::{
    self, Desc, Grid, Handle, KernelAllocation, KernelDesc, KernelProperties, Opaque, Ptr, Status,
    Tagged,
};
use super::append::Task;
use super::calls::{appends, calls};
use super::device;
use super::extensions::zeDriverGetExtensionFunctionAddress;
use crate::checker::{self, Foreign};
use crate::process::{Call, Lock};

calls! { pub static CALLS, exported = true;
    After fn zeModuleCreate(context: Handle, gpu: Handle, desc: Opaque, out: Ptr<Handle>, log: Opaque) = |_, pass, _| {
        Status::from(checker::retrying(|| pass().result())).on_success(|| {
            let module = Module { device: device::attach(context, gpu), globals: Vec::new() };
            MODULES.lock().insert(out.value(), module);
        })
    };
    After fn zeModuleGetGlobalPointer(module: Handle, name: Ptr<c_char>, size: Ptr<u64>, out: Ptr<u64>) =
        |call, pass, _| pass().on_success(|| adopt_global(call, module, name));
    Before fn zeModuleDestroy(module: Handle) = |_, pass, _| {
        let globals = MODULES.lock().remove(&module).map(|module| module.globals);
        globals.into_iter().flatten().for_each(|span| checker::disown(Origin::Global, span));
        pass()
    };

    After fn zeKernelCreate(module: Handle, desc: Desc<KernelDesc>, out: Ptr<Handle>) = |_, pass, _| pass().on_success(|| {
        let name = desc.fields().map_or(Ptr::NULL, |desc| desc.name);
        let name = checker::kernel(&name.text().unwrap_or_default().to_string_lossy());
        let kernel = Kernel { name, words: Vec::new(), anywhere: false };
        KERNELS.lock().insert(out.value(), Arc::new(kernel));
    });
    Before fn zeKernelDestroy(kernel: Handle) = |_, pass, _| {
        KERNELS.lock().remove(&kernel);
        pass()
    };
    After fn zeKernelSetArgumentValue(kernel: Handle, index: u32, size: u64, value: Ptr<u64>) =
        |_, pass, _| pass().on_success(|| change(kernel, |kernel| kernel.set(index, size, value)));
    After fn zeKernelSetIndirectAccess(kernel: Handle, flags: u32) =
        |_, pass, _| pass().on_success(|| change(kernel, |kernel| kernel.anywhere = flags != 0));
    After fn zeKernelGetAllocationPropertiesExp(kernel: Handle, count: Ptr<u32>, out: Desc<KernelAllocation>) =
        |_, pass, _| pass().on_success(|| out.places(count.value()).for_each(|place| _ = hide_padding(place)));

    /// A hook only so that devsan can call it, by whichever route the program has.
    After fn zeKernelGetProperties(kernel: Handle, out: Desc<KernelProperties>) = |_, pass, _| pass();
}

appends! { pub static APPENDS, exported = true;
    fn zeCommandListAppendLaunchKernel | zeCommandListAppendLaunchCooperativeKernel
        | zeCommandListAppendLaunchKernelIndirect(kernel: Handle, grid: Opaque) = |call| launch(call, kernel);
    fn zeCommandListAppendLaunchKernelWithParameters(kernel: Handle, grid: Opaque, more: Opaque) =
        |call| launch(call, kernel);
    fn zeCommandListAppendLaunchKernelWithArguments(
        kernel: Handle, grid: Grid, group: Grid, values: Ptr<Ptr<u64>>, more: Opaque,
    ) = |call| {
        set_all(kernel, values);
        launch(call, kernel)
    };
    /// How many of the kernels run is decided on the device, so none of them is sure to.
    fn zeCommandListAppendLaunchMultipleKernelsIndirect(count: u32, kernels: Opaque, chosen: u64, grids: u64) =
        |call| launch_unknown(call);
    fn zeCommandListAppendGraphExt(graph: Handle, more: Opaque) = |call| launch_unknown(call);
}

struct Module {
    device: DeviceId,
    globals: Vec<Span>,
}

#[derive(Clone)]
struct Kernel {
    name: KernelId,
    /// What may be pointers: the index of an argument, and one of its words.
    words: Vec<(u32, Role, u64)>,
    /// It may also follow pointers that it finds in memory.
    anywhere: bool,
}

static MODULES: Lock<BTreeMap<Handle, Module>> = Lock::new(BTreeMap::new());
/// Shared, so that a launch can be checked with the lock released.
static KERNELS: Lock<BTreeMap<Handle, Arc<Kernel>>> = Lock::new(BTreeMap::new());

fn adopt_global(call: &Call, module: Handle, name: Ptr<c_char>) {
    // The program may have asked for only one of the two.
    let mut span = Span::default();
    // SAFETY: the driver has just accepted the module and the name; the pointers are to locals.
    let status = unsafe {
        zeModuleGetGlobalPointer(
            module,
            name,
            Ptr::to(&mut span.len),
            Ptr::to(&mut span.start),
        )
    };
    let mut modules = MODULES.lock();
    let Some(module) = modules
        .get_mut(&module)
        .filter(|it| status.is_ok() && !it.globals.contains(&span))
    else {
        return;
    };
    module.globals.push(span);
    let global = Foreign::new(module.device, Memory::Device, Origin::Global, span);
    drop(modules);
    checker::adopt(call, global);
}

fn hide_padding(place: Desc<KernelAllocation>) -> Option<()> {
    let mut properties = place.get()?;
    let buffer = checker::lookup(properties.fields.base).filter(|it| it.user != it.block)?;
    (properties.fields.base, properties.fields.size) = (buffer.user.start, buffer.user.len);
    place.set(properties);
    Some(())
}

fn change(kernel: Handle, change: impl FnOnce(&mut Kernel)) {
    if let Some(kernel) = KERNELS.lock().get_mut(&kernel) {
        change(Arc::make_mut(kernel));
    }
}

impl Kernel {
    /// A structure may have stale pointers in fields that are never read, so only an argument that
    /// is one word long is sure to be used. A null `value` is local memory, or a null pointer.
    fn set(&mut self, index: u32, size: u64, value: Ptr<u64>) {
        self.words.retain(|&(of, ..)| of != index);
        let role = if size == 8 {
            Role::Argument(index as u16)
        } else {
            Role::Indirect
        };
        self.words.extend(
            value
                .each((size / 8) as u32)
                .filter(|&word| word != 0)
                .map(|word| (index, role, word)),
        );
    }
}

/// The driver that the program made a context of, which may know the sizes of arguments.
static DRIVER: AtomicU64 = AtomicU64::new(0);

pub fn note_driver(driver: Handle) {
    DRIVER.store(driver, Relaxed);
}

/// For a launch that brings all its arguments, but not their sizes.
fn set_all(kernel: Handle, values: Ptr<Ptr<u64>>) {
    let sizes = argument_sizes(kernel);
    change(kernel, |kernel| {
        kernel.words.clear();
        kernel.anywhere |= sizes.is_none();
        let sizes = sizes.unwrap_or_default();
        for ((index, &size), value) in (0..).zip(&sizes).zip(values.each(sizes.len() as u32)) {
            kernel.set(index, size.into(), value);
        }
    });
}

fn argument_sizes(kernel: Handle) -> Option<Vec<u32>> {
    type SizeOf = unsafe extern "C" fn(Handle, u32, &mut u32) -> Status;
    let driver = Some(DRIVER.load(Relaxed)).filter(|&driver| driver != 0)?;
    let (name, mut address) = (
        Ptr::to_str(c"zexKernelGetArgumentSize"),
        std::ptr::null_mut(),
    );
    // The whole structure is longer than the part that is read.
    let mut properties =
        [Tagged::new(abi::KERNEL_PROPERTIES, KernelProperties { arguments: 0 }); 8];
    // SAFETY: the kernel is the launch's, and the extension has this type in Intel's header.
    unsafe {
        zeDriverGetExtensionFunctionAddress(driver, name, Ptr::to(&mut address))
            .result()
            .ok()?;
        let size_of = std::mem::transmute::<*mut c_void, Option<SizeOf>>(address)?;
        zeKernelGetProperties(kernel, Ptr::to_all(&mut properties))
            .result()
            .ok()?;
        let own = driver_handle(kernel)?;
        let size = |index| {
            let mut size = 0;
            size_of(own, index, &mut size).is_ok().then_some(size)
        };
        (0..properties[0].fields.arguments).map(size).collect()
    }
}

/// With several drivers the loader wraps handles, and an extension takes the one inside.
fn driver_handle(kernel: Handle) -> Option<Handle> {
    const KERNEL: u32 = 11;
    crate::process::library::imports! { in super::LOADER;
        fn zelLoaderTranslateHandle(kind: u32, handle: Handle, out: &mut Handle) -> Status;
    }
    let mut own = 0;
    // SAFETY: the handle is a kernel's.
    unsafe { zelLoaderTranslateHandle(KERNEL, kernel, &mut own) }
        .is_ok()
        .then_some(own)
}

fn launch(call: &Call, kernel: Handle) -> Task {
    let Some(kernel) = KERNELS.lock().get(&kernel).cloned() else {
        return launch_unknown(call);
    };
    let arguments = kernel.words.iter().map(|&(_, role, word)| (role, word));
    launched(checker::launch(
        call,
        kernel.name,
        arguments,
        kernel.anywhere,
    ))
}

pub fn launch_unknown(call: &Call) -> Task {
    launched(checker::launch(
        call,
        checker::kernel("<unknown>"),
        [],
        true,
    ))
}

fn launched(step: Step) -> Task {
    Task::Steps(vec![step])
}
