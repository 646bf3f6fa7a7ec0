//! Loaded code: the bounds of its variables, and the parameters of its kernels.

use std::sync::Arc;

use devsan_shadow::{Family, Span};

use super::abi::*;
use super::{API, ROCR, driver, session, unless_from_hip};
use crate::checker::{Call, Code, Param, ParamKind, Signature, output};
use crate::process::checker;
use crate::process::hook::hooks;
use crate::runtime::code_object::{self, Kernel};
use crate::sys::{In, Lock, Map, Out, map};

const FAMILY: Family = Family(&"hsa_executable_destroy");

/// By the number that a dispatch names them with, each with its executable.
static KERNELS: Lock<Map<u64, (Handle, Arc<Signature>)>> = Lock::new(map());

/// What the code objects of each executable say of their kernels, until it is frozen.
static DESCRIBED: Lock<Map<Handle, Vec<Kernel>>> = Lock::new(map());

hooks! { pub static HOOKS in ROCR, exported = true;
    fn hsa_executable_load_agent_code_object(
        executable: Handle, agent: Handle, reader: Handle, options: Pointer, out: Out<Handle>,
    ) -> Status = |_, pass, next| unless_from_hip(|| checker().with_memory(pass), || {
        let loaded = checker().retrying(|| output(|out| next(executable, agent, reader, options, out)));
        Status::of(loaded.map(|loaded| {
            out.set(loaded);
            read_metadata(executable, Some(loaded));
        }))
    });
    fn hsa_executable_load_code_object(executable: Handle, agent: Handle, code: Handle, options: Pointer) -> Status =
        |_, pass, _| checker().with_memory(pass).on_success(|| read_metadata(executable, None));
    fn hsa_executable_freeze(executable: Handle, options: Pointer) -> Status =
        |call, pass, _| unless_from_hip(pass, || pass().on_success(|| learn(call, executable)));
    fn hsa_executable_destroy(executable: Handle) -> Status = |_, pass, _| {
        DESCRIBED.lock().remove(&executable);
        KERNELS.lock().retain(|_, kernel| kernel.0 != executable);
        checker().unload(API.id(executable));
        pass()
    };
}

/// Comes before the call that has loaded the code object returns, as its reader may go after that.
fn read_metadata(executable: Handle, loaded: Option<Handle>) {
    if let Some(file) = driver::code_object(executable, loaded) {
        // SAFETY: the reader, and so the file, lasts until the call returns.
        let kernels =
            code_object::kernels(unsafe { In::from_raw(file.start as *const u8).array(file.len) });
        DESCRIBED
            .lock()
            .entry(executable)
            .or_default()
            .extend(kernels);
    }
}

fn learn(call: &Call, executable: Handle) {
    let described = DESCRIBED.lock().remove(&executable).unwrap_or_default();
    let described = described.iter().map(|it| (&*it.symbol, it)).collect();
    for symbol in driver::symbols(executable) {
        match driver::symbol_number(symbol, EXECUTABLE_SYMBOL_INFO_TYPE).map(|kind| kind as u32) {
            Some(SYMBOL_KIND_VARIABLE) => {
                if let Some((span, session)) = variable(symbol).zip(session::current()) {
                    checker().adopt_global(
                        call,
                        session.host_device(),
                        API.id(executable),
                        FAMILY,
                        span,
                    );
                }
            }
            Some(SYMBOL_KIND_KERNEL) => {
                if let Some((object, signature)) = describe_kernel(symbol, &described) {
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
    // A profiler copies whole sections of these, which also hold data that has no symbol.
    let name = driver::symbol_name(symbol)?;
    let is_profile = name.starts_with("__prof") || name.starts_with("__llvm_prf");
    (start != 0 && len != 0 && !is_profile).then_some(Span::new(start, len))
}

fn describe_kernel(symbol: Handle, described: &Map<&str, &Kernel>) -> Option<(u64, Signature)> {
    let object = driver::symbol_number(symbol, EXECUTABLE_SYMBOL_INFO_KERNEL_OBJECT)?;
    let name = driver::symbol_name(symbol)?;
    // The arguments may lie where the host cannot read them, so they do not bound a kernel's reach.
    if let Some(kernel) = described.get(&*name) {
        return Some((
            object,
            Signature {
                anywhere: true,
                ..kernel.signature()
            },
        ));
    }
    // With no metadata, they all pass for one structure.
    let size =
        driver::symbol_number(symbol, EXECUTABLE_SYMBOL_INFO_KERNEL_KERNARG_SEGMENT_SIZE)? as usize;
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
    DESCRIBED.lock().clear();
    KERNELS.lock().clear();
}
