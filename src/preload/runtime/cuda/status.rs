//! What the driver's status codes mean to devsan.

use super::abi::*;
use super::context::Context;
use super::core_dump;
use crate::checker::{Call, Code, DeviceError};
use crate::process::hook::Watched;
use crate::sys::library::Fallback;

impl Status {
    /// Whether a kernel has failed in a way that may be on purpose, as by an assertion or a trap.
    #[inline]
    pub fn is_stop(self) -> bool {
        matches!(self.0, 710 | 715 | 719)
    }

    /// The name of the fault that this tells of.
    #[inline]
    pub fn fault(self) -> Option<&'static str> {
        match self {
            ERROR_ILLEGAL_ADDRESS => Some("CUDA_ERROR_ILLEGAL_ADDRESS"),
            ERROR_MISALIGNED_ADDRESS => Some("CUDA_ERROR_MISALIGNED_ADDRESS"),
            ERROR_INVALID_ADDRESS_SPACE => Some("CUDA_ERROR_INVALID_ADDRESS_SPACE"),
            Self(702) => Some("CUDA_ERROR_LAUNCH_TIMEOUT"),
            Self(714) => Some("CUDA_ERROR_HARDWARE_STACK_ERROR"),
            Self(718) => Some("CUDA_ERROR_INVALID_PC"),
            _ => None,
        }
    }
}

impl From<Status> for DeviceError {
    fn from(status: Status) -> Self {
        if status.is_fatal() {
            return Self::Gone;
        }
        Self::Failed(format!(
            "the driver answered devsan's own work with error {}",
            status.0
        ))
    }
}

impl Watched for Status {
    #[inline]
    fn watched(self, call: &Call) -> Self {
        if self.fault().is_none() && !self.is_stop() {
            return self;
        }
        let status = core_dump::usual_error().unwrap_or(self);
        if let Some(context) = Context::current() {
            context.watch(call, status);
        }
        status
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
