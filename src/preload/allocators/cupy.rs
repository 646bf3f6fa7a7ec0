//! CuPy's pools, whose memory hook in `frameworks.py` calls these two functions.

use std::sync::OnceLock;

use devsan_shadow::{Array, Home, Span, StackId};

use super::{abridge, checked};
use crate::checker::Call;
use crate::process::checker;
use crate::{clients, runtime};

const POOL: &&str = &"CuPy's pool";

/// Asks the runtime that this CuPy was built for about a stream.
static HOME_OF: OnceLock<fn(&Call, u64) -> Home> = OnceLock::new();

#[unsafe(no_mangle)]
extern "C" fn devsan_cupy_allocated_(address: u64, size: u64, block_len: u64, stream: u64) {
    if address == 0 {
        return;
    }
    checked(POOL, |call| {
        let home_of = HOME_OF.get().copied().unwrap_or_else(|| {
            clients::note_watched(clients::python::FILE, true);
            let home_of = if runtime::has_hip() {
                runtime::hip_home
            } else {
                runtime::cuda_home
            };
            *HOME_OF.get_or_init(|| home_of)
        });
        let (block, home) = (Span::new(address, block_len), home_of(call, stream));
        checker().allocate_array(
            call,
            Array { size, block, home },
            abridge(call, StackId::NONE),
        );
    });
}

#[unsafe(no_mangle)]
extern "C" fn devsan_cupy_freeing_(address: u64) {
    checked(POOL, |call| {
        call.abridge(StackId::NONE);
        checker().free_array(call, address);
    });
}
