//! What programs call on purpose: the C functions of `devsan.h`, and the Rust API on top of them.

#[cfg(any(preload, test))]
mod exports;
#[cfg(not(preload))]
pub(crate) mod rust;
#[cfg(any(preload, test))]
mod settings;

/// How `devsan inject` and the processes below it agree on the one allocation that fails in a run.
///
/// They share a folder, with a file for each site that has had its turn. The first process to
/// reach another site and create the claim makes it fail. The launcher then takes the claim away.
#[cfg(any(preload, feature = "cli", test))]
pub(crate) mod sweep {
    /// Names the folder.
    pub const VARIABLE: &str = "DEVSAN_INJECT";
    /// Holds the frames of the site, as JSON.
    pub const CLAIM: &str = "claim";
}
