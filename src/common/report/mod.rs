//! Findings as they are stored, suppressed and shown.
//!
//! A checked process prints a finding ([`text`]) and stores it ([`record`]). In the `devsan`
//! command, [`merge`] reads the stored records of many processes, and [`format`] writes them out.

#[cfg(feature = "formats")]
mod bugs;
pub mod fingerprint;
pub mod fold;
#[cfg(feature = "formats")]
pub mod format;
pub mod memory;
#[cfg(feature = "formats")]
pub mod merge;
pub mod queue;
pub mod record;
pub mod source;
pub mod suppressions;
#[cfg(all(test, feature = "formats"))]
mod tests;
pub mod text;
mod v1_vendors;
