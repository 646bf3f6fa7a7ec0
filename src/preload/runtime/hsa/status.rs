//! What ROCr's status codes mean to devsan.

use super::abi::*;
use crate::checker::{Code, DeviceError};
use crate::process::hook::Watched;
use crate::sys::library::Fallback;

/// ROCr announces each fault by an event.
impl Watched for Status {}

impl Fallback for Status {
    const FALLBACK: Self = STATUS_ERROR;
    const DONE: Self = Self::SUCCESS;
}

impl Code for Status {
    const SUCCESS: Self = STATUS_SUCCESS;
    const INVALID_ARGUMENT: Self = STATUS_ERROR_INVALID_ARGUMENT;
    const INVALID_FREE: Self = STATUS_ERROR_INVALID_ALLOCATION;
    const OUT_OF_MEMORY: Self = STATUS_ERROR_OUT_OF_RESOURCES;
}

impl From<Status> for DeviceError {
    fn from(status: Status) -> Self {
        match status {
            STATUS_ERROR_NOT_INITIALIZED => Self::Gone,
            Status(code) => Self::Failed(format!("a copy failed with status {code:#x}")),
        }
    }
}
