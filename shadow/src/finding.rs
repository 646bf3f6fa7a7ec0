//! Findings as plain values. Wording, symbols and formats are the reporter's business.

use crate::{BadAccess, Damage, Family, Id, Memory, Origin, Phase, Site, Span, Unwritten};

/// The kinds that users see, and name in suppression files.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Kind {
    Leak,
    DoubleFree,
    BadFree,
    OutOfBoundsCopy,
    UseAfterFree,
    UseAfterShutdown,
    CopyOverlap,
    BufferOverflow,
    BufferUnderflow,
    FreeInFlight,
    DeviceFault,
    WrongContext,
    InvalidPointer,
    OutOfBoundsRead,
    UninitializedRead,
}

impl Kind {
    pub const ALL: [Self; 15] = [
        Self::Leak,
        Self::DoubleFree,
        Self::BadFree,
        Self::OutOfBoundsCopy,
        Self::UseAfterFree,
        Self::UseAfterShutdown,
        Self::CopyOverlap,
        Self::BufferOverflow,
        Self::BufferUnderflow,
        Self::FreeInFlight,
        Self::DeviceFault,
        Self::WrongContext,
        Self::InvalidPointer,
        Self::OutOfBoundsRead,
        Self::UninitializedRead,
    ];

    pub const fn name(self) -> &'static str {
        match self {
            Self::Leak => "leak",
            Self::DoubleFree => "double-free",
            Self::BadFree => "bad-free",
            Self::OutOfBoundsCopy => "out-of-bounds-copy",
            Self::UseAfterFree => "use-after-free",
            Self::UseAfterShutdown => "use-after-shutdown",
            Self::CopyOverlap => "copy-overlap",
            Self::BufferOverflow => "buffer-overflow",
            Self::BufferUnderflow => "buffer-underflow",
            Self::FreeInFlight => "free-in-flight",
            Self::DeviceFault => "device-fault",
            Self::WrongContext => "wrong-context",
            Self::InvalidPointer => "invalid-pointer",
            Self::OutOfBoundsRead => "out-of-bounds-read",
            Self::UninitializedRead => "uninitialized-read",
        }
    }
}

/// One bug, other than a [`Leak`].
#[derive(Clone, Debug)]
pub struct Finding {
    pub problem: Problem,
    pub address: u64,
    /// The guilty call. For [`Problem::Written`] it is the launch that did it where that is known,
    /// else the call at which the damage was seen. `None` at exit, for a freed buffer, and for a
    /// fault that the runtime announced by itself.
    pub site: Option<Site>,
    /// The buffer that `address` is in, or nearest to.
    pub buffer: Option<Described>,
}

#[derive(Clone, Debug)]
pub enum Problem {
    /// A free of a buffer that is no longer live.
    StaleFree,
    BadFree(BadFree),
    /// A copy or fill leaves its buffer. In a reservation, it touches addresses with no mapping.
    OutOfBounds {
        role: Role,
        span: Span,
    },
    /// A copy or fill goes through a null pointer, or one at an offset from null.
    NullPointer {
        role: Role,
        span: Span,
        /// The call and the size of an allocation that failed shortly before.
        failed: Option<(Site, u64)>,
    },
    /// AddressSanitizer holds `address`, on the host side of a copy, to be poisoned.
    HostPoisoned {
        role: Role,
        span: Span,
    },
    /// A copy, fill or kernel argument names a buffer that is no longer live. With no buffer, it is
    /// host memory that AddressSanitizer knows to be freed.
    StaleUse {
        role: Role,
        len: Option<u64>,
        kernel: Option<String>,
    },
    /// The guilty call runs a recorded command whose buffer has been freed since.
    StaleReplay {
        role: Role,
        recorded: Operation,
    },
    /// A command that runs in the context `user` names a buffer of the context `owner`.
    WrongContext {
        role: Role,
        kernel: Option<String>,
        owner: Id,
        user: Id,
    },
    Overlap {
        source: Span,
        destination: Span,
        shared: Span,
    },
    /// The guilty call is the launch, and the buffer the one that the pointer came from.
    BadAccess(Box<BadAccess>),
    /// A copy of `len` bytes has brought some to the host that nothing wrote. `kernels` had the buffer, most recent first.
    UnwrittenCopy {
        len: u64,
        unwritten: Unwritten,
        kernels: Vec<Operation>,
    },
    /// A framework's own `kernel` computes with all of `input`, and nothing has written at the address. `kernels` had the buffer before.
    UnwrittenInput {
        kernel: String,
        input: Span,
        kernels: Vec<Operation>,
    },
    /// The canary was overwritten. `kernels` had the buffer, most recent first; if `certain`, the
    /// canary was whole before the first of them, and the guilty call is its launch.
    Written {
        zone: Zone,
        damage: Damage,
        reach: Reach,
        kernels: Vec<Operation>,
        /// The first of the program's own kernels to have the buffer, if that is not among them.
        first: Option<Box<Operation>>,
        certain: bool,
    },
    /// `confirmed` if the runtime says that the work is unfinished; otherwise the program merely
    /// never waited for it.
    FreeInFlight {
        pending: Operation,
        confirmed: bool,
    },
    /// `address` means something only if `located`. `pending` is the work that nobody had seen
    /// finish, most recent first.
    DeviceFault {
        reason: String,
        located: bool,
        pending: Vec<Operation>,
        culprit: Option<Box<Culprit>>,
        /// `trace_faults` can name the culprit on this runtime.
        is_traceable: bool,
    },
}

/// How far a stray write went.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reach {
    /// It ended among the canaries of its buffer.
    Contained,
    /// To the far end of the redzone, beyond which nothing can be seen.
    Beyond,
    /// On into the next block, and then into `more` others. It may have `entered` the buffer
    /// there, or ended in its redzone.
    Neighbour {
        buffer: Described,
        entered: bool,
        more: usize,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BadFree {
    /// Inside a buffer or its redzones, but not its start.
    Interior,
    /// In no buffer. If `history_full`, it may be one that was freed too long ago to remember.
    Foreign {
        history_full: bool,
    },
    OtherContext,
    WrongFamily {
        expected: Family,
    },
}

/// What a call does with a buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Source,
    Destination,
    /// The call names it, and neither reads nor writes it: a hint, a lock or an export.
    Range,
    /// The kernel argument with this index, which is the start of the buffer.
    Argument(u16),
    /// One that points further in. It may be a biased pointer, which the kernel moves into another
    /// buffer before it follows it.
    Within(u16),
    /// A kernel may reach it, but no argument is known to name it.
    Indirect,
}

impl Role {
    /// Whether a finding may rest on this use alone.
    pub fn is_certain(self) -> bool {
        !matches!(self, Self::Within(_) | Self::Indirect)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Zone {
    Front,
    Back,
    /// The poisoned start of a freed buffer.
    Freed,
}

/// What a report says of a buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Described {
    pub span: Span,
    pub memory: Memory,
    pub origin: Origin,
    pub phase: Phase,
    pub allocated: Site,
    /// The free or, in [`Phase::Ended`], the end of the context.
    pub ended: Option<Site>,
    /// It lies between guard pages.
    pub is_guarded: bool,
}

/// A piece of device work.
#[derive(Clone, Debug)]
pub struct Operation {
    /// For a past launch of a buffer only the stack is kept: the call is empty, the thread zero.
    pub site: Site,
    pub kernel: Option<String>,
    pub buffers: Vec<(Role, Described)>,
}

/// The kernel that faulted, as a runtime tells it.
#[derive(Clone, Debug)]
pub struct Culprit {
    /// Its symbol.
    pub kernel: String,
    /// The words of its arguments. Empty if they are unknown.
    pub arguments: Vec<u64>,
    pub threads: Option<Threads>,
    /// Of the faulting instruction, and then of each call that it was inlined into.
    pub source: Vec<SourceLine>,
}

/// The threads of one block that ran an instruction together. At least one of them faulted.
#[derive(Clone, Copy, Debug)]
pub struct Threads {
    pub block: [u32; 3],
    pub first: [u32; 3],
    pub last: [u32; 3],
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct SourceLine {
    /// A symbol. Empty if it is not known.
    pub function: String,
    pub file: String,
    pub line: u32,
}

/// The leaked buffers of one allocation stack.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Leak {
    pub first: Described,
    pub bytes: u64,
    pub count: u64,
    pub spans: Vec<Span>,
    /// How many of them the program still points to, if that was looked into.
    pub reachable: Option<u64>,
}

impl Finding {
    pub fn kind(&self) -> Kind {
        let ended = self
            .buffer
            .is_some_and(|buffer| buffer.phase == Phase::Ended);
        match self.problem {
            Problem::StaleFree | Problem::StaleUse { .. } | Problem::StaleReplay { .. }
                if ended =>
            {
                Kind::UseAfterShutdown
            }
            Problem::StaleFree => Kind::DoubleFree,
            Problem::StaleUse { .. } | Problem::StaleReplay { .. } => Kind::UseAfterFree,
            Problem::BadFree(_) => Kind::BadFree,
            Problem::OutOfBounds { .. } | Problem::HostPoisoned { .. } => Kind::OutOfBoundsCopy,
            Problem::NullPointer { .. } => Kind::InvalidPointer,
            Problem::Overlap { .. } => Kind::CopyOverlap,
            Problem::BadAccess(ref access) => access.kind(),
            Problem::UnwrittenCopy { .. } | Problem::UnwrittenInput { .. } => {
                Kind::UninitializedRead
            }
            Problem::Written {
                zone: Zone::Front, ..
            } => Kind::BufferUnderflow,
            Problem::Written {
                zone: Zone::Back, ..
            } => Kind::BufferOverflow,
            Problem::Written {
                zone: Zone::Freed, ..
            } => Kind::UseAfterFree,
            Problem::FreeInFlight { .. } => Kind::FreeInFlight,
            Problem::DeviceFault { .. } => Kind::DeviceFault,
            Problem::WrongContext { .. } => Kind::WrongContext,
        }
    }
}
