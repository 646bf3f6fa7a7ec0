//! devsan's own simulated GPUs, which tell it what they have left undone, and more of a fault than a driver can.

use std::ffi::{CStr, c_char};

use super::Api;
use crate::process::contained;
use crate::report::kernels;
use crate::report::sink::{self, Counter};
use crate::sys::library::{Address, Library};

static LEVEL_ZERO: Library = Library::new("libdevsan_sim_ze");
static AMD: Library = Library::new("libdevsan_sim_kfd");

/// `src/sim/notices.rs` has the same declaration.
#[repr(C)]
struct Listener {
    warn: unsafe extern "C" fn(text: *const c_char, symbol: *const c_char),
    count_skipped_launch: extern "C" fn(),
}

static LISTENER: Listener = Listener {
    warn,
    count_skipped_launch,
};

unsafe extern "C" fn warn(text: *const c_char, symbol: *const c_char) {
    // SAFETY: a simulator passes two C strings.
    let [text, symbol] =
        [text, symbol].map(|text| unsafe { CStr::from_ptr(text) }.to_string_lossy());
    contained(|| {
        sink::simulator_warns(text.replacen(
            &*symbol,
            &devsan_common::report::fold::short_name(&kernels::name(&symbol)),
            1,
        ))
    });
}

extern "C" fn count_skipped_launch() {
    contained(|| sink::count_many(Counter::SkippedLaunches, 1));
}

/// Listens to the simulator beneath `api`, if there is one.
pub(super) fn connect(api: Api) {
    let (library, gpu) = match api {
        Api::Ze => (&LEVEL_ZERO, "Level Zero"),
        Api::Hsa | Api::Hip => (&AMD, "AMD"),
        Api::Cuda => return,
    };
    if let Some(listen) = library.find(c"devsan_sim_listen") {
        // SAFETY: that is the function's type.
        unsafe {
            std::mem::transmute::<Address, extern "C" fn(&'static Listener)>(listen)(&LISTENER)
        };
        sink::simulated(gpu);
    }
}

pub(super) fn is_beneath_level_zero() -> bool {
    LEVEL_ZERO.find(c"devsan_sim_listen").is_some()
}

/// What has lost the simulated Intel GPU, and at which address, if that was a SPIR-V kernel.
pub(super) fn loss() -> Option<(String, Option<u64>)> {
    type Ask = extern "C" fn(reason: &mut *const c_char, address: &mut u64) -> u32;
    let (mut reason, mut address) = (std::ptr::null(), 0);
    // SAFETY: that is the function's type, and the reason is null or a C string that lasts.
    unsafe {
        let has_address = std::mem::transmute::<Address, Ask>(LEVEL_ZERO.find(c"devsan_sim_loss")?)(
            &mut reason,
            &mut address,
        ) != 0;
        (!reason.is_null()).then(|| {
            (
                CStr::from_ptr(reason).to_string_lossy().into(),
                has_address.then_some(address),
            )
        })
    }
}
