//! From a finding to what people and their tools read.
//!
//! In the checked process, [`sink`] has a finding put into words ([`describe`]) and symbols
//! ([`symbolize`]), then prints it ([`text`]) and stores it ([`record`]). In the `devsan` command,
//! [`merge`] reads the stored records of many processes, and [`format`] writes them out.

// The library and the command each use their own part of these four.
#[allow(dead_code)]
mod fingerprint;
#[allow(dead_code)]
pub(crate) mod record;
#[allow(dead_code)]
pub(crate) mod suppressions;
#[allow(dead_code)]
pub(crate) mod text;

#[cfg(any(preload, test))]
mod describe;
#[cfg(any(preload, test))]
pub(crate) mod sink;
#[cfg(any(preload, test))]
pub(crate) mod symbolize;

#[cfg(feature = "cli")]
pub(crate) mod format;
#[cfg(feature = "cli")]
pub(crate) mod merge;
#[cfg(all(test, feature = "cli"))]
mod tests;
