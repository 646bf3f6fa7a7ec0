//! A sanitizer for GPU memory, as a library for tests and fuzzing harnesses.
//!
//! It finds leaks, double frees, uses after free and overruns of device buffers, on Level Zero,
//! HSA, HIP and CUDA. Depending on the crate is all it takes: the program needs no preload, and
//! may link its GPU runtime or open it with `libloading`.
//!
//! In a test, [`assert_clean`] panics with the reports of the code that it runs:
//!
//! ```
//! # fn train_one_step() {}
//! devsan::assert_clean(|| train_one_step());
//! ```
//!
//! A [`Scope`] gives them as values:
//!
//! ```
//! use devsan::{Kind, Scope};
//! # let arena = [0_u8; 64];
//! # devsan::pool::create(&arena, 64);
//! # let allocate = |size| { devsan::pool::alloc(&arena, size); &raw const arena };
//! # let free = devsan::pool::free;
//!
//! devsan::set_options("exitcode=0")?; // This finding is expected.
//!
//! let scope = Scope::begin("freed twice");
//! let buffer = allocate(64);
//! free(buffer);
//! free(buffer);
//! let findings = scope.end();
//! assert_eq!(findings[0].kind(), Kind::DoubleFree);
//! # Ok::<(), devsan::OptionsError>(())
//! ```
//!
//! A fuzz target sets `abort_on_error=1` once, and opens a scope for each input. [`fail_alloc`]
//! lets the input steer into error paths, and [`pool`] teaches devsan about a sub-allocator.
//!
//! # What happens to the process
//!
//! A program that uses anything here but [`pool`], [`ignore`] and [`is_active`] is checked as
//! under `devsan run`, from before `main` to its exit: findings outside any scope are printed too, and
//! any finding makes the exit code 23. The crate carries the checker, `libdevsan.so`, and unpacks
//! it to `$DEVSAN_CACHE_DIR` or the user's cache folder. If one is preloaded, that one is used.

#![warn(missing_docs)]

mod api;
#[cfg(feature = "cli")]
#[doc(hidden)]
pub mod cli;
mod embed;

pub use self::api::{
    OptionsError, check, fail_alloc,
    finding::{Finding, Kind, Site},
    ignore, is_active, pool,
    scope::{Scope, assert_clean},
    set_options,
};
