//! Kernels, their arguments and their launches.

use std::sync::Arc;

use devsan_shadow::Step;

use super::abi::{Desc, Grid, Handle, KernelDesc, KernelProperties, Opaque, Status, Tagged};
use super::append::Append;
use super::calls::{Reply, appends, calls};
use super::checked::{Launch, OwnKernel, Settings};
use super::driver;
use crate::checker::{Call, Code, Param, ParamKind, Signature};
use crate::process::checker;
use crate::report::sink;
use crate::sys::{In, Lock, Map, Out, Text, map};

calls! { pub static CALLS, exported = true;
    After fn zeKernelCreate(module: Handle, desc: Desc<KernelDesc>, out: Out<Handle>) = |_, pass, _| pass().on_success(|| {
        // SAFETY: the driver has just read the name.
        let name = unsafe { Text::from_raw(desc.fields().map_or(0, |desc| desc.name) as *const _) };
        let signature = checker().signature(&name.to_string_lossy(), Vec::new(), false);
        let own = name.get().and_then(|name| OwnKernel::new(out.value(), module, name));
        KERNELS.lock().insert(out.value(), Arc::new(Kernel { signature, arguments: Vec::new(), own }));
    });
    Before fn zeKernelDestroy(kernel: Handle) = |_, pass, _| {
        let known = KERNELS.lock().remove(&kernel);
        known.and_then(|known| known.own.clone()).inspect(|own| own.destroy());
        pass()
    };
    After fn zeKernelSetArgumentValue(kernel: Handle, index: u32, size: u64, value: In<u8>) =
        |_, pass, _| pass().on_success(|| {
            // SAFETY: the driver has just read so many bytes.
            let value = unsafe { value.array(size) };
            change(kernel, |kernel| kernel.set(index, value));
            configure(kernel, |settings| settings.set(index as usize, size, value));
        });
    After fn zeKernelSetIndirectAccess(kernel: Handle, flags: u32) = |_, pass, _| pass().on_success(|| {
        change(kernel, |kernel| kernel.signature.anywhere = flags != 0);
        configure(kernel, |settings| settings.indirect_access = flags);
    });
    After fn zeKernelSetGroupSize(kernel: Handle, x: u32, y: u32, z: u32) =
        |_, pass, _| pass().on_success(|| configure(kernel, |settings| settings.group = Some([x, y, z])));
    After fn zeKernelSetGlobalOffsetExp(kernel: Handle, x: u32, y: u32, z: u32) =
        |_, pass, _| pass().on_success(|| configure(kernel, |settings| settings.offset = Some([x, y, z])));

    /// A hook only so that devsan can call it, by whichever route the program has.
    After fn zeKernelGetProperties(kernel: Handle, out: Out<Tagged<KernelProperties>>) = |_, pass, _| pass();

    Around fn zeCommandListAppendLaunchKernel | zeCommandListAppendLaunchCooperativeKernel(
        list: Handle, kernel: Handle, grid: In<Grid>, signal: Handle, count: u32, waits: In<Handle>,
    ) = |call, pass, next| {
        let launch = Launch { list, kernel, grid: grid.get(), brought: None, signal, count, waits };
        launch.append(call, pass, |twin, _| next(list, twin, grid, signal, count, waits))
    };
    Around fn zeCommandListAppendLaunchKernelIndirect(list: Handle, kernel: Handle, grid: Opaque, signal: Handle, count: u32, waits: In<Handle>) =
        |call, pass, next| {
            let launch = Launch { list, kernel, grid: None, brought: None, signal, count, waits };
            launch.append(call, pass, |twin, _| next(list, twin, grid, signal, count, waits))
        };
    Around fn zeCommandListAppendLaunchKernelWithParameters(
        list: Handle, kernel: Handle, grid: In<Grid>, more: Opaque, signal: Handle, count: u32, waits: In<Handle>,
    ) = |call, pass, next| {
        let launch = Launch { list, kernel, grid: grid.get(), brought: None, signal, count, waits };
        launch.append(call, pass, |twin, _| next(list, twin, grid, more, signal, count, waits))
    };
    Around fn zeCommandListAppendLaunchKernelWithArguments(
        list: Handle, kernel: Handle, grid: Grid, group: Grid, values: In<In<u8>>, more: Opaque, signal: Handle, count: u32, waits: In<Handle>,
    ) = |call, pass, next| {
        // SAFETY: they are this launch's.
        unsafe { set_all(kernel, values) };
        let launch = Launch { list, kernel, grid: Some(grid), brought: Some((group, values)), signal, count, waits };
        launch.append(call, pass, |twin, values| next(list, twin, grid, group, values, more, signal, count, waits))
    };
}

appends! { pub static APPENDS, exported = true;
    /// How many of the kernels run is decided on the device, so none of them is sure to.
    fn zeCommandListAppendLaunchMultipleKernelsIndirect(count: u32, kernels: Opaque, chosen: u64, grids: u64) =
        |call| launch_unknown(call);
    fn zeCommandListAppendGraphExt(graph: Handle, more: Opaque) = |call| launch_unknown(call);
}

/// Its arguments are set one at a time, and stay from one launch to the next.
#[derive(Clone)]
struct Kernel {
    signature: Signature,
    /// The value of each parameter is at its offset.
    arguments: Vec<u8>,
    /// `None` if it is not to be checked.
    own: Option<Arc<OwnKernel>>,
}

/// Shared, so that a launch can be checked with the lock released.
static KERNELS: Lock<Map<Handle, Arc<Kernel>>> = Lock::new(map());

fn change(kernel: Handle, change: impl FnOnce(&mut Kernel)) {
    if let Some(kernel) = KERNELS.lock().get_mut(&kernel) {
        change(Arc::make_mut(kernel));
    }
}

fn configure(kernel: Handle, change: impl FnOnce(&mut Settings)) {
    let own = KERNELS
        .lock()
        .get(&kernel)
        .and_then(|kernel| kernel.own.clone());
    if let Some(own) = own {
        own.configure(change);
    }
}

impl Kernel {
    /// An empty `value` is local memory, or a null pointer.
    fn set(&mut self, index: u32, value: &[u8]) {
        let (index, params) = (index as u16, &mut self.signature.params);
        // One that changes its size gets a second place, so there are as many as it has had sizes.
        for param in params.iter().filter(|it| it.index == index) {
            self.arguments[param.offset..][..param.size].fill(0);
        }
        match params
            .iter()
            .find(|it| (it.index, it.size) == (index, value.len()))
        {
            Some(param) => self.arguments[param.offset..][..param.size].copy_from_slice(value),
            None => {
                params.push(Param {
                    index,
                    offset: self.arguments.len(),
                    size: value.len(),
                    kind: ParamKind::Untyped,
                });
                self.arguments.extend(value);
            }
        }
    }
}

/// For a launch that brings all its arguments, but not their sizes.
///
/// # Safety
/// There must be a value for each parameter of the kernel.
unsafe fn set_all(kernel: Handle, values: In<In<u8>>) {
    let sizes = driver::argument_sizes(kernel);
    if sizes.is_none() {
        sink::warn(
            "the arguments of zeCommandListAppendLaunchKernelWithArguments are not checked, as this \
             driver does not give their sizes",
        );
    }
    change(kernel, |kernel| {
        kernel.arguments.fill(0);
        kernel.signature.anywhere |= sizes.is_none();
        let sizes = sizes.unwrap_or_default();
        // SAFETY: the caller's promise, and these are their sizes.
        unsafe {
            for ((index, &size), value) in (0..).zip(&sizes).zip(values.array(sizes.len())) {
                kernel.set(index, value.array(size));
            }
        }
    });
}

impl Launch<'_> {
    /// `original` appends the launch as it is, and `other` with another kernel and other values.
    fn append(
        self,
        call: &Call,
        original: impl Fn() -> Status,
        other: impl Fn(Handle, In<In<u8>>) -> Status,
    ) -> Reply {
        let kernel = KERNELS.lock().get(&self.kernel).cloned();
        let step = kernel.as_ref().map_or_else(
            || launch_unknown(call),
            |kernel| {
                checker().launch(call, &kernel.signature, |param| {
                    &kernel.arguments[param.offset..][..param.size]
                })
            },
        );
        // SAFETY: the program passes so many events.
        let waits = unsafe { self.waits.array(self.count) };
        let append = |task| Append::new(self.list, task, self.signal, waits);
        match kernel.as_ref().and_then(|kernel| kernel.own.as_ref()) {
            Some(own) => own.launch(call, self, (step, append), original, other),
            None => append(step.into()).into(),
        }
    }
}

pub fn launch_unknown(call: &Call) -> Step {
    checker().launch_unknown(call, "<unknown>")
}
