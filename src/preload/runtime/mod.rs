//! One folder for each vendor's runtime, and `cuda_like` for what CUDA and HIP share. A hook decodes its
//! arguments, makes one call to the checker and translates the result. A file has the same name in each
//! folder that needs it:
//!
//! | file | job |
//! |---|---|
//! | `census.txt` | every function of the runtime, and what it has to do with memory |
//! | `abi` | types and constants, which a test compares with the headers |
//! | `status` | the status code, as the checker uses it |
//! | `driver` | the functions that devsan calls but does not hook |
//! | `device` | the runtime's side of [`Device`] |
//! | `channel` | devsan's own fills and reads |
//! | `context` | the start and the end of the runtime and its contexts |
//! | `memory`, `ordered` | allocating and freeing: at once, and in a stream's order |
//! | `guard` | mapping memory between guard pages |
//! | `query` | hiding the padding from questions about an address |
//! | `sharing`, `virtual_memory` | memory that is imported, registered or mapped |
//! | `copy` | copies and fills |
//! | `module`, `launch` | loaded code and its variables; kernels |
//! | `checked/` | the program's own kernels, with their accesses checked |
//! | `stream`, `event`, `graph` | lanes, markers and recordings |

mod census;
mod code_object;
mod cuda;
mod cuda_like;
#[cfg(test)]
mod headers;
mod hip;
mod hsa;
mod simulator;
mod ze;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use devsan_shadow::{DeviceId, Heap, Home, Id, Pattern, Place, RuntimeId, Span};

pub use self::cuda::{POOL_STREAMS as CUDA_STREAMS, nvrtc};
pub use self::hip::POOL_STREAMS as HIP_STREAMS;
pub use self::hsa::tool;
pub use self::ze::driver_aborts;
use crate::checker::{Call, Device};
use crate::clients;
use crate::process::hook::Hook;
use crate::process::{checker, exit};
use crate::report::sink;
use crate::sys::library::Library;

pub static ALL: [&Runtime; 4] = [&ze::RUNTIME, &hsa::RUNTIME, &hip::RUNTIME, &cuda::RUNTIME];

#[inline]
pub fn may_be_capturing() -> bool {
    cuda::may_be_capturing() || hip::may_be_capturing()
}

/// What a framework's pool needs of the runtime whose streams it names.
#[derive(Clone, Copy)]
pub struct PoolStreams {
    pub home: fn(&Call, u64) -> Home,
    /// Does some work in the context that the runtime will give this thread for a GPU, if the thread has none yet.
    pub in_context: fn(i32, &mut dyn FnMut()),
    /// Writes a span in the order of a stream, or of its capture. The stream must exist, and the span be devsan's to write when it gets there.
    pub fill: unsafe fn(&Call, u64, Span, Pattern),
}

pub struct Runtime {
    api: Api,
    pub library: &'static Library,
    census: &'static str,
    /// How the names of all its functions start.
    pub prefix: &'static str,
    pub hooks: &'static [&'static [&'static Hook]],
    /// Runs before `main` in every process, with or without a GPU.
    pub start: fn(),
    /// Warns if the program has used the runtime by a route that devsan was not on.
    pub warn_if_unchecked: fn(),
}

impl Runtime {
    pub fn hooks(&self) -> impl Iterator<Item = &'static Hook> + use<> {
        self.hooks.iter().copied().flatten().copied()
    }
}

/// Whether the program has used each runtime.
static STARTED: [AtomicBool; 4] = [const { AtomicBool::new(false) }; _];

pub fn has_hip() -> bool {
    STARTED[Api::Hip as usize].load(Relaxed)
}

/// Keeps the handles of one runtime apart from those of the others.
#[derive(Clone, Copy)]
enum Api {
    Ze,
    Hsa,
    Hip,
    Cuda,
}

impl Api {
    #[inline]
    const fn id(self, handle: u64) -> Id {
        Id(RuntimeId(self as u8), handle)
    }

    /// The checker's device for one heap of a GPU. Memory with no context outlives them all.
    fn attach(
        self,
        context: Option<u64>,
        gpu: u64,
        heap: Heap,
        make: impl FnOnce() -> Arc<dyn Device>,
    ) -> DeviceId {
        let place = Place {
            context: context.map(|context| self.id(context)),
            gpu: self.id(gpu),
            heap,
        };
        checker().attach(place, || {
            let device = make();
            if !STARTED[self as usize].swap(true, Relaxed) {
                exit::before_driver_ends();
                simulator::connect(self);
                clients::invite_nvtx();
                ALL[self as usize].note_imports();
                sink::note(format_args!("checking {}", device.capabilities().runtime));
            }
            device
        })
    }
}
