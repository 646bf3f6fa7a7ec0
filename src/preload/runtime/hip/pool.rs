//! Pools of stream-ordered memory.

use devsan_shadow::Id;

use super::abi::*;
use super::stream::{Stream, hipStreamDestroy};
use super::{API, HIP, memory};
use crate::checker::{Call, Code, PoolFigure, PoolTraits, output};
use crate::process::checker;
use crate::process::hook::hooks;
use crate::sys::library::imports;
use crate::sys::{In, Out};

imports! { in HIP;
    fn hipStreamCreateWithPriority(stream: Out<Handle>, flags: u32, priority: i32) -> Status;
}

hooks! { pub static HOOKS in HIP, exported = true;
    fn hipMemPoolCreate(out: Out<Handle>, properties: In<PoolProperties>) -> Status = |_, pass, _| pass().on_success(|| {
        let is_exact = properties.get().is_some_and(|it| it.handle_types != 0 || it.max_size != 0);
        checker().note_pool(id(out.value()), PoolTraits { is_exact, ..PoolTraits::default() });
    });
    fn hipMemPoolDestroy(pool: Handle) -> Status = |call, pass, _| drained(call, pool, pass);
    fn hipMemPoolTrimTo(pool: Handle, keep: u64) -> Status = |call, pass, _| drained(call, pool, pass);

    /// The attributes that are corrected take 8 bytes.
    fn hipMemPoolGetAttribute(pool: Handle, name: u32, out: Out<u64>) -> Status = |call, pass, _| {
        let correct = |figure| out.set(checker().pool_figure(id(pool), figure, out.value()));
        match name {
            POOL_USED => pass().on_success(|| correct(PoolFigure::Used)),
            POOL_MOST_USED => pass().on_success(|| correct(PoolFigure::MostUsed)),
            POOL_RESERVED if checker().is_pool_unused(id(pool)) => drained(call, pool, pass),
            POOL_RESERVED => pass().on_success(|| correct(PoolFigure::Reserved)),
            _ => pass(),
        }
    };
    fn hipMemPoolSetAttribute(pool: Handle, name: u32, value: Pointer) -> Status = |_, pass, _| pass().on_success(|| {
        if name == POOL_MOST_USED {
            checker().reset_most_used(id(pool));
        }
    });
}

pub fn id(pool: Handle) -> Id {
    API.id(pool)
}

/// Makes a call that needs a pool to have its blocks back. `hipFree` would wait for every stream, so
/// they go back on a new one. With the highest priority, it shares no queue with ordinary streams.
fn drained(call: &Call, pool: Handle, real: impl FnOnce() -> Status) -> Status {
    if checker().has_blocks_of(id(pool)) {
        // SAFETY: the stream is made here, and nothing else has it.
        memory::apart_from_captures(|| unsafe {
            let handle =
                output(|out| hipStreamCreateWithPriority(out, STREAM_NON_BLOCKING, -1)).ok()?;
            if let Some(stream) = Stream::running(call, handle) {
                checker().drain_pool(id(pool), Some(&stream));
            }
            hipStreamDestroy(handle).result().ok()
        });
    }
    real()
}
