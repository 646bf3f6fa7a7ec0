//! The record kept for each buffer.

use std::num::NonZeroU32;

use crate::lifecycle::Life;
use crate::map::HomeId;
use crate::{Described, DeviceId, KernelId, PoolId, ScopeId, Site, Span, StackId, Zone};

/// A family of allocation calls, named after the call that frees their buffers.
/// The second reference keeps it to one word of a record.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Family(pub &'static &'static str);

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
    /// A tensor or an array that a framework's cache has handed out. Its block is what the cache set aside.
    Array,
    /// An image. It has no address, so its span starts at its handle.
    Image,
    /// Memory that is yet to be mapped. It has no address, so its span starts at its handle.
    Physical,
    /// A block of the host's heap.
    Heap,
}

impl Origin {
    /// Whether such buffers lie inside another.
    pub fn is_inner(self) -> bool {
        matches!(self, Self::Mapped | Self::Chunk | Self::Array)
    }

    /// Whether such buffers are parts of a pool.
    pub fn is_pooled(self) -> bool {
        matches!(self, Self::Chunk | Self::Array)
    }
}

/// What a framework's cache does with a block that it has allocated.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Slab {
    Arrays,
    /// A capture has allocated from it. A graph uses such memory whatever the cache thinks is in it.
    Graphs,
}

/// Where a block comes from, and so where it goes back to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Backing {
    Driver,
    /// A runtime's pool of stream-ordered memory.
    Pool,
    /// Memory that devsan has mapped between guard pages. Nothing is mapped at the first `2^gap_log2`
    /// bytes of the block, nor at the last.
    Slot {
        gap_log2: u8,
    },
}

impl Backing {
    pub fn is_slot(self) -> bool {
        matches!(self, Self::Slot { .. })
    }

    /// The part of a block that takes memory.
    pub fn mapped_part(self, block: Span) -> Span {
        match self {
            Self::Driver | Self::Pool => block,
            Self::Slot { gap_log2 } => {
                Span::new(block.start + (1 << gap_log2), block.len - (2 << gap_log2))
            }
        }
    }
}

/// How a buffer lies in its block: so many bytes before it and after it are redzones. Padding
/// beyond them only serves an alignment, and stays untouched.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Placement {
    pub front: u32,
    pub back: u32,
}

impl Placement {
    /// It has no redzones.
    pub const PLAIN: Self = Self { front: 0, back: 0 };
}

/// Who is blamed for a buffer's leak while it lives, and for a late write once it is freed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Owner {
    Process,
    Scope(ScopeId),
    /// It cannot leak: it is a runtime's or another process's, or has been reported already.
    Nobody,
}

impl Owner {
    pub fn of(scope: Option<ScopeId>) -> Self {
        scope.map_or(Self::Process, Self::Scope)
    }

    pub fn scope(self) -> Option<ScopeId> {
        match self {
            Self::Scope(scope) => Some(scope),
            Self::Process | Self::Nobody => None,
        }
    }
}

/// The state of a buffer's redzones, or of its poison.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Canary {
    Absent,
    /// It must be written before the next launch.
    Due,
    Writing,
    Armed,
}

/// A kernel launch that was given a buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Launch {
    pub kernel: KernelId,
    pub stack: StackId,
}

/// The launch that is the likeliest to have filled a buffer. It takes no more room than a [`Launch`].
#[derive(Clone, Copy, Debug)]
pub(crate) enum FirstLaunch {
    /// The first that was not a framework's.
    Own(Launch),
    /// There has been no such launch. This is the stack of the very first, if any.
    Stock(StackId),
}

impl FirstLaunch {
    pub fn own(self) -> Option<Launch> {
        match self {
            Self::Own(launch) => Some(launch),
            Self::Stock(_) => None,
        }
    }
}

/// There is one of these for each buffer, so its size is most of devsan's host memory.
#[derive(Clone, Debug)]
pub struct Buffer {
    /// What the program sees.
    pub user: Span,
    /// What the driver sees: `user` and the padding around it.
    pub block: Span,
    pub placement: Placement,
    pub backing: Backing,
    /// The pool that the program asked. A slot or an ordinary block may stand in for one of its own.
    pub pool: Option<PoolId>,
    pub owner: Owner,
    pub device: DeviceId,
    pub memory: Memory,
    pub origin: Origin,
    pub family: Family,
    pub allocated: Site,
    /// The free, or the end of the context.
    pub ended: Option<Site>,
    pub(crate) life: Life,
    /// Blocks of one class are interchangeable: this one may serve another such allocation. With none,
    /// it serves no other buffer, be it a slot or not.
    pub class: Option<NonZeroU32>,
    /// Once freed, it may be poisoned and held back.
    pub holdable: bool,
    /// It can be written by more than the kernels that are announced to the map: by the host, or
    /// by another process. So its canaries never wait for a launch, and no read of them is skipped.
    pub exposed: bool,
    /// All of it moves to the side that touches any of it. That would take it away from the host or
    /// from a kernel, so it is not read while the program may be using it.
    pub migrates: bool,
    pub(crate) redzones: Canary,
    pub(crate) poison: Canary,
    /// One thread is reading or writing the block, so no other may do so, or release it.
    pub(crate) claimed: bool,
    /// The epoch in which its canaries were found intact with no kernel running, or 0.
    pub(crate) intact_in: u64,
    /// A use after its free has been reported, so what that use wrote is no second finding.
    pub(crate) misused: bool,
    /// A kernel has pointed into it since its free, so its poison goes on to its end.
    pub(crate) suspect: bool,
    /// A kernel has had it since its canaries were last read, the latest in `launch_scope`.
    pub(crate) launched: bool,
    pub(crate) launch_scope: Option<ScopeId>,
    /// Most recent first.
    pub(crate) launches: [Option<Launch>; 3],
    pub(crate) first_launch: FirstLaunch,
    pub(crate) slab: Option<Slab>,
    /// For an array, the one stream whose order its cache keeps when it hands the memory out again.
    pub(crate) home: Option<HomeId>,
    /// Another stream than that has been given the array.
    pub(crate) has_left_home: bool,
    /// How many times it has been imported or registered, beyond the first.
    pub(crate) reopened: u16,
    /// How many forks lie between the first process and the one that made this record.
    pub(crate) forks: u16,
}

impl Buffer {
    /// A live buffer with no padding.
    pub fn new(user: Span, device: DeviceId, origin: Origin, family: Family, site: Site) -> Self {
        Self {
            user,
            block: user,
            placement: Placement::PLAIN,
            backing: Backing::Driver,
            pool: None,
            owner: match origin {
                Origin::Mapped
                | Origin::Imported
                | Origin::Registered
                | Origin::Global
                | Origin::Heap => Owner::Nobody,
                _ => Owner::Process,
            },
            device,
            memory: Memory::Device,
            origin,
            family,
            allocated: site,
            ended: None,
            life: Life::NEW,
            class: None,
            holdable: origin == Origin::Allocated,
            exposed: true,
            migrates: false,
            redzones: Canary::Absent,
            poison: Canary::Absent,
            claimed: false,
            intact_in: 0,
            misused: false,
            suspect: false,
            launched: false,
            launch_scope: None,
            launches: [None; 3],
            first_launch: FirstLaunch::Stock(StackId::NONE),
            slab: None,
            home: None,
            has_left_home: false,
            reopened: 0,
            forks: 0,
        }
    }

    /// Makes `scope` the owner, if such a buffer has one.
    pub fn in_scope(mut self, scope: Option<ScopeId>) -> Self {
        if self.owner != Owner::Nobody {
            self.owner = Owner::of(scope);
        }
        self
    }

    /// Whether it lies between guard pages.
    pub fn is_guarded(&self) -> bool {
        self.backing.is_slot()
    }

    /// Whether its redzones hold the canary, or will once its stream gets that far.
    pub fn is_armed(&self) -> bool {
        self.redzones == Canary::Armed
    }

    /// Whether it is freed, and poisoned to its end.
    pub fn is_suspect(&self) -> bool {
        self.suspect
    }

    /// The bytes that a copy may use with no further check. A reservation has none but in its mappings.
    pub(crate) fn usable(&self) -> Option<Span> {
        (self.phase().is_live() && self.origin != Origin::Reserved).then_some(self.user)
    }

    /// The part of the block that takes memory.
    pub fn footprint(&self) -> Span {
        self.backing.mapped_part(self.block)
    }

    /// In order of address. There may be none in front.
    pub fn redzones(&self) -> impl Iterator<Item = (Zone, Span)> + use<> {
        let (front, back) = (self.placement.front.into(), self.placement.back.into());
        let end = self.user.start.wrapping_add(self.user.len);
        let zones = [
            (Zone::Front, Span::new(self.user.start - front, front)),
            (Zone::Back, Span::new(end, back)),
        ];
        zones.into_iter().filter(|(_, span)| span.len > 0)
    }

    /// The stack of the first launch that had it, if all that ever did were a framework's own.
    pub fn stock_maker(&self) -> Option<StackId> {
        match self.first_launch {
            FirstLaunch::Stock(stack) => self.launches[0].and(Some(stack)),
            FirstLaunch::Own(_) => None,
        }
    }

    pub fn describe(&self) -> Described {
        Described {
            span: self.user,
            memory: self.memory,
            origin: self.origin,
            phase: self.phase(),
            allocated: self.allocated,
            ended: self.ended,
            is_guarded: self.is_guarded(),
        }
    }
}
