//! Intel Level Zero.

use super::Runtime;

pub static RUNTIME: Runtime = Runtime {
    prefix: "ze",
    hooks: &[],
    start: || (),
    finish: || (),
};
