//! Loaded code: the bounds of its variables, and the names of its kernels.

use std::sync::Arc;

use devsan_shadow::{Family, Span};

use super::abi::*;
use super::{API, ROCR, driver, session, unless_from_hip};
use crate::checker::{Call, Code, Param, ParamKind, Signature};
use crate::process::checker;
use crate::process::hook::hooks;
use crate::sys::{Lock, Map, map};

const FAMILY: Family = Family(&"hsa_executable_destroy");

/// By the number that a dispatch names them with, each with its executable.
static KERNELS: Lock<Map<u64, (Handle, Arc<Signature>)>> = Lock::new(map());

hooks! { pub static HOOKS in ROCR, exported = true;
    fn hsa_executable_load_agent_code_object(
        executable: Handle, agent: Handle, reader: Handle, options: Pointer, out: Pointer,
    ) -> Status = |_, pass, _| checker().with_memory(pass);
    fn hsa_executable_freeze(executable: Handle, options: Pointer) -> Status =
        |call, pass, _| unless_from_hip(pass, || pass().on_success(|| learn(call, executable)));
    fn hsa_executable_destroy(executable: Handle) -> Status = |_, pass, _| {
        KERNELS.lock().retain(|_, kernel| kernel.0 != executable);
        checker().unload(API.id(executable));
        pass()
    };
}

fn learn(call: &Call, executable: Handle) {
    for symbol in driver::symbols(executable) {
        match driver::symbol_number(symbol, EXECUTABLE_SYMBOL_INFO_TYPE).map(|kind| kind as u32) {
            Some(SYMBOL_KIND_VARIABLE) => {
                if let Some((span, session)) = variable(symbol).zip(session::current()) {
                    checker().adopt_global(
                        call,
                        session.host_device(),
                        (API.id(executable), FAMILY),
                        span,
                    );
                }
            }
            Some(SYMBOL_KIND_KERNEL) => {
                if let Some((object, signature)) = describe_kernel(symbol) {
                    KERNELS
                        .lock()
                        .insert(object, (executable, Arc::new(signature)));
                }
            }
            _ => {}
        }
    }
}

fn variable(symbol: Handle) -> Option<Span> {
    let start = driver::symbol_number(symbol, EXECUTABLE_SYMBOL_INFO_VARIABLE_ADDRESS)?;
    let len = driver::symbol_number(symbol, EXECUTABLE_SYMBOL_INFO_VARIABLE_SIZE)?;
    (start != 0 && len != 0).then_some(Span::new(start, len))
}

/// HSA does not say which arguments are pointers, so they all pass for one structure.
fn describe_kernel(symbol: Handle) -> Option<(u64, Signature)> {
    let object = driver::symbol_number(symbol, EXECUTABLE_SYMBOL_INFO_KERNEL_OBJECT)?;
    let size =
        driver::symbol_number(symbol, EXECUTABLE_SYMBOL_INFO_KERNEL_KERNARG_SEGMENT_SIZE)? as usize;
    let name = driver::symbol_name(symbol)?;
    let all = Param {
        index: 0,
        offset: 0,
        size,
        kind: ParamKind::Aggregate,
    };
    Some((
        object,
        checker().signature(name.strip_suffix(".kd").unwrap_or(&name), vec![all], true),
    ))
}

pub fn signature(object: u64) -> Option<Arc<Signature>> {
    Some(KERNELS.lock().get(&object)?.1.clone())
}

pub fn forget_all() {
    KERNELS.lock().clear();
}
