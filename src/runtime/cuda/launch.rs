//! Kernel launches: the kernel's name, and the words of its arguments that may be pointers.

use std::ffi::{CStr, c_char};
use std::sync::Arc;

use devsan_shadow::{KernelId, Role, Step};
use hashbrown::HashMap;

use super::abi::*;
use super::driver::*;
use super::stream::{StackRation, Stream};
use crate::checker;
use crate::process::hook::hooks;
use crate::process::{Call, Lock};
use crate::report::sink;

struct Kernel {
    id: KernelId,
    stacks: StackRation,
    /// `None` if the driver is too old to tell.
    parameters: Option<Vec<Parameter>>,
}

/// The driver knows no types. One of exactly 8 bytes is taken for a pointer if it holds a buffer's
/// address. The words of a larger one may be unused or padding, so they are never accused.
#[derive(Clone, Copy)]
struct Parameter {
    index: usize,
    /// Among all the arguments, when they come as one block.
    offset: usize,
    size: usize,
}

const STACKS_PER_KERNEL: u32 = 32;

static KERNELS: Lock<Option<HashMap<Handle, Arc<Kernel>>>> = Lock::new(None);

/// Handles may be about to stand for other kernels.
pub fn forget_kernels() {
    *KERNELS.lock() = None;
}

impl Kernel {
    #[inline]
    fn of(handle: Handle) -> Arc<Self> {
        let known = KERNELS
            .lock()
            .as_ref()
            .and_then(|kernels| kernels.get(&handle).cloned());
        known.unwrap_or_else(|| {
            let kernel = Arc::new(apart_from_captures(|| Self::describe(handle)));
            KERNELS
                .lock()
                .get_or_insert_default()
                .insert(handle, kernel.clone());
            kernel
        })
    }

    /// A launch takes a `CUfunction` or a `CUkernel`, and each has its own queries.
    #[cold]
    fn describe(handle: Handle) -> Self {
        type Name = unsafe fn(&mut *const c_char, Handle) -> Status;
        type Info = unsafe fn(Handle, usize, &mut usize, &mut usize) -> Status;
        let queries: [(Name, Info); 2] = [
            (cuFuncGetName, cuFuncGetParamInfo),
            (cuKernelGetName, cuKernelGetParamInfo),
        ];
        for (name_of, info_of) in queries {
            // SAFETY: the driver refuses a handle of the other type, and gives a C string.
            let name =
                unsafe { get(|name| name_of(name, handle)).map(|name| CStr::from_ptr(name)) };
            let Ok(name) = name else { continue };
            let parameter = |index| {
                let mut offset = 0;
                // SAFETY: the handle is of this type, and the pointers are to locals.
                let size = get(|size| unsafe { info_of(handle, index, &mut offset, size) });
                size.map(|size| Parameter {
                    index,
                    offset,
                    size,
                })
            };
            let all = (0..).map_while(|index| parameter(index).ok());
            let is_known = !matches!(parameter(0), Err(ERROR_NOT_SUPPORTED));
            return Self {
                id: checker::kernel(&name.to_string_lossy()),
                stacks: StackRation::new(STACKS_PER_KERNEL),
                parameters: is_known.then(|| all.filter(|it| it.size >= 8).collect()),
            };
        }
        sink::note("the name and the arguments of a kernel are unknown before CUDA 12.4");
        Self {
            id: checker::kernel("<unknown>"),
            stacks: StackRation::new(STACKS_PER_KERNEL),
            parameters: None,
        }
    }
}

/// The block of arguments that `extra` names, if it does.
///
/// # Safety
///
/// `extra` is null, or a list of keys and values as `cuLaunchKernel` takes it.
unsafe fn packed<'a>(mut extra: Arguments) -> &'a [u8] {
    let (mut start, mut size) = (std::ptr::null(), 0);
    // SAFETY: the caller says so.
    unsafe {
        while let Some(key) = extra
            .as_ref()
            .map(|key| key.addr())
            .filter(|&key| key != LAUNCH_PARAM_END)
        {
            let value = *extra.add(1);
            match key {
                LAUNCH_PARAM_BUFFER_POINTER => start = value.cast(),
                LAUNCH_PARAM_BUFFER_SIZE => {
                    size = value.cast::<usize>().as_ref().map_or(0, |size| *size)
                }
                _ => {}
            }
            extra = extra.add(2);
        }
        array(start, size)
    }
}

/// Checks a launch, whose `arguments` and `extra` are as the driver's documentation demands.
#[inline]
pub fn check(call: &Call, function: Handle, arguments: Arguments, extra: Arguments) -> Step {
    let kernel = Kernel::of(function);
    kernel.stacks.draw(call);
    // SAFETY: the driver reads the same list.
    let block = unsafe { packed(extra) };
    let words = kernel.parameters.iter().flatten().flat_map(
        |&Parameter {
             index,
             offset,
             size,
         }| {
            let value = match arguments.is_null() {
                // SAFETY: the driver reads as many bytes of each argument.
                false => unsafe { array((*arguments.add(index)).cast::<u8>(), size) },
                true => block.get(offset..offset + size).unwrap_or_default(),
            };
            let role = if size == 8 {
                Role::Argument(index as u16)
            } else {
                Role::Indirect
            };
            let words = value
                .as_chunks()
                .0
                .iter()
                .map(|&word| Pointer::from_ne_bytes(word));
            words
                .filter(|&word| could_be_buffer(word))
                .map(move |word| (role, word))
        },
    );
    checker::launch(call, kernel.id, words, kernel.parameters.is_none())
}

/// Spares the look-up for counts, strides and most floats.
#[inline]
fn could_be_buffer(word: Pointer) -> bool {
    (1 << 32..1 << 56).contains(&word)
}

#[inline]
fn launch(call: &Call, stream: Handle, step: Step, real: impl FnOnce() -> Status) -> Status {
    Stream::named(call, stream).submitted(call, real(), [step])
}

hooks! { pub static HOOKS in DRIVER, exported = true;
    fn cuLaunchKernel | cuLaunchKernel_ptsz(
        function: Handle, grid_x: u32, grid_y: u32, grid_z: u32, x: u32, y: u32, z: u32,
        shared_bytes: u32, stream: Handle, arguments: Arguments, extra: Arguments,
    ) -> Status = |call, pass, _| launch(call, stream, check(call, function, arguments, extra), pass);

    fn cuLaunchCooperativeKernel | cuLaunchCooperativeKernel_ptsz(
        function: Handle, grid_x: u32, grid_y: u32, grid_z: u32, x: u32, y: u32, z: u32,
        shared_bytes: u32, stream: Handle, arguments: Arguments,
    ) -> Status = |call, pass, _| launch(call, stream, check(call, function, arguments, std::ptr::null()), pass);

    fn cuLaunchKernelEx | cuLaunchKernelEx_ptsz(
        config: *const LaunchConfig, function: Handle, arguments: Arguments, extra: Arguments,
    ) -> Status = |call, pass, _| {
        // SAFETY: the driver reads the same structure.
        let Some(config) = (unsafe { config.as_ref() }) else { return pass() };
        launch(call, config.stream, check(call, function, arguments, extra), pass)
    };
}
