//! A sanitizer for GPU memory.

#[cfg(feature = "cli")]
#[doc(hidden)]
pub mod cli;
#[cfg(not(preload))]
mod embed;
mod report;
