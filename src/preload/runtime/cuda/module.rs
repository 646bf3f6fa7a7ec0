//! Loaded code, and its variables.

use devsan_shadow::{Family, Id, Span};

use super::abi::*;
use super::checked::image;
use super::context::Context;
use super::{API, DRIVER, launch};
use crate::checker::Code;
use crate::process::checker;
use crate::process::hook::hooks;
use crate::sys::{In, Out, Text};

const FAMILY: Family = Family(&"cuModuleUnload");
/// Libraries hold modules, so which handles and addresses end with an unload is not known.
const ANY_MODULE: Id = API.id(0);

hooks! { pub static HOOKS in DRIVER, exported = true;
    fn cuModuleGetGlobal_v2 | cuLibraryGetGlobal(
        start: Out<Pointer>, size: Out<u64>, module: Handle, name: Pointer,
    ) -> Status = |call, pass, _| pass().on_success(|| {
        if let (Some(start), Some(size), Some(context)) = (start.get(), size.get(), Context::current()) {
            checker().adopt_global(call, context.device, ANY_MODULE, FAMILY, Span::new(start, size));
        }
    });

    // Code needs memory that the quarantine may hold.
    fn cuModuleLoad(out: Out<Handle>, path: Text) -> Status = |call, pass, _| {
        checker().with_memory(pass).on_success(|| image::note_file(call, (out.value(), image::current_context()), path))
    };
    fn cuModuleLoadData | cuModuleLoadFatBinary(out: Out<Handle>, code: In<u8>) -> Status = |call, pass, _| {
        // SAFETY: the driver has loaded it.
        checker().with_memory(pass).on_success(|| unsafe { image::note_data(call, (out.value(), image::current_context()), code) })
    };
    fn cuModuleLoadDataEx(out: Out<Handle>, code: In<u8>, count: u32, options: In<u32>, values: In<usize>) -> Status = |call, pass, _| {
        // SAFETY: the driver has loaded it.
        checker().with_memory(pass).on_success(|| unsafe { image::note_data(call, (out.value(), image::current_context()), code) })
    };

    fn cuLibraryLoadData(
        out: Out<Handle>, code: In<u8>, jit_options: Pointer, jit_values: Pointer, jit_count: u32,
        options: Pointer, values: Pointer, count: u32,
    ) -> Status =
        // SAFETY: the driver has loaded it.
        |call, pass, _| pass().on_success(|| unsafe { image::note_data(call, (out.value(), 0), code) });
    fn cuLibraryLoadFromFile(
        out: Out<Handle>, path: Text, jit_options: Pointer, jit_values: Pointer, jit_count: u32,
        options: Pointer, values: Pointer, count: u32,
    ) -> Status = |call, pass, _| pass().on_success(|| image::note_file(call, (out.value(), 0), path));
    fn cuLibraryGetModule(out: Out<Handle>, library: Handle) -> Status =
        |_, pass, _| pass().on_success(|| image::note_module_of(library, out.value()));
    fn cuKernelGetFunction(out: Out<Handle>, kernel: Handle) -> Status =
        |_, pass, _| pass().on_success(|| image::note_function_of(kernel, out.value()));

    fn cuModuleUnload | cuLibraryUnload(code: Handle) -> Status = |_, pass, _| {
        checker().unload(ANY_MODULE);
        launch::forget_kernels();
        image::unload(code, pass)
    };
}
