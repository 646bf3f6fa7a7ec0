//! From a finding to what people and their tools read.
//!
//! [`sink`] has a finding put into words ([`describe`]) and symbols ([`symbolize`]), then prints
//! and stores it.

mod describe;
pub mod kernels;
mod layout;
mod parameters;
pub mod sink;
mod split_dwarf;
pub mod symbolize;
