//! Loaded code: its variables, and the parameters of its kernels.
//!
//! HIP has no call that describes a kernel. But it hands every code object to ROCr, unpacked,
//! whether it came from a file, a fat binary or a compiler.

use std::sync::Arc;

use devsan_shadow::{Family, Span};

use super::abi::*;
use super::device::{self, Kind};
use super::status::quietly;
use super::{API, HIP};
use crate::checker::{Call, Code, Signature, output};
use crate::process::checker;
use crate::process::hook::hooks;
use crate::report::sink;
use crate::runtime::code_object::{self, Kernel};
use crate::runtime::hsa::ROCR;
use crate::sys::library::imports;
use crate::sys::{In, Lock, Map, Out, Text, map};

const FAMILY: Family = Family(&"hipModuleUnload");
/// Stands for all the modules that are part of the program and its libraries. When one goes, the
/// variables of the others are adopted again as they are named.
const COMPILED_IN: Handle = 0;

imports! { in HIP;
    fn hipGetSymbolSize(size: Out<u64>, symbol: Pointer) -> Status;
}

hooks! { pub static HOOKS in HIP, exported = true;
    fn hipGetSymbolAddress(out: Out<Pointer>, symbol: Pointer) -> Status =
        |call, pass, _| pass().on_success(|| _ = variable(call, symbol));
    fn hipModuleGetGlobal(out: Out<Pointer>, size: Out<u64>, module: Handle, name: Text) -> Status =
        |call, pass, next| pass().on_success(|| {
            let mut span = Span::default();
            let status = next(Out::to(&mut span.start), Out::to(&mut span.len), module, name);
            status.on_success(|| adopt(call, module, span));
        });
    fn hipModuleUnload(module: Handle) -> Status = |_, pass, _| {
        checker().unload(API.id(module));
        pass()
    };
    fn __hipUnregisterFatBinary(modules: Handle) -> () = |_, pass, _| {
        checker().unload(API.id(COMPILED_IN));
        LOADED.lock().clear();
        pass()
    };
}

hooks! { pub static ROCR_HOOKS in ROCR, exported = true, nested = true;
    fn hsa_code_object_reader_create_from_memory(image: In<u8>, size: usize, reader: Pointer) -> Status =
        |_, pass, _| pass().on_success(|| if HIP.path().is_some() {
            // SAFETY: ROCr has accepted so many bytes.
            learn(unsafe { image.array(size) });
        });
}

/// The address on the current GPU of a `__device__` variable, whose bounds are then known.
pub fn variable(call: &Call, symbol: Pointer) -> Option<Pointer> {
    // SAFETY: HIP checks the symbol.
    let span = quietly(|| unsafe {
        let start = output(|out| hipGetSymbolAddress(out, symbol)).ok()?;
        Some(Span::new(
            start,
            output(|out| hipGetSymbolSize(out, symbol)).ok()?,
        ))
    })?;
    adopt(call, COMPILED_IN, span);
    Some(span.start)
}

fn adopt(call: &Call, module: Handle, span: Span) {
    if let Ok(device) = device::attach_current(Kind::Lasting) {
        checker().adopt_global(call, device, API.id(module), FAMILY, span);
    }
}

/// The stubs whose code objects HIP has loaded.
static LOADED: Lock<Map<Pointer, ()>> = Lock::new(map());

pub fn load_once(stub: Pointer, load: impl FnOnce() -> Status) {
    let is_loaded = LOADED.lock().contains_key(&stub);
    if !is_loaded && load().is_ok() {
        LOADED.lock().insert(stub, ());
    }
}

struct Known {
    /// `None` if kernels of this name take different arguments.
    kernel: Option<Arc<Kernel>>,
    /// Made at the first launch: a library may have thousands of kernels that never run.
    signature: Option<Arc<Signature>>,
}

/// By name.
static KERNELS: Lock<Map<String, Known>> = Lock::new(map());

/// `None` if no code object with such a kernel has been seen.
pub fn signature(name: &str) -> Option<Arc<Signature>> {
    let kernel = match KERNELS.lock().get(name)? {
        Known {
            signature: Some(signature),
            ..
        } => return Some(signature.clone()),
        known => known.kernel.clone(),
    };
    let unknown = || checker().signature(name, Vec::new(), true);
    let signature = Arc::new(
        kernel
            .as_ref()
            .map_or_else(unknown, |kernel| kernel.signature()),
    );
    if let Some(known) = KERNELS
        .lock()
        .get_mut(name)
        .filter(|it| it.kernel.is_some() == kernel.is_some())
    {
        known.signature = Some(signature.clone());
    }
    Some(signature)
}

fn learn(image: &[u8]) {
    let mut is_ambiguous = false;
    for kernel in code_object::kernels(image).into_iter().map(Arc::new) {
        let mut kernels = KERNELS.lock();
        let known = kernels.entry(kernel.name.clone());
        let known = known.or_insert(Known {
            kernel: Some(kernel.clone()),
            signature: None,
        });
        if known
            .kernel
            .take_if(|other| !other.takes_the_same(&kernel))
            .is_some()
        {
            (known.signature, is_ambiguous) = (None, true);
        }
    }
    if is_ambiguous {
        sink::note("HIP kernels of one name take different arguments, so those are not checked");
    }
}
