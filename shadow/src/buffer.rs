//! The record kept for each buffer.

use std::num::NonZeroU32;

use crate::{PAGE, Span, Zone};

/// A host stack, interned by whoever captured it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct StackId(pub u32);

impl StackId {
    pub const NONE: Self = Self(0);
}

/// One call that the program made.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Site {
    /// The name of the runtime's function.
    pub call: &'static str,
    pub stack: StackId,
    pub thread: u32,
}

/// One device as seen through one context, from that context's start to its end. Never reused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct DeviceId(pub(crate) u32);

impl DeviceId {
    /// The device of a chunk whose pool lies in memory that no hook has seen.
    pub const NONE: Self = Self(0);
}

/// A test, or one fuzz input.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ScopeId(pub NonZeroU32);

/// An interned kernel name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct KernelId(pub(crate) NonZeroU32);

/// Names one buffer for good: a later buffer at the same address has another `BufferRef`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct BufferRef {
    pub(crate) slot: u32,
    pub(crate) generation: u32,
}

/// A family of allocation calls, named after the call that frees their buffers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Family(pub &'static str);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Memory {
    Device,
    /// Pinned host memory, which the host may read and write at any time.
    Host,
    /// Memory that migrates between host and device.
    Shared,
}

/// How a buffer came to be. Only `Allocated` ones are ever padded or quarantined.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Origin {
    Allocated,
    /// Addresses with no memory behind them, but for the mappings inside.
    Reserved,
    /// Memory mapped into a reservation. An access may run on into an adjacent mapping.
    Mapped,
    /// Another process's buffer.
    Imported,
    /// The program's own host memory, pinned for a while. Adjacent ranges join, as mappings do.
    Registered,
    /// A variable of a device module.
    Global,
    /// A part of a pool, handed out by the program's own sub-allocator.
    Chunk,
}

impl Origin {
    /// Whether such buffers lie inside another.
    pub fn is_inner(self) -> bool {
        matches!(self, Self::Mapped | Self::Chunk)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    Live,
    /// Freed by the program but not yet given back, so nothing else can be at its address.
    Held,
    /// Freed and given back. The record is history, and the address may have a new owner.
    Released,
    /// Still live when its context ended. History too.
    Ended,
}

/// A kernel launch that was given a buffer.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Launch {
    pub kernel: KernelId,
    pub stack: StackId,
}

/// There is one of these for each buffer, so its size is most of devsan's host memory.
#[derive(Clone, Debug)]
pub struct Buffer {
    /// What the program sees.
    pub user: Span,
    /// What the driver sees: `user` and the padding around it.
    pub block: Span,
    pub device: DeviceId,
    pub memory: Memory,
    pub origin: Origin,
    pub family: Family,
    pub allocated: Site,
    /// The free, or the end of the context.
    pub ended: Option<Site>,
    pub state: State,
    /// The scope that answers for its leak.
    pub scope: Option<ScopeId>,
    /// Blocks of one class are interchangeable: this one may serve another such allocation.
    pub class: Option<NonZeroU32>,
    /// Once freed, it may be poisoned and held back.
    pub holdable: bool,
    /// The redzones hold the canary.
    pub armed: bool,
    /// This many bytes from the start of the freed buffer hold the canary.
    pub(crate) poisoned: u32,
    /// One thread is reading the block, so no other may release it.
    pub(crate) inspected: bool,
    /// Its leak, or a use after its free, has been reported, and one bug is one finding.
    pub(crate) reported: bool,
    /// How many times it has been imported or registered, beyond the first.
    pub(crate) reopened: u16,
    /// How many forks lie between the first process and the one that made this record.
    pub(crate) forks: u16,
    /// Most recent first.
    pub(crate) launches: [Option<Launch>; 3],
}

impl Buffer {
    /// A live buffer with no padding.
    pub fn new(user: Span, device: DeviceId, origin: Origin, family: Family, site: Site) -> Self {
        Self {
            user,
            block: user,
            device,
            memory: Memory::Device,
            origin,
            family,
            allocated: site,
            ended: None,
            state: State::Live,
            scope: None,
            class: None,
            holdable: origin == Origin::Allocated,
            armed: false,
            poisoned: 0,
            inspected: false,
            reported: false,
            reopened: 0,
            forks: 0,
            launches: [None; 3],
        }
    }

    /// The bytes before and after the buffer that take the canary; either may be empty. Padding
    /// that only serves a large alignment stays untouched.
    pub fn redzones(&self, redzone: u64) -> [(Zone, Span); 2] {
        let before = self.user.start - self.block.start;
        let after = self.block.len - before - self.user.len;
        let front = before.min(redzone.next_multiple_of(PAGE));
        let back = after.min((self.user.len + redzone).next_multiple_of(PAGE) - self.user.len);
        let end = self.user.start.wrapping_add(self.user.len);
        [
            (Zone::Front, Span::new(self.user.start - front, front)),
            (Zone::Back, Span::new(end, back)),
        ]
    }
}
