//! From a finding to what people and their tools read.
//!
//! [`sink`] has a finding put into words ([`describe`]) and symbols ([`symbolize`]), then prints
//! and stores it.

mod describe;
pub mod sink;
pub mod symbolize;
