//! Stream-ordered memory.
//!
//! Such a buffer may be freed, and its block handed out again, while earlier work still uses it.
//! So each block that a stream has not caught up with has an event, and is left alone until then.

use std::sync::{Arc, LazyLock};

use devsan_shadow::{Family, Memory, Pattern, Piece, Span};
use hashbrown::HashMap;

use super::abi::*;
use super::device::{self, Heap};
use super::status::{answer, output, quietly};
use super::stream::{self, Stream};
use super::{HIP, memory};
use crate::checker::{self, Free, Request, Timing, Trouble};
use crate::process::hook::hooks;
use crate::process::library::imports;
use crate::process::{Call, Lock};

pub const FAMILY: Family = Family("hipFreeAsync");

imports! { in HIP;
    fn hipEventCreateWithFlags(event: *mut Handle, flags: u32) -> Status;
    fn hipEventRecord(event: Handle, stream: Handle) -> Status;
    fn hipEventQuery(event: Handle) -> Status;
    fn hipEventDestroy(event: Handle) -> Status;
    fn hipMemsetD8Async(address: Pointer, value: u8, count: u64, stream: Handle) -> Status;
    fn hipMemsetD32Async(address: Pointer, value: u32, count: u64, stream: Handle) -> Status;
}

hooks! { pub static HOOKS in HIP, exported = true;
    fn hipMallocAsync(out: *mut Pointer, size: u64, stream: Handle) -> Status =
        |call, pass, next| allocate(call, out, size, stream, pass, |out, size| next(out, size, stream));
    fn hipMallocFromPoolAsync(out: *mut Pointer, size: u64, pool: Handle, stream: Handle) -> Status =
        |call, pass, next|
            allocate(call, out, size, stream, pass, |out, size| next(out, size, pool, stream));
    fn hipFreeAsync(address: Pointer, stream: Handle) -> Status =
        |call, _, next| free(call, address, stream, |base| next(base, stream));

    fn hipMemPoolCreate(pool: *mut Handle, properties: *const PoolProperties) -> Status =
        |_, pass, _| pass().then(|| {
            // SAFETY: HIP has just read the properties.
            BLOCKS.lock().exportable |= unsafe { (*properties).handle_types } != 0;
        });
    fn hipMemPoolDestroy(pool: Handle) -> Status = |_, pass, _| {
        give_back_all();
        pass()
    };
    fn hipMemPoolTrimTo(pool: Handle, keep: u64) -> Status = |_, pass, _| {
        give_back_all();
        pass()
    };
}

struct Event(Handle);

impl Event {
    fn after(stream: Handle) -> Result<Self, Status> {
        // SAFETY: the event is made here, and HIP checks the stream.
        unsafe {
            let event = Self(output(|out| {
                hipEventCreateWithFlags(out, EVENT_DISABLE_TIMING)
            })?);
            hipEventRecord(event.0, stream).result().map(|()| event)
        }
    }

    fn is_reached(&self) -> bool {
        // Asking spoils a capture that has since begun on the event's stream.
        // SAFETY: the event lives as long as `self`.
        !stream::any_capture() && quietly(|| unsafe { hipEventQuery(self.0) }) != NOT_READY
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: nothing else has the event.
        quietly(|| unsafe { hipEventDestroy(self.0) });
    }
}

struct Blocks {
    /// By base address. An event must not be dropped under the lock.
    busy: LazyLock<HashMap<Pointer, Arc<Event>>>,
    /// How long `busy` may get before its reached events are dropped.
    sweep_at: usize,
    /// Out of quarantine, and waiting for a call that can give them back to their pool.
    parked: Vec<Span>,
    /// Some pool can share its buffers with other processes, which would not know of padding.
    exportable: bool,
}

static BLOCKS: Lock<Blocks> = Lock::new(Blocks {
    busy: LazyLock::new(HashMap::new),
    sweep_at: 64,
    parked: Vec::new(),
    exportable: false,
});

pub fn is_busy(base: Pointer) -> bool {
    let event = BLOCKS.lock().busy.get(&base).cloned();
    event.is_some_and(|event| !event.is_reached())
}

fn mark_busy(base: Pointer, event: Event) {
    let mut blocks = BLOCKS.lock();
    let _replaced = blocks.busy.insert(base, Arc::new(event));
    let due = (blocks.busy.len() >= blocks.sweep_at).then(|| blocks.busy.clone());
    drop(blocks);

    let Some(mut reached) = due else { return };
    reached.retain(|_, event| event.is_reached());
    let mut blocks = BLOCKS.lock();
    let is_reached =
        |base: &Pointer, event| reached.get(base).is_some_and(|it| Arc::ptr_eq(it, &event));
    blocks
        .busy
        .retain(|base, event| !is_reached(base, event.clone()));
    blocks.sweep_at = 2 * blocks.busy.len() + 64;
}

pub fn park(block: Span) {
    BLOCKS.lock().parked.push(block);
}

pub fn parked_bytes() -> u64 {
    BLOCKS.lock().parked.iter().map(|block| block.len).sum()
}

/// Gives back the parked blocks that are idle, without waiting.
fn give_back_on(stream: Handle) {
    let mut parked = std::mem::take(&mut BLOCKS.lock().parked);
    // SAFETY: the block is devsan's to free.
    parked.retain(|it| is_busy(it.start) || unsafe { hipFreeAsync(it.start, stream) } != SUCCESS);
    BLOCKS.lock().parked.append(&mut parked);
}

/// Gives back all parked blocks, which waits for every stream. Returns whether there were any.
pub fn give_back_now() -> bool {
    let parked = std::mem::take(&mut BLOCKS.lock().parked);
    if !parked.is_empty() {
        quietly(|| {
            parked
                .iter()
                .for_each(|block| memory::free_block(block.start));
            // A pool lets go of its memory at the next wait.
            let _ = device::current().and_then(memory::free_decoy);
        });
    }
    !parked.is_empty()
}

fn give_back_all() {
    if let Ok(pools) = device::attach_current(Heap::Pool) {
        checker::drain_device(Some(pools));
        give_back_now();
    }
}

fn allocate(
    call: &Call,
    out: *mut Pointer,
    size: u64,
    handle: Handle,
    pass: impl Fn() -> Status,
    next: impl Fn(*mut Pointer, u64) -> Status,
) -> Status {
    // In a capture this only adds a node to the graph.
    let Some(stream) = Stream::running(call, handle).filter(|_| !out.is_null()) else {
        return pass();
    };
    give_back_on(handle);
    let device = device::attach(stream.ordinal, Heap::Pool);
    // SAFETY: the checker fills after the real call, which wrote the block's base there.
    let fill =
        |spans: &[Span], pattern| fill(unsafe { out.read_unaligned() }, spans, pattern, handle);
    let request = Request {
        pad: !BLOCKS.lock().exportable,
        ordered_fill: Some(&fill),
        ..Request::new(device, Memory::Device, FAMILY, size)
    };
    memory::serve(call, request, out, next)
}

fn fill(base: Pointer, spans: &[Span], pattern: Pattern, stream: Handle) -> Result<(), Trouble> {
    if !is_busy(base) {
        return device::fill(spans, pattern);
    }
    let mut pieces = spans.iter().flat_map(|&span| pattern.pieces(span));
    // SAFETY: the pieces are in a block that this stream has just been given.
    let enqueue = |piece| unsafe {
        match piece {
            Piece::Byte { address, value } => hipMemsetD8Async(address, value, 1, stream),
            Piece::Words { address, count } => hipMemsetD32Async(address, pattern.0, count, stream),
        }
    };
    let event = quietly(|| {
        pieces.try_for_each(|piece| enqueue(piece).result())?;
        Event::after(stream)
    });
    let event =
        event.map_err(|Status(code)| Trouble::Failed(format!("a fill gave error {code}")))?;
    mark_busy(base, event);
    Ok(())
}

fn free(
    call: &Call,
    address: Pointer,
    handle: Handle,
    real: impl FnOnce(Pointer) -> Status,
) -> Status {
    const ACCEPTS: &[Family] = &[FAMILY, memory::DEVICE];
    let buffer = checker::lookup(address).filter(|it| it.live);
    let mut request = Free {
        timing: Timing::Deferred,
        hold: false,
        ..Free::new(address, ACCEPTS)
    };
    match (buffer, Stream::running(call, handle)) {
        // For other memory, HIP falls back on its ordinary free.
        (Some(buffer), Some(_)) if buffer.family != FAMILY => {
            return memory::free(call, address, ACCEPTS, real);
        }
        (Some(buffer), Some(_)) if !checker::is_exiting() => {
            if let Ok(event) = Event::after(handle) {
                if event.is_reached() {
                    request.timing = Timing::Waited;
                }
                mark_busy(buffer.block.start, event);
                give_back_on(handle);
                // Or a host that runs far ahead of its stream would hold memory without bound.
                request.hold = BLOCKS.lock().parked.is_empty();
            }
        }
        // What a graph allocates does not exist until it runs.
        (None, None) => return real(address),
        _ => _ = device::attach_current(Heap::Pool),
    }
    answer(checker::free(call, request, |base| real(base).result()))
}
