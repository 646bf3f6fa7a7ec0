//! PyTorch's cache, in its builds for CUDA, ROCm and Intel GPUs.
//!
//! The cache tells the profiler of each block that it hands out or takes back, and devsan listens in.
//! Only the virtual function `allocate` knows a tensor's exact size, so that is wrapped too. A block is
//! taken for a tensor only if the two agree about it. The program's own allocations are thus the trial,
//! as one of devsan's would change the cache's addresses and statistics.

mod install;
mod wrappers;

use std::cell::Cell;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use devsan_shadow::{Array, Home, Span, StackId};

pub use self::install::{note_module, watch_if_ready};
use super::{abridge, checked};
use crate::checker::Call;
use crate::process::checker;
use crate::report::sink;
use crate::runtime::PoolStreams;
use crate::sys::In;
use crate::{clients, stack};

const NAME: &&str = &"PyTorch's cache";

/// The address of one of the cache's functions.
type Function = usize;

/// A `c10::cuda::CUDAStream`.
#[derive(Clone, Copy)]
#[repr(C)]
struct Stream([u64; 2]);

struct Streams {
    current: unsafe extern "C" fn(i8) -> Stream,
    handle: unsafe extern "C" fn(&Stream) -> u64,
    runtime: PoolStreams,
}

/// The library's own functions.
struct Cache {
    path: String,
    report: Function,
    allocate: Function,
    /// `None` where PyTorch's streams are not the runtime's.
    streams: Option<Streams>,
    record_stream: Option<Function>,
    /// What begins and ends the allocations for a graph, where devsan cannot see a capture.
    graph_pool: Option<[Function; 2]>,
}

static CACHE: OnceLock<Cache> = OnceLock::new();
/// The library's frame that stands for all the native frames of an allocation, once a tensor has passed the trial.
static PROVEN: OnceLock<StackId> = OnceLock::new();
static HAS_FAILED_TRIAL: AtomicBool = AtomicBool::new(false);
static OPEN_GRAPH_POOLS: AtomicUsize = AtomicUsize::new(0);

#[derive(Clone, Copy)]
enum Allocation {
    None,
    /// This thread is in `allocate`.
    Begun,
    /// The cache has reported a block of this GPU since.
    Reported(Span, i8),
}

thread_local! {
    static ALLOCATION: Cell<Allocation> = const { Cell::new(Allocation::None) };
}

#[inline]
fn cache() -> &'static Cache {
    CACHE
        .get()
        .expect("it is set before any wrapper is in place")
}

fn forget_arrays_in(block: Span) {
    checked(NAME, |_| checker().forget_arrays_in(block));
}

extern "C" fn before_allocate() -> Function {
    // An observer of a full device may allocate in the middle of another allocation.
    end_allocation();
    ALLOCATION.set(Allocation::Begun);
    cache().allocate
}

/// A block that has been reported in it is no tensor.
#[inline]
fn end_allocation() {
    if let Allocation::Reported(block, _) = ALLOCATION.replace(Allocation::None) {
        forget_arrays_in(block);
    }
}

/// `result` is a `c10::DataPtr`, which starts with the address.
extern "C" fn after_allocate(returned: *const u64, result: *const u64, size: u64) -> *const u64 {
    if let Allocation::Reported(block, gpu) = ALLOCATION.get() {
        // SAFETY: a function that returns its first argument has stored its result there.
        let address = (returned == result).then(|| unsafe { *result });
        if address != Some(block.start) || !(1..=block.len).contains(&size) {
            fail_trial();
        } else if !HAS_FAILED_TRIAL.load(Relaxed) {
            ALLOCATION.set(Allocation::None);
            checked(NAME, |call| allocated(call, size, block, gpu));
        }
    }
    end_allocation();
    returned
}

#[cold]
fn fail_trial() {
    if !HAS_FAILED_TRIAL.swap(true, Relaxed) {
        checked(NAME, |_| clients::note_watched(&cache().path, false));
    }
}

#[cold]
fn pass_trial() -> StackId {
    clients::note_watched(&cache().path, true);
    if cache().streams.is_none() || cache().record_stream.is_none() {
        sink::limit(
            "in this build of PyTorch, a tensor that is dropped while another stream uses it is missed",
        );
    }
    let native = stack::of_one(cache().allocate + 1);
    *PROVEN.get_or_init(|| native)
}

#[inline]
fn allocated(call: &Call, size: u64, block: Span, gpu: i8) {
    let native = PROVEN.get().copied().unwrap_or_else(pass_trial);
    let stream = cache().streams.as_ref().map(|streams| {
        // SAFETY: these are the library's functions of those types, and it has just used this GPU.
        let handle = unsafe { (streams.handle)(&(streams.current)(gpu)) };
        (streams.runtime, handle)
    });
    let find_home = || match stream {
        Some((runtime, handle)) => (runtime.home)(call, handle),
        None if OPEN_GRAPH_POOLS.load(Relaxed) > 0 => Home::Graph,
        None => Home::Unknown,
    };
    let track = |home| {
        // Unless `record_stream` is seen, any use by another stream may be announced.
        let is_blind = matches!(home, Home::Stream(_)) && cache().record_stream.is_none();
        let array = Array { size, block, home };
        checker().allocate_array(
            call,
            Array {
                home: if is_blind { Home::Unknown } else { home },
                ..array
            },
            abridge(call, native),
        );
        checker().fill_array(array, |span, pattern| {
            // SAFETY: the cache has just handed the block out for this stream, and the program has yet to be given it.
            stream.inspect(|&(runtime, handle)| unsafe {
                (runtime.fill)(call, handle, span, pattern)
            });
        });
    };
    match (find_home(), stream) {
        // Autograd's thread allocates its first tensor before any call that would give it a context.
        (Home::Unknown, Some((runtime, _))) => {
            (runtime.in_context)(gpu.into(), &mut || track(find_home()))
        }
        (home, _) => track(home),
    }
}

/// `c10::reportMemoryUsageToProfiler` is called under the cache's lock, so no other thread has a block that
/// has just been taken back. The high byte of a `c10::Device` is its index.
extern "C" fn before_report(
    address: u64,
    bytes: i64,
    _allocated: usize,
    _reserved: usize,
    device: u16,
) -> Function {
    let block = Span::new(address, bytes.unsigned_abs());
    if bytes > 0 {
        let is_in_allocate = !matches!(ALLOCATION.get(), Allocation::None);
        end_allocation();
        match is_in_allocate {
            true => ALLOCATION.set(Allocation::Reported(block, (device >> 8) as i8)),
            false => forget_arrays_in(block),
        }
    } else if PROVEN.get().is_some() {
        checked(NAME, |call| {
            call.abridge(StackId::NONE);
            super::free_array(call, address);
        });
    }
    cache().report
}

/// `tensor` is a `c10::DataPtr`.
extern "C" fn before_record_stream(_this: usize, tensor: In<u64>) -> Function {
    checked(NAME, |_| {
        tensor
            .get()
            .inspect(|&address| checker().share_array(address))
    });
    cache().record_stream.expect("it has been wrapped")
}

extern "C" fn before_begin_graph_pool() -> Function {
    OPEN_GRAPH_POOLS.fetch_add(1, Relaxed);
    cache().graph_pool.expect("it has been wrapped")[0]
}

extern "C" fn before_end_graph_pool() -> Function {
    OPEN_GRAPH_POOLS.fetch_sub(1, Relaxed);
    cache().graph_pool.expect("it has been wrapped")[1]
}
