//! Kernels, and appending their launches.

use std::ffi::CString;
use std::sync::Arc;

use super::device::MAX_GROUP;
use super::list::appends;
use crate::abi::{self, Array, Handle, Name, Outcome, Tagged};
use crate::engine::Command;
use crate::launch::{Code, Launch, first_word};
use crate::{enter, lock};
use devsan_spirv::{Entry, Parameter};

#[derive(Clone)]
pub struct Kernel {
    pub name: CString,
    /// What its next launch will be.
    pub launch: Launch,
}

impl Kernel {
    pub fn new(name: &[u8], code: Code) -> Self {
        Self {
            name: CString::new(name).unwrap_or_default(),
            launch: Launch::new(Arc::new(code)),
        }
    }

    fn entry(&self) -> Option<&Entry> {
        if let Code::Spirv(_, entry) = &*self.launch.code {
            Some(entry)
        } else {
            None
        }
    }

    /// Zeroes, unless it requires one.
    fn required_group_size(&self) -> [u32; 3] {
        self.entry().map_or([0; 3], |entry| entry.group_size)
    }

    fn set_group_size(&mut self, size: [u32; 3]) -> Outcome {
        let items = size.into_iter().fold(1, u32::saturating_mul);
        if !(1..=MAX_GROUP).contains(&items)
            || ![[0; 3], size].contains(&self.required_group_size())
        {
            return Err(abi::INVALID_GROUP_SIZE_DIMENSION);
        }
        self.launch.shape.group_size = size;
        Ok(())
    }

    fn launching(&self, Grid(groups): Grid, counts: Option<usize>) -> Command {
        let mut launch = self.launch.clone();
        (launch.shape.groups, launch.counts) = (groups, counts);
        Command::Launch(launch)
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

pub extern "C" fn set_argument(
    kernel: Handle,
    index: u32,
    size: usize,
    value: Array<u8>,
) -> Outcome {
    let set =
        enter()?
            .kernels
            .get(kernel)?
            .launch
            .set_argument(index as usize, size, value.first(size));
    set.ok_or(abi::INVALID_KERNEL_ARGUMENT_INDEX)
}

pub extern "C" fn set_group_size(kernel: Handle, x: u32, y: u32, z: u32) -> Outcome {
    lock().kernels.get(kernel)?.set_group_size([x, y, z])
}

pub extern "C" fn set_offset(kernel: Handle, x: u32, y: u32, z: u32) -> Outcome {
    lock().kernels.get(kernel)?.launch.shape.offset = [x, y, z];
    Ok(())
}

pub extern "C" fn set_indirect_access(kernel: Handle, flags: u32) -> Outcome {
    enter()?.kernels.get(kernel)?.launch.indirect = flags;
    Ok(())
}

pub extern "C" fn indirect_access(kernel: Handle, flags: &mut u32) -> Outcome {
    *flags = enter()?.kernels.get(kernel)?.launch.indirect;
    Ok(())
}

pub extern "C" fn properties(kernel: Handle, out: &mut Tagged<[u32; 19]>) -> Outcome {
    const PREFERRED_GROUP_SIZE: u32 = 0x21;
    const MAX_GROUP_SIZE: u32 = 0x1_0013;
    let kernel = enter()?.kernels.get(kernel)?.clone();
    let required = kernel.entry().map_or(0, |entry| entry.sub_group_size);
    let (sub_group, _) = kernel.launch.code.sub_groups();
    // It needs no memory of its own, and its UUID is zero.
    out.fields = [0; _];
    out.fields[0] = kernel.launch.code.parameter_count().unwrap_or(0) as u32;
    out.fields[1..4].copy_from_slice(&kernel.required_group_size());
    out.fields[5..8].copy_from_slice(&[required, sub_group, MAX_GROUP / sub_group]);
    out.answer(PREFERRED_GROUP_SIZE, sub_group);
    out.answer(MAX_GROUP_SIZE, MAX_GROUP);
    Ok(())
}

pub extern "C" fn name(kernel: Handle, size: &mut usize, mut out: Array<u8>) -> Outcome {
    out.write_text(size, enter()?.kernels.get(kernel)?.name.as_bytes_with_nul());
    Ok(())
}

/// No kernel has any.
pub extern "C" fn attributes(_: Handle, size: &mut u32, out: Option<&mut Array<u8>>) -> Outcome {
    *size = 1;
    out.into_iter()
        .for_each(|text| text.wanted(size, 1).fill(0));
    Ok(())
}

/// The widest row that divides the grid.
pub extern "C" fn group_size(
    kernel: Handle,
    width: u32,
    _: u32,
    _: u32,
    x: &mut u32,
    y: &mut u32,
    z: &mut u32,
) -> Outcome {
    let widest = (1..=MAX_GROUP)
        .rfind(|&size| width.is_multiple_of(size))
        .unwrap_or(1);
    let required = Some(lock().kernels.get(kernel)?.required_group_size());
    [*x, *y, *z] = required
        .filter(|&size| size != [0; 3])
        .unwrap_or([widest, 1, 1]);
    Ok(())
}

/// An engine does not promise to run two groups at the same time.
pub extern "C" fn cooperative_groups(kernel: Handle, count: &mut u32) -> Outcome {
    *count = lock().kernels.get(kernel)?.entry().map_or(16, |_| 1);
    Ok(())
}

/// Intel's extension.
pub extern "C" fn argument_size(kernel: Handle, index: u32, out: &mut u32) -> Outcome {
    let code = lock().kernels.get(kernel)?.launch.code.clone();
    code.parameter_count().ok_or(abi::UNSUPPORTED_FEATURE)?;
    *out = code.parameter(index as usize).size() as u32;
    Ok(())
}

/// `ze_group_count_t` and `ze_group_size_t`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Grid(pub [u32; 3]);

appends! {
    fn launch(kernel: Handle, groups: &Grid) { [lock().kernels.get(kernel)?.launching(*groups, None)] }
    fn launch_with_parameters(kernel: Handle, groups: &Grid, _: usize) { [lock().kernels.get(kernel)?.launching(*groups, None)] }
    fn launch_indirect(kernel: Handle, counts: usize) { [lock().kernels.get(kernel)?.launching(Grid([0; 3]), Some(counts))] }
    fn launch_with_arguments(kernel: Handle, groups: Grid, size: Grid, values: Array<Array<u8>>, _: usize) {
        let mut gpu = lock();
        let kernel = gpu.kernels.get(kernel)?;
        kernel.set_group_size(size.0)?;
        let code = kernel.launch.code.clone();
        // The values of a native kernel have unknown sizes, so they could name any buffer.
        kernel.launch.indirect |= u32::from(code.parameter_count().is_none());
        for (index, value) in values.first(code.parameter_count().unwrap_or(0)).iter().enumerate() {
            let value = value.first(code.parameter(index).size());
            let size = if code.parameter(index) == Parameter::Local { first_word(value) } else { value.len() };
            kernel.launch.set_argument(index, size, value);
        }
        [kernel.launching(groups, None)]
    }
}
