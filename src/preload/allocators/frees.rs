//! The frees of SYCL and of LLVM's OpenMP. These runtimes look a pointer up before the driver sees it, and then reject
//! a bad one or pass over it in silence.
//!
//! devsan exports none of these names, or a program would take the runtimes for present. It changes the imports of the
//! modules that call them.

use std::ffi::{CStr, c_int, c_void};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use devsan_shadow::{Family, Memory};

use super::checked;
use super::observer::{ask_before, observer};
use crate::process::checker;
use crate::sys::linkage::Import;
use crate::sys::loaded::Module;

/// A function of a library's, and its address once a module has imported it.
struct Function(&'static CStr, AtomicUsize);

struct Watched {
    free: Function,
    wrapper: unsafe extern "C" fn(),
    /// Only a library that also has this function is the one that is meant.
    companion: Function,
}

const fn watched(
    free: &'static CStr,
    wrapper: unsafe extern "C" fn(),
    companion: &'static CStr,
) -> Watched {
    Watched {
        free: Function(free, AtomicUsize::new(0)),
        wrapper,
        companion: Function(companion, AtomicUsize::new(0)),
    }
}

/// GCC's runtime and older ones of LLVM's free every kind of memory with one function.
const LLVMS_OWN: &CStr = c"llvm_omp_target_free_host";
/// So does Intel's, which has LLVM's functions too.
const INTELS_OWN: &CStr = c"omp_target_alloc_host";

static WATCHED: [Watched; 6] = [
    watched(
        c"_ZN4sycl3_V14freeEPvRKNS0_5queueERKNS0_6detail13code_locationE",
        in_queue,
        c"_ZNK4sycl3_V15queue11get_backendEv",
    ),
    watched(
        c"_ZN4sycl3_V14freeEPvRKNS0_7contextERKNS0_6detail13code_locationE",
        in_context,
        c"_ZNK4sycl3_V17context11get_backendEv",
    ),
    watched(c"omp_target_free", of_default, LLVMS_OWN),
    watched(c"llvm_omp_target_free_device", of_device, LLVMS_OWN),
    watched(c"llvm_omp_target_free_host", of_host, LLVMS_OWN),
    watched(c"llvm_omp_target_free_shared", of_shared, LLVMS_OWN),
];

observer!(in_queue calls before_sycl_free::<0>);
observer!(in_context calls before_sycl_free::<1>);
observer!(of_default calls before_openmp_free::<2>);
observer!(of_device calls before_openmp_free::<3>);
observer!(of_host calls before_openmp_free::<4>);
observer!(of_shared calls before_openmp_free::<5>);

/// `module` has been loaded with this import, and its constructors have yet to run.
pub fn note_import(module: &Module, import: &Import, all: &[Module]) -> Option<()> {
    let watched = WATCHED
        .iter()
        .find(|watched| watched.free.0 == import.name && !import.is_data)?;
    let address = |library: &Module, name| {
        library
            .exports()
            .find(|export| export.name == name)
            .map(|export| export.address)
    };
    // Of two definitions, only the loader knows which the module would get.
    let [library] = Vec::from_iter(
        all.iter()
            .filter(|library| address(library, import.name).is_some()),
    )[..] else {
        return None;
    };
    address(library, INTELS_OWN).is_none().then_some(())?;
    for Function(name, known) in [&watched.companion, &watched.free] {
        known.store(address(library, name)?, Relaxed);
    }
    // SAFETY: the wrapper goes on to the function that the slot is for.
    unsafe { module.write(import.slot, watched.wrapper as usize) }.then_some(())
}

/// Returns what to call. A bad free is left out, as SYCL would answer it with an exception that few programs catch.
extern "C" fn before_sycl_free<const INDEX: usize>(address: u64, owner: *const c_void) -> usize {
    const LEVEL_ZERO: u8 = 2;
    extern "C" fn nothing() {}
    let Watched {
        free, companion, ..
    } = &WATCHED[INDEX];
    // SAFETY: it is the method that gives the backend of the free's queue or context, and it throws nothing.
    let backend = unsafe {
        std::mem::transmute::<usize, extern "C" fn(*const c_void) -> u8>(companion.1.load(Relaxed))(
            owner,
        )
    };
    let is_refused = backend == LEVEL_ZERO
        && checked(&"sycl::free", |call| {
            checker().vet_free(call, address).is_err()
        }) == Some(true);
    if is_refused {
        nothing as *const () as usize
    } else {
        free.1.load(Relaxed)
    }
}

/// Returns what to call.
extern "C" fn before_openmp_free<const INDEX: usize>(address: u64, _device: c_int) -> usize {
    let (name, accepts): (&'static &'static str, &[Memory]) = match INDEX {
        2 => (&"omp_target_free", &[Memory::Device]),
        3 => (&"llvm_omp_target_free_device", &[Memory::Device]),
        4 => (&"llvm_omp_target_free_host", &[Memory::Host]),
        // On AMD's GPUs, shared memory is the host's.
        _ => (
            &"llvm_omp_target_free_shared",
            &[Memory::Shared, Memory::Host],
        ),
    };
    let family = |memory| match memory {
        Memory::Device => Family(&"omp_target_free"),
        Memory::Host => Family(&"llvm_omp_target_free_host"),
        Memory::Shared => Family(&"llvm_omp_target_free_shared"),
    };
    checked(name, |call| {
        checker().check_kind_of_free(call, address, accepts, family)
    });
    WATCHED[INDEX].free.1.load(Relaxed)
}
