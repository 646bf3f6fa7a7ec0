//! Device work, in the terms that every runtime's queues, streams and lists come down to.

use std::sync::Arc;

use smallvec::SmallVec;

use crate::{BufferRef, DeviceId, Download, Id, KernelId, Role, Site};

/// Steps that run in order: a queue, a stream, an immediate list.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Lane {
    pub device: DeviceId,
    pub handle: u64,
    /// For a handle that means another lane in each thread; else 0.
    pub thread: u32,
}

impl Lane {
    pub const fn new(device: DeviceId, handle: u64) -> Self {
        Self {
            device,
            handle,
            thread: 0,
        }
    }
}

/// Something that a runtime can be asked about: has it been reached?
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Marker {
    /// An event or a signal.
    Event(Id),
    Fence(Id),
    /// The end of everything that was submitted to a lane.
    Idle(Lane),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Use {
    pub buffer: BufferRef,
    pub role: Role,
}

pub type Uses = SmallVec<[Use; 2]>;

/// It takes one word, as nearly all work has none.
pub type Downloads = Option<Arc<Vec<Download>>>;

#[derive(Clone, Copy, Debug)]
pub struct Kernel {
    pub name: KernelId,
    /// It may reach buffers that are not among its uses.
    pub anywhere: bool,
    /// It comes with a framework or a math library.
    pub is_stock: bool,
}

/// A launch, or else a copy or a fill.
#[derive(Clone, Debug)]
pub struct Work {
    pub site: Site,
    pub kernel: Option<Kernel>,
    pub uses: Uses,
    /// Those of its copies that are to be examined for unwritten bytes.
    pub downloads: Downloads,
}

impl Work {
    /// Whether it is a copy, a fill or a framework's own kernel.
    #[inline]
    pub fn is_stock(&self) -> bool {
        self.kernel.is_none_or(|kernel| kernel.is_stock)
    }

    pub fn may_reach(&self, buffer: BufferRef) -> bool {
        self.kernel.is_some_and(|kernel| kernel.anywhere)
            || self.uses.iter().any(|used| used.buffer == buffer)
    }
}

#[derive(Clone, Debug)]
pub enum Step {
    Work(Work),
    /// Nothing later in the lane starts before the marker is reached.
    Wait(Marker),
    /// The marker is reached once the step before is done.
    Signal(Marker),
    /// The lane waits for something that cannot be asked about, such as a value in memory.
    Hold,
    /// The host may learn unseen that the lane has come this far, as by a callback.
    Notify,
}

impl Step {
    pub fn work(&self) -> Option<&Work> {
        match self {
            Self::Work(work) => Some(work),
            _ => None,
        }
    }

    pub fn is_launch(&self) -> bool {
        self.work().is_some_and(|work| work.kernel.is_some())
    }

    /// Whether every canary must be in place before this step is submitted. A kernel could write
    /// where one is due. The others could block the hardware queue that would write it.
    pub fn needs_canaries(&self) -> bool {
        self.is_launch() || matches!(self, Self::Wait(_) | Self::Hold | Self::Notify)
    }
}
