//! What programs call on purpose: the C functions of `devsan.h`.

mod exports;
mod settings;
