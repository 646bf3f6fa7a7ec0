//! The pools that devsan watches from outside: PyTorch's cache, CuPy's pools, those that announce
//! themselves through NVTX, and the frees of SYCL and OpenMP. Each file finds its way in, and passes what it sees on to the checker.

mod cupy;
pub mod frees;
mod nvtx;
mod observer;
pub mod torch;

use devsan_shadow::StackId;

use crate::checker::Call;
use crate::process::{self, checker, contained};
use crate::sys::with_stack_for_a_hook;
use crate::{options, runtime};

/// Runs `body` as the check of a call that is not a runtime's.
#[inline]
fn checked<T>(name: &'static &'static str, body: impl FnOnce(&Call) -> T) -> Option<T> {
    contained(|| with_stack_for_a_hook(|| body(&process::call(name))))
}

/// Spares an array's call the framework's native frames, and returns whether the array may leak.
/// Only those frames tell a forgotten array from a library's workspace.
#[inline]
fn abridge(call: &Call, native: StackId) -> bool {
    let may_leak = options::get().array_leaks;
    if !may_leak {
        call.abridge(native);
    }
    may_leak
}

/// Must come before the pool can hand the memory out again.
#[inline]
fn free_array(call: &Call, address: u64) {
    if options::get().detect_uninitialized && runtime::may_be_capturing() {
        checker().leave_array_to_graph(address);
    }
    checker().free_array(call, address);
}
