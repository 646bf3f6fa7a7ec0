//! AMD HIP.

use super::Runtime;

pub static RUNTIME: Runtime = Runtime {
    prefix: "hip",
    hooks: &[],
    start: || (),
    finish: || (),
};
