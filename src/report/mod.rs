//! From a finding to what people and their tools read.

pub(crate) mod record;
#[cfg(any(preload, test))]
pub(crate) mod symbolize;
