//! The code that the program has loaded, and which of it a kernel is from.

use std::borrow::Cow;
use std::ffi::{CStr, CString, OsStr};
use std::os::unix::ffi::OsStrExt;
use std::sync::Arc;

use devsan_instrument::ptx::{Code, Module, code_in, size_of_image};
use devsan_instrument::{Error, Rewritten};
use parking_lot::Mutex;

use super::kernel::OwnKernel;
use crate::checker::{Call, Code as _, output};
use crate::clients::{self, Loader};
use crate::options;
use crate::process::checker;
use crate::runtime::cuda::abi::*;
use crate::runtime::cuda::context::Context;
use crate::runtime::cuda::driver::*;
use crate::stack::module_at;
use crate::sys::{In, Lock, Map, Text, map};

/// Starts what the CUDA runtime loads: a structure whose second word points to a fat binary.
const WRAPPER: u32 = 0x4662_43b1;

pub struct Image {
    /// Nothing is kept of a file that cannot be read.
    bytes: Cow<'static, [u8]>,
    /// A framework has compiled it, and may have done so in an earlier run.
    pub is_frameworks: bool,
    /// By the capability of the GPU.
    parsed: Mutex<Map<u32, Option<Arc<Parsed>>>>,
    kernels: Mutex<Map<CString, Arc<OwnKernel>>>,
}

type Outline<'a> = Result<Module<'a>, Error>;

self_cell::self_cell!(
    /// A module may have thousands of kernels, so it is read once for them all.
    pub struct Parsed {
        owner: Code,
        #[covariant]
        dependent: Outline,
    }
);

#[derive(Clone)]
pub enum Provenance {
    Stock,
    Own(Arc<Image>),
    /// It was loaded before devsan, or by a way of the runtime's own.
    Unseen,
}

/// By the handle of a module or a library. A module has the context that it ends with, and a library 0.
static LOADED: Lock<Map<Handle, (Provenance, Handle)>> = Lock::new(map());

impl Image {
    pub fn kernel(self: &Arc<Self>, symbol: &CStr) -> Arc<OwnKernel> {
        let mut kernels = self.kernels.lock();
        kernels
            .entry(symbol.into())
            .or_insert_with(|| OwnKernel::new(symbol, Some(self)))
            .clone()
    }

    /// `None` if it has no PTX for such a GPU.
    pub fn parsed(&self, capability: u32) -> Option<Arc<Parsed>> {
        let outline = |code| {
            Parsed::new(code, |code: &Code| {
                let mut module = Module::of(code)?;
                module.limit_version(newest_ptx());
                module.unwritten = checker().sought_pattern().map(|pattern| pattern.0);
                Ok(module)
            })
        };
        let parse = || code_in(&self.bytes, capability).map(outline).map(Arc::new);
        self.parsed
            .lock()
            .entry(capability)
            .or_insert_with(parse)
            .clone()
    }
}

impl Parsed {
    pub fn instrument(
        &self,
        symbol: &CStr,
        registers: Option<u32>,
    ) -> Result<Rewritten<String>, Error> {
        let module = self.borrow_dependent().as_ref().map_err(Error::clone)?;
        module.instrument(&symbol.to_string_lossy(), registers)
    }
}

/// The newest version of PTX that the driver compiles. CUDA 12.6 brought none.
fn newest_ptx() -> (u32, u32) {
    // SAFETY: it only fills in an integer.
    let version = output(|out| unsafe { cuDriverGetVersion(out) }).unwrap_or(u32::MAX);
    let (major, minor) = (version / 1000, version % 1000 / 10);
    (
        major.saturating_sub(4),
        minor - u32::from(major == 12 && minor >= 6),
    )
}

/// What a module belongs to, as [`note`] takes it.
pub fn current_context() -> Handle {
    Context::current().map_or(0, |context| context.handle)
}

/// `bytes` is asked only for the program's own code.
fn note(
    call: &Call,
    (handle, context): (Handle, Handle),
    home: Option<&str>,
    bytes: impl FnOnce() -> Cow<'static, [u8]>,
) {
    if !options::get().checks_kernels() {
        return;
    }
    let provenance = match clients::loader_of_code(home, || call.site().stack) {
        Loader::Library => Provenance::Stock,
        loader => Provenance::Own(Arc::new(Image {
            bytes: bytes(),
            is_frameworks: loader == Loader::Framework,
            parsed: Mutex::new(map()),
            kernels: Mutex::new(map()),
        })),
    };
    LOADED.lock().insert(handle, (provenance, context));
}

/// # Safety
/// The driver must have just loaded `image`.
pub unsafe fn note_data(call: &Call, loaded: (Handle, Handle), image: In<u8>) {
    // SAFETY: the caller's promise. The shortest image is longer than a wrapper.
    let wrapped = unsafe {
        (image.cast::<u32>().get() == Some(WRAPPER))
            .then(|| image.byte_add(8).cast::<*const u8>().get())
            .flatten()
    };
    // SAFETY: the caller's promise.
    let start = wrapped.unwrap_or_else(|| unsafe { image.array(1) }.as_ptr());
    let home = module_at(start.addr()).map(|module| module.path.to_string_lossy());
    let bytes = || {
        // SAFETY: the driver has read as much.
        let first = |count| unsafe { std::slice::from_raw_parts(start, count) };
        // SAFETY: what has no size is text, which ends at a zero.
        let bytes = size_of_image(first)
            .map_or_else(|| unsafe { CStr::from_ptr(start.cast()) }.to_bytes(), first);
        // The runtime unloads a compiled-in image before its module goes. Any other may be overwritten at once.
        if wrapped.is_some() && home.is_some() {
            Cow::Borrowed(bytes)
        } else {
            Cow::Owned(bytes.into())
        }
    };
    note(call, loaded, home.as_deref(), bytes);
}

pub fn note_file(call: &Call, loaded: (Handle, Handle), path: Text) {
    let path = OsStr::from_bytes(path.get().unwrap_or_default().to_bytes());
    note(call, loaded, None, || {
        std::fs::read(path).unwrap_or_default().into()
    });
}

/// `module` is what `library` has become in the current context.
pub fn note_module_of(library: Handle, module: Handle) {
    let (context, mut loaded) = (current_context(), LOADED.lock());
    let provenance = loaded
        .get(&library)
        .map_or(Provenance::Unseen, |known| known.0.clone());
    loaded.insert(module, (provenance, context));
}

/// `function` is what `kernel` has become in the current context.
pub fn note_function_of(kernel: Handle, function: Handle) {
    // SAFETY: the driver has just vouched for both handles.
    if let (Ok(library), Ok(module)) = unsafe {
        (
            output(|out| cuKernelGetLibrary(out, kernel)),
            output(|out| cuFuncGetModule(out, function)),
        )
    } {
        note_module_of(library, module);
    }
}

/// Of a `CUfunction` or a `CUkernel`.
pub fn provenance_of(handle: Handle) -> Provenance {
    // SAFETY: the driver refuses a handle of the other type.
    let owner = unsafe {
        output(|out| cuFuncGetModule(out, handle))
            .or_else(|_| output(|out| cuKernelGetLibrary(out, handle)))
    };
    let known = owner
        .ok()
        .and_then(|owner| Some(LOADED.lock().get(&owner)?.0.clone()));
    known.unwrap_or(Provenance::Unseen)
}

/// Makes a call that unloads a module or a library. Its twins go with it.
pub fn unload(handle: Handle, real: impl FnOnce() -> Status) -> Status {
    let known = LOADED.lock().get(&handle).cloned();
    real().on_success(|| {
        let Some((Provenance::Own(image), _)) = known else {
            return;
        };
        LOADED.lock().retain(
            |_, (other, _)| !matches!(other, Provenance::Own(other) if Arc::ptr_eq(other, &image)),
        );
        image
            .kernels
            .lock()
            .values()
            .for_each(|kernel| kernel.unload());
    })
}

pub fn forget_modules_in(context: Handle) {
    LOADED.lock().retain(|_, known| known.1 != context);
}
