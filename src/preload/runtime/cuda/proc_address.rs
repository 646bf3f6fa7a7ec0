//! `cuGetProcAddress`, through which the CUDA runtime finds every function, and this one too.
//!
//! It answers by version and stream flag, always with one of the driver's exported functions. So
//! the address tells which variant it chose, and a version of the future is never mistaken for one
//! with other parameters.

use std::ffi::c_void;

use super::abi::*;
use super::{DRIVER, RUNTIME};
use crate::process::hook::{Hook, hooks};
use crate::report::sink;
use crate::sys::{Out, Text};

fn intercept(status: Status, name: Text, out: Out<*mut c_void>) -> Status {
    let function = out.get().filter(|it| !it.is_null());
    let (SUCCESS, Some(name), Some(function)) = (status, name.get(), function) else {
        return status;
    };
    let is_variant = |hook: &&Hook| {
        matches!(
            hook.name().to_bytes().strip_prefix(name.to_bytes()),
            Some([] | [b'_', ..])
        )
    };
    let variants = || RUNTIME.hooks().filter(is_variant);
    let is_answer = |hook: &&Hook| {
        hook.symbol
            .address()
            .is_some_and(|own| own.as_ptr() == function)
    };
    if let Some(hook) = variants().find(is_answer) {
        out.set(hook.adopt(function));
    } else if variants().next().is_some() {
        let name = name.to_string_lossy();
        sink::warn(format_args!(
            "calls of {name} are not checked in a version that devsan does not know"
        ));
    } else if RUNTIME.is_unknown(name) {
        RUNTIME.note_unknown(name);
    }
    status
}

hooks! { pub static HOOKS in DRIVER, exported = true;
    fn cuGetProcAddress(name: Text, out: Out<*mut c_void>, version: i32, flags: u64) -> Status =
        |_, pass, _| intercept(pass(), name, out);
    fn cuGetProcAddress_v2(
        name: Text, out: Out<*mut c_void>, version: i32, flags: u64, outcome: Pointer,
    ) -> Status = |_, pass, _| intercept(pass(), name, out);
}
