//! What the driver's status codes mean to devsan.

use super::abi::*;
use crate::checker::{Code, DeviceError};
use crate::process::checker;
use crate::sys::library::Fallback;

impl Status {
    /// Whether a kernel has failed in a way that may be on purpose, as by an assertion or a trap.
    #[inline]
    pub fn is_stop(self) -> bool {
        matches!(self.0, 702 | 710 | 714 | 715 | 718 | 719)
    }

    /// The name of the fault that this tells of.
    #[inline]
    pub fn fault(self) -> Option<&'static str> {
        match self {
            ERROR_ILLEGAL_ADDRESS => Some("CUDA_ERROR_ILLEGAL_ADDRESS"),
            ERROR_MISALIGNED_ADDRESS => Some("CUDA_ERROR_MISALIGNED_ADDRESS"),
            ERROR_INVALID_ADDRESS_SPACE => Some("CUDA_ERROR_INVALID_ADDRESS_SPACE"),
            _ => None,
        }
    }
}

impl From<Status> for DeviceError {
    fn from(status: Status) -> Self {
        // No call of the program's is left to bring the news that a guard page was hit.
        let is_last_chance = |_: &_| checker().is_guarding() && checker().is_ending();
        if let Some(reason) = status.fault().filter(is_last_chance) {
            return Self::Faulted(reason);
        }
        if status.is_fatal() {
            return Self::Gone;
        }
        Self::Failed(format!(
            "the driver answered devsan's own work with error {}",
            status.0
        ))
    }
}

impl Fallback for Status {
    const FALLBACK: Self = ERROR_NOT_SUPPORTED;
    const DONE: Self = SUCCESS;
}

impl Code for Status {
    const SUCCESS: Self = SUCCESS;
    const INVALID_ARGUMENT: Self = ERROR_INVALID_VALUE;
    const OUT_OF_MEMORY: Self = ERROR_OUT_OF_MEMORY;

    fn is_fatal(self) -> bool {
        // Not initialized, as after a fork; deinitialized; a launch that failed in any way.
        matches!(self.0, 3 | 4 | 700 | 702 | 709 | 710 | 714..=719)
    }
}
