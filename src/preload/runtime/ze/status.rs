//! What Level Zero's status codes mean to devsan.

use super::API;
use super::abi::{self, Status};
use crate::checker::{Call, Code, DeviceError, Progress};
use crate::process::checker;
use crate::process::hook::Watched;
use crate::sys::library::Fallback;

/// The reason of every fault: drivers tell no more.
pub const LOST: &str = "the device was lost";

impl Status {
    /// What a query or a wait without a timeout says.
    pub fn progress(self) -> Progress {
        Progress::of((self.is_ok() || self.0 == abi::NOT_READY).then_some(self.is_ok()))
    }
}

impl Watched for Status {
    #[inline]
    fn watched(self, call: &Call) -> Self {
        if self.0 == abi::DEVICE_LOST {
            checker().some_device_lost(call, API.id(0).0, LOST);
        }
        self
    }
}

impl Fallback for Status {
    const FALLBACK: Self = Self(abi::UNSUPPORTED_FEATURE);
    const DONE: Self = Self::SUCCESS;
}

impl Code for Status {
    const SUCCESS: Self = Self(0);
    const INVALID_ARGUMENT: Self = Self(abi::INVALID_ARGUMENT);
    const OUT_OF_MEMORY: Self = Self(abi::OUT_OF_DEVICE_MEMORY);

    fn is_out_of_memory(self) -> bool {
        matches!(self.0, abi::OUT_OF_HOST_MEMORY | abi::OUT_OF_DEVICE_MEMORY)
    }
}

impl From<Status> for DeviceError {
    fn from(status: Status) -> Self {
        match status.0 {
            abi::DEVICE_LOST => Self::Faulted(LOST),
            abi::NOT_READY => Self::Failed("the engine that devsan copies on was busy".into()),
            code => Self::Failed(format!("the driver failed with code {code:#x}")),
        }
    }
}
