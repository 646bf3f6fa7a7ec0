//! What ROCr's status codes mean to devsan.

use super::abi::*;
use crate::checker::{Code, DeviceError};
use crate::sys::library::Fallback;

impl Fallback for Status {
    const FALLBACK: Self = STATUS_ERROR;
    const DONE: Self = Self::SUCCESS;
}

impl Code for Status {
    const SUCCESS: Self = STATUS_SUCCESS;
    const INVALID_ARGUMENT: Self = STATUS_ERROR_INVALID_ARGUMENT;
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
