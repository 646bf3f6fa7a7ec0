//! Loaded code: the bounds of its variables, and the names of its kernels.

use std::collections::BTreeMap;

use devsan_shadow::{Family, KernelId, Origin, Span};

use super::abi::*;
use super::{ROCR, memory, rocr, unless_from_hip};
use crate::checker;
use crate::process::hook::hooks;
use crate::process::{Call, Lock};

#[derive(Clone, Copy)]
pub struct Kernel {
    executable: Handle,
    pub name: KernelId,
    pub argument_bytes: u64,
}

/// By the number that a dispatch names them with.
static KERNELS: Lock<BTreeMap<u64, Kernel>> = Lock::new(BTreeMap::new());
/// By executable.
static VARIABLES: Lock<BTreeMap<Handle, Vec<Span>>> = Lock::new(BTreeMap::new());

hooks! { pub static HOOKS in ROCR, exported = true;
    fn hsa_executable_load_agent_code_object(
        executable: Handle, agent: Handle, reader: Handle, options: Pointer, out: Pointer,
    ) -> Status = |_, pass, _| Status::of(checker::retrying(|| pass().ok()));
    fn hsa_executable_freeze(executable: Handle, options: Pointer) -> Status =
        |call, pass, _| unless_from_hip(call, pass, || pass().ok().inspect(|()| learn(call, executable)));
    fn hsa_executable_destroy(executable: Handle) -> Status = |_, pass, _| {
        forget(executable);
        pass()
    };
}

fn learn(call: &Call, executable: Handle) {
    let mut variables = Vec::new();
    for symbol in rocr::symbols(executable) {
        match rocr::symbol_number(symbol, EXECUTABLE_SYMBOL_INFO_TYPE).map(|kind| kind as u32) {
            Some(SYMBOL_KIND_VARIABLE) => variables.extend(variable(symbol)),
            Some(SYMBOL_KIND_KERNEL) => {
                let kernel = describe_kernel(executable, symbol);
                KERNELS.lock().extend(kernel);
            }
            _ => {}
        }
    }
    for &span in &variables {
        memory::adopt(
            call,
            Origin::Global,
            Family("hsa_executable_destroy"),
            span,
            span,
        );
    }
    VARIABLES.lock().insert(executable, variables);
}

fn variable(symbol: Handle) -> Option<Span> {
    let start = rocr::symbol_number(symbol, EXECUTABLE_SYMBOL_INFO_VARIABLE_ADDRESS)?;
    let len = rocr::symbol_number(symbol, EXECUTABLE_SYMBOL_INFO_VARIABLE_SIZE)?;
    (start != 0 && len != 0).then_some(Span::new(start, len))
}

fn describe_kernel(executable: Handle, symbol: Handle) -> Option<(u64, Kernel)> {
    let object = rocr::symbol_number(symbol, EXECUTABLE_SYMBOL_INFO_KERNEL_OBJECT)?;
    let argument_bytes =
        rocr::symbol_number(symbol, EXECUTABLE_SYMBOL_INFO_KERNEL_KERNARG_SEGMENT_SIZE)?;
    let name = rocr::symbol_name(symbol)?;
    let name = checker::kernel(name.strip_suffix(".kd").unwrap_or(&name));
    Some((
        object,
        Kernel {
            executable,
            name,
            argument_bytes,
        },
    ))
}

pub fn kernel(object: u64) -> Option<Kernel> {
    KERNELS.lock().get(&object).copied()
}

fn forget(executable: Handle) {
    KERNELS
        .lock()
        .retain(|_, kernel| kernel.executable != executable);
    let variables = VARIABLES.lock().remove(&executable);
    for span in variables.into_iter().flatten() {
        checker::disown(Origin::Global, span);
    }
}

pub fn forget_all() {
    KERNELS.lock().clear();
    VARIABLES.lock().clear();
}
