//! Frees in static destructors, which run after the driver has ended.
//!
//! `cudaFree` first asks for the current context, hears that the driver is gone, and returns. So the
//! driver never sees the pointer, and a runtime that is linked statically cannot be hooked. But at
//! that moment `cudaFree` still has the pointer in a register.

use super::DRIVER;
use super::abi::*;
use crate::process::checker;
use crate::process::hook::hooks;
use crate::sys::registers;

hooks! { pub static HOOKS in DRIVER, exported = true;
    fn cuCtxGetCurrent(out: Pointer) -> Status = |_, pass, _| {
        let status = pass();
        if status == ERROR_DEINITIALIZED {
            registers::preserved().into_iter().for_each(|value| checker().excuse(value));
        }
        status
    };
}
