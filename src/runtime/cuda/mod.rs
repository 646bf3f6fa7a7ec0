//! NVIDIA CUDA.

use super::Runtime;

pub static RUNTIME: Runtime = Runtime {
    prefix: "cu",
    hooks: &[],
    start: || (),
    finish: || (),
};
