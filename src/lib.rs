//! A sanitizer for GPU memory.

#[cfg(feature = "cli")]
#[doc(hidden)]
pub mod cli;
#[cfg(not(preload))]
mod embed;
mod options;
#[cfg(any(preload, test))]
#[cfg_attr(not(preload), allow(dead_code, unused_imports))]
mod process;
mod report;
