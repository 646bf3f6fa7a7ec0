//! What the `devsan` command and the library in a checked process must agree on.

pub mod options;
pub mod report;
pub mod unchecked;

/// How `devsan inject` and the processes below it agree on the one allocation that fails in a run.
///
/// They share a folder, with a file for each site that has failed already. The first process to
/// reach another site and create the claim makes it fail. The launcher then takes the claim away.
pub mod injection {
    /// Names the folder.
    pub const VARIABLE: &str = "DEVSAN_INJECT";
    /// Holds the frames of the site, as JSON.
    pub const CLAIM: &str = "claim";
    /// Holds the signal by which the claiming process crashed, as one byte. A script may hide its status.
    pub const CRASH: &str = "crash";
    /// Giving up, even by `abort`, is a way to handle a failed allocation. These are not.
    pub const CRASHES: [i32; 4] = [libc::SIGSEGV, libc::SIGBUS, libc::SIGILL, libc::SIGFPE];
}
