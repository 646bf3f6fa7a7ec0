//! The shadow map of devsan: what is known about every device buffer of a process.
//!
//! This crate decides; it never acts. It has no `unsafe`, does no I/O, takes no lock and knows no
//! vendor. Its caller describes what a program did and gets back plain values: a [`Finding`], or
//! the device work that has become due.
//!
//! [`Shadow`] holds the whole truth and needs exclusive access. [`Index`] is the part of it that
//! any thread may read at any time, and answers the common range check alone.

#![forbid(unsafe_code)]

mod buffer;
mod canary;
mod finding;
mod gate;
mod index;
mod layout;
mod map;
mod pending;
mod quarantine;
mod span;

pub use buffer::{
    Buffer, BufferRef, DeviceId, Family, KernelId, Memory, Origin, ScopeId, Site, StackId, State,
};
pub use canary::{Damage, Pattern, Piece};
pub use finding::{BadFree, Described, Finding, Kind, Leak, Operation, Problem, Role, Zone};
pub use gate::{Gate, Pass};
pub use index::{Index, Located};
pub use layout::{PAGE, Padding};
pub use map::{Block, FreeCall, Inspection, Limits, Shadow, Unfinished};
pub use pending::{Lane, Marker, Step, Use, Uses, Work};
pub use span::{Region, Span};
