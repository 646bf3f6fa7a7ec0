//! CuPy's pools, whose memory hook in `frameworks.py` calls these two functions.

use std::sync::OnceLock;

use devsan_shadow::{Array, Span, StackId};

use super::{abridge, checked};
use crate::clients;
use crate::process::checker;
use crate::runtime::{self, PoolStreams};

const POOL: &&str = &"CuPy's pool";

/// Those of the runtime that this CuPy was built for.
static STREAMS: OnceLock<PoolStreams> = OnceLock::new();

#[unsafe(no_mangle)]
extern "C" fn devsan_cupy_allocated_(address: u64, size: u64, block_len: u64, stream: u64) {
    if address == 0 {
        return;
    }
    checked(POOL, |call| {
        let streams = STREAMS.get().copied().unwrap_or_else(|| {
            clients::note_watched(clients::python::FILE, true);
            *STREAMS.get_or_init(|| {
                if runtime::has_hip() {
                    runtime::HIP_STREAMS
                } else {
                    runtime::CUDA_STREAMS
                }
            })
        });
        let array = Array {
            size,
            block: Span::new(address, block_len),
            home: (streams.home)(call, stream),
        };
        checker().allocate_array(call, array, abridge(call, StackId::NONE));
        // SAFETY: the pool has just handed the block out for this stream, and the program has yet to be given it.
        checker().fill_array(array, |span, pattern| unsafe {
            (streams.fill)(call, stream, span, pattern)
        });
    });
}

#[unsafe(no_mangle)]
extern "C" fn devsan_cupy_freeing_(address: u64) {
    checked(POOL, |call| {
        call.abridge(StackId::NONE);
        super::free_array(call, address);
    });
}
