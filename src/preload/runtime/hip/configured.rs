//! The launch of old compilers, which takes one call for its stream and one for each argument.

use super::abi::*;
use super::stream::enqueue;
use super::{HIP, launch};
use crate::checker::Code;
use crate::process::checker;
use crate::process::hook::hooks;
use crate::sys::{In, Lock, Map, map, thread_id};

#[derive(Default)]
struct Configuration {
    stream: Handle,
    arguments: Vec<u8>,
}

/// A stack for each thread, as computing an argument may take a launch of its own.
static CONFIGURED: Lock<Map<u32, Vec<Configuration>>> = Lock::new(map());

hooks! { pub static HOOKS in HIP, exported = true;
    fn hipConfigureCall(grid: Dim3, block: Dim3, shared: u64, stream: Handle) -> Status = |_, pass, _| {
        let new = Configuration { stream, arguments: Vec::new() };
        pass().on_success(|| CONFIGURED.lock().entry(thread_id()).or_default().push(new))
    };
    fn hipSetupArgument(value: In<u8>, size: usize, offset: usize) -> Status =
        // SAFETY: HIP has just copied so many bytes.
        |_, pass, _| pass().on_success(|| _ = set_argument(unsafe { value.array(size) }, offset));
    fn hipLaunchByPtr(stub: Pointer) -> Status = |call, pass, _| {
        let Configuration { stream, arguments } = pop().unwrap_or_default();
        let step = checker().launch(call, &launch::signature_of_stub(stub), |param| {
            arguments.get(param.offset..param.offset + param.size).unwrap_or_default()
        });
        enqueue(call, stream, step, pass)
    };
}

fn set_argument(value: &[u8], offset: usize) -> Option<()> {
    let mut configured = CONFIGURED.lock();
    let arguments = &mut configured.get_mut(&thread_id())?.last_mut()?.arguments;
    let end = offset.checked_add(value.len())?;
    arguments.resize(arguments.len().max(end), 0);
    arguments[offset..end].copy_from_slice(value);
    Some(())
}

fn pop() -> Option<Configuration> {
    let mut configured = CONFIGURED.lock();
    let mut stack = configured.remove(&thread_id())?;
    let last = stack.pop();
    if !stack.is_empty() {
        configured.insert(thread_id(), stack);
    }
    last
}
