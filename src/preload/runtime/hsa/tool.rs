//! devsan as one of ROCr's tools, which from 5.3 on hear of each start and end, whoever causes them.

use super::context::{on_shutdown, warn_unseen};
use crate::process::{contained, reentry};
use crate::stack::Module;

/// Makes ROCr take this library for a tool.
#[unsafe(no_mangle)]
static HSA_AMD_TOOL_PRIORITY: u32 = 1000;

pub fn is_rocr(module: &Module) -> bool {
    module.file_name().starts_with("libhsa-runtime64")
}

/// `OnLoad`.
pub extern "C" fn on_load() -> bool {
    if !reentry::is_nested() {
        contained(warn_unseen);
    }
    true
}

/// `OnUnload`.
pub extern "C" fn on_unload() {
    contained(on_shutdown);
}
