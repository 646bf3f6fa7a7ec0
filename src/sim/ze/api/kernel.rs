//! Kernels, and their launches. A skipped one still takes its turn, and uses its buffers until then.

use std::ffi::CString;

use super::device::{MAX_GROUP, SUB_GROUP};
use super::list::appends;
use crate::abi::{self, Array, Handle, Name, Outcome, Tagged};
use crate::engine::{ARGUMENTS, Command, KernelFn, Launch, Move};
use crate::{enter, skipped};

#[derive(Clone)]
pub struct Kernel {
    pub name: CString,
    /// Unknown in a module whose format is not understood.
    argument_count: Option<usize>,
    is_skipped: bool,
    launch: Launch,
}

impl Kernel {
    pub fn new(name: &[u8], argument_count: Option<usize>, code: Option<KernelFn>) -> Self {
        extern "C" fn nothing(_: &[u64; ARGUMENTS], _: Move, _: Move) {}
        Self {
            name: CString::new(name).unwrap_or_default(),
            argument_count,
            is_skipped: code.is_none(),
            launch: Launch {
                code: code.unwrap_or(nothing),
                arguments: [0; ARGUMENTS],
                indirect: false,
            },
        }
    }

    fn launching(&self) -> Command {
        if self.is_skipped {
            skipped::warn(&self.name.to_string_lossy());
        }
        Command::Launch(self.launch)
    }
}

#[repr(C)]
pub struct Desc {
    flags: u32,
    name: Name,
}

pub extern "C" fn create(module: Handle, desc: &Tagged<Desc>, out: &mut Handle) -> Outcome {
    let mut gpu = enter()?;
    let kernel = gpu.modules.get(module)?.kernel(desc.fields.name.bytes());
    *out = gpu.kernels.insert(kernel.ok_or(abi::INVALID_KERNEL_NAME)?);
    Ok(())
}

pub extern "C" fn destroy(kernel: Handle) -> Outcome {
    enter()?.kernels.remove(kernel).map(drop)
}

/// An argument is the first eight bytes of its value.
pub fn word(value: &Array<u8>, size: usize) -> u64 {
    let bytes = value.first(size.min(8)).iter().rev();
    bytes.fold(0, |word, &byte| word << 8 | u64::from(byte))
}

pub extern "C" fn set_argument(
    kernel: Handle,
    index: u32,
    size: usize,
    value: Array<u8>,
) -> Outcome {
    let mut gpu = enter()?;
    let (kernel, index) = (gpu.kernels.get(kernel)?, index as usize);
    if kernel.argument_count.is_some_and(|count| index >= count) {
        return Err(abi::INVALID_KERNEL_ARGUMENT_INDEX);
    }
    kernel.launch.set_argument(index, word(&value, size));
    Ok(())
}

pub extern "C" fn set_indirect_access(kernel: Handle, flags: u32) -> Outcome {
    enter()?.kernels.get(kernel)?.launch.indirect = flags != 0;
    Ok(())
}

pub extern "C" fn properties(kernel: Handle, out: &mut Tagged<[u32; 19]>) -> Outcome {
    let arguments = enter()?.kernels.get(kernel)?.argument_count.unwrap_or(0);
    // It requires no shape and no memory of its own, and its UUID is zero.
    out.fields = [0; _];
    out.fields[0] = arguments as u32;
    out.fields[6..8].copy_from_slice(&[SUB_GROUP, MAX_GROUP / SUB_GROUP]);
    Ok(())
}

pub extern "C" fn name(kernel: Handle, size: &mut usize, mut out: Array<u8>) -> Outcome {
    out.write_text(size, enter()?.kernels.get(kernel)?.name.as_bytes_with_nul());
    Ok(())
}

/// The widest row that divides the grid.
pub extern "C" fn group_size(
    _: Handle,
    width: u32,
    _: u32,
    _: u32,
    x: &mut u32,
    y: &mut u32,
    z: &mut u32,
) -> Outcome {
    let widest = (1..=MAX_GROUP).rfind(|&it| width.is_multiple_of(it));
    (*x, *y, *z) = (widest.unwrap_or(1), 1, 1);
    Ok(())
}

pub extern "C" fn cooperative_groups(_: Handle, count: &mut u32) -> Outcome {
    *count = 16;
    Ok(())
}

/// Intel's extension. Every argument of a host function is a word, and the others' are not known.
pub extern "C" fn argument_size(kernel: Handle, _index: u32, out: &mut u32) -> Outcome {
    if crate::lock().kernels.get(kernel)?.is_skipped {
        return Err(abi::UNSUPPORTED_FEATURE);
    }
    *out = size_of::<u64>() as u32;
    Ok(())
}

/// `ze_group_count_t` and `ze_group_size_t`.
#[repr(C)]
pub struct Grid([u32; 3]);

appends! {
    /// A kernel runs once, whatever the grid.
    fn launch(kernel: Handle, _grid: usize) { [crate::lock().kernels.get(kernel)?.launching()] }
    fn launch_with_arguments(kernel: Handle, _: Grid, _: Grid, values: Array<&u64>, _: usize) {
        let mut gpu = crate::lock();
        let kernel = gpu.kernels.get(kernel)?;
        // The values of a skipped kernel have unknown sizes, so they could name any buffer.
        kernel.launch.indirect |= kernel.is_skipped;
        let readable = kernel.argument_count.filter(|_| !kernel.is_skipped).unwrap_or(0);
        for (index, &&value) in values.first(readable).iter().enumerate() {
            kernel.launch.set_argument(index, value);
        }
        [kernel.launching()]
    }
}
