//! Loaded code, and its variables.

use devsan_shadow::{Family, Id, Span};

use super::abi::*;
use super::context::Context;
use super::{API, DRIVER, launch};
use crate::checker::Code;
use crate::process::checker;
use crate::process::hook::hooks;
use crate::sys::{Out, Text};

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
    fn cuModuleLoad | cuModuleLoadData | cuModuleLoadFatBinary(out: Out<Handle>, code: Text) -> Status =
        |_, pass, _| checker().with_memory(pass);
    fn cuModuleLoadDataEx(out: Pointer, code: Pointer, count: u32, options: Pointer, values: Pointer) -> Status =
        |_, pass, _| checker().with_memory(pass);

    fn cuModuleUnload | cuLibraryUnload(code: Handle) -> Status = |_, pass, _| {
        checker().unload(ANY_MODULE);
        launch::forget_kernels();
        pass()
    };
}
