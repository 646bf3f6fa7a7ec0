//! The rewriters, with nothing running. What their code does is tested in `kernels.rs` and `sycl.rs`.

mod compilers;
mod ptx;
mod spirv;
