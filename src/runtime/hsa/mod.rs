//! AMD HSA.

use super::Runtime;

pub static RUNTIME: Runtime = Runtime {
    prefix: "hsa_",
    hooks: &[],
    start: || (),
    finish: || (),
};
