//! The arguments of a launch, as CUDA and HIP take them.

use std::sync::Arc;

use devsan_shadow::Step;

use super::abi::{LAUNCH_PARAM_BUFFER_POINTER, LAUNCH_PARAM_BUFFER_SIZE};
use crate::checker::{Call, Command, Param, Signature};
use crate::process::checker;
use crate::sys::In;

/// A pointer to each argument.
pub type Each<'call> = In<'call, In<'call, u8>>;
/// Keys and values in turn, which may name one block with all the arguments.
pub type Extra<'call> = In<'call, usize>;

/// Checks a launch.
///
/// # Safety
/// The arguments must be those of a launch of a kernel with this signature.
#[inline]
pub unsafe fn launch(call: &Call, signature: &Signature, each: Each, extra: Extra) -> Step {
    // SAFETY: the caller's promise.
    checker().launch(call, signature, unsafe { reader(each, extra) })
}

/// Keeps a launch for later, as a node of a graph does.
///
/// # Safety
/// The arguments must be those of a launch of a kernel with this signature.
pub unsafe fn command(signature: Arc<Signature>, each: Each, extra: Extra) -> Command {
    // SAFETY: the caller's promise.
    let read = unsafe { reader(each, extra) };
    let count = signature
        .params
        .iter()
        .map(|param| usize::from(param.index) + 1)
        .max();
    let mut arguments = vec![Box::default(); count.unwrap_or(0)];
    for param in &signature.params {
        arguments[usize::from(param.index)] = read(param).into();
    }
    Command::Kernel(signature, arguments.into())
}

/// # Safety
/// It must be asked only for parameters of the kernel that these are the arguments of.
#[inline]
pub unsafe fn reader<'call>(
    each: Each<'call>,
    extra: Extra<'call>,
) -> impl Fn(&Param) -> &'call [u8] {
    // SAFETY: the caller's promise. The runtime reads the same bytes.
    let block = unsafe { packed(extra) };
    move |param| {
        let index = usize::from(param.index);
        // SAFETY: the caller's promise covers this parameter.
        match unsafe { each.array(index + 1) }.get(index) {
            // SAFETY: the caller's promise covers this parameter.
            Some(argument) => unsafe { argument.array(param.size) },
            None => (block.get(param.offset..param.offset + param.size)).unwrap_or_default(),
        }
    }
}

/// # Safety
/// `extra` must be null, or such a list, which ends at any other key.
unsafe fn packed<'call>(extra: Extra<'call>) -> &'call [u8] {
    let (mut start, mut size) = (In::<u8>::NULL, 0);
    for key in (0..).step_by(2) {
        // SAFETY: the caller's promise, which says what each of these values points to.
        unsafe {
            let value = || In::to(&extra.array(key + 2)[key + 1]);
            match extra.array(key + 1).get(key) {
                Some(&LAUNCH_PARAM_BUFFER_POINTER) => {
                    start = value().cast().get().unwrap_or(In::NULL)
                }
                Some(&LAUNCH_PARAM_BUFFER_SIZE) => {
                    size = value()
                        .cast::<In<usize>>()
                        .get()
                        .and_then(In::get)
                        .unwrap_or(0)
                }
                _ => break,
            }
        }
    }
    // SAFETY: the caller's promise.
    unsafe { start.array(size) }
}
