//! The shadow map of devsan: what is known about every device buffer of a process.
//!
//! This crate decides; it never acts. It has no `unsafe`, does no I/O, takes no lock and knows no
//! vendor. Its caller describes what a program did and gets back plain values: a [`Finding`], or
//! the device work that has become due.
//!
//! [`Shadow`] holds the whole truth and needs exclusive access. [`Index`] is the part of it that
//! any thread may read at any time, and answers the common range check alone.

#![forbid(unsafe_code)]

mod account;
mod bad_access;
mod buffer;
mod canary;
mod finding;
mod gate;
pub mod heap;
mod ids;
mod index;
mod layout;
mod lifecycle;
mod map;
mod pending;
mod span;
mod unwritten;
mod work;

pub use account::{Account, Amount, Change, Holder, Location, Sample, Statement};
pub use bad_access::{BadAccess, Effect, Shape, Target, Terms};
pub use buffer::{Backing, Buffer, Family, Memory, Origin, Owner, Placement};
pub use canary::{Damage, Pattern, Piece};
pub use finding::{
    BadFree, Culprit, Described, Finding, Kind, Leak, Operation, Problem, Reach, Role, SourceLine,
    Threads, Zone,
};
pub use gate::{Gate, Pass};
pub use ids::{
    BufferRef, DeviceId, Heap, Id, KernelId, Place, PoolId, RuntimeId, ScopeId, Site, StackId,
    StreamId, StreamPoint,
};
pub use index::{Index, Located};
pub use layout::{Footprint, PAGE, Padding, SLAB, footprint_in_slabs};
pub use lifecycle::{Actions, CacheKey, Fit, Phase, PoolUsage};
pub use map::{
    Array, Arrays, Block, Claim, Corruption, Extent, FreeCall, Home, Job, LaunchBarrier, Limits,
    Occupant, Outcome, Shadow, StrayWrite, Unfinished, Zones,
};
pub use pending::{BusyLane, Retired, Time, User};
pub use span::{Region, Span};
pub use unwritten::{Download, Unwritten};
pub use work::{Downloads, Kernel, Lane, Marker, Step, Use, Uses, Work};
