//! The phases of a block, and the only code that changes one.

use super::ArenaId;
use crate::{Buffer, BufferRef, Origin, Shadow, StreamPoint};

/// Where a block is in its life. The [module](super) has a picture.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    Live,
    /// The program has freed it, but a graph may still use it, so it stays valid.
    KeptForGraph,
    /// One thread is checking its free, and moves it on.
    Freeing,
    /// Work that may use it has not been seen to finish. If none can be, this lasts until its
    /// context ends.
    AwaitingWork,
    /// It is poisoned, and no new buffer can have its address.
    Quarantined,
    /// One thread is verifying it on its way out of the quarantine, and moves it on.
    Evicting,
    /// It has been verified, and may serve another allocation.
    Cached,
    /// It has been verified, and goes back in the first call that can release it without a new wait.
    AwaitingRelease,
    /// One thread is giving it back, so the driver may hand out its address at any moment.
    Releasing,
    /// The driver has it back. Its record remains to explain stale pointers.
    Released,
    /// It was live when its context ended. Its record remains to explain stale pointers.
    Ended,
}

impl Phase {
    /// Whether the program may use the buffer.
    pub fn is_live(self) -> bool {
        matches!(self, Self::Live | Self::KeptForGraph)
    }

    /// Whether the block is freed, and withheld from its driver.
    pub fn is_held(self) -> bool {
        self.is_allocated() && !self.is_live()
    }

    /// Whether nothing else can be at the block's address.
    pub fn is_allocated(self) -> bool {
        !matches!(self, Self::Releasing | Self::Released | Self::Ended)
    }

    fn may_become(self, next: Self) -> bool {
        use Phase::*;
        match self {
            Live => matches!(next, Freeing | KeptForGraph),
            KeptForGraph => matches!(next, Live | Freeing),
            Freeing => matches!(next, AwaitingWork | Quarantined | Evicting | Releasing),
            AwaitingWork => matches!(next, Freeing | Evicting),
            Quarantined => matches!(next, Evicting),
            Evicting => matches!(next, Quarantined | Cached | AwaitingRelease),
            Cached => matches!(next, Evicting | AwaitingRelease),
            AwaitingRelease => matches!(next, Releasing),
            Releasing => matches!(next, Released | Live | AwaitingRelease),
            Released | Ended => false,
        }
    }
}

/// The part of a record that decides which lists it is on. Its fields are private so that the lists
/// cannot fall out of step with it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Life {
    phase: Phase,
    busy_until: Option<StreamPoint>,
    /// That of the buffer's device, once the record is in the map.
    arena: ArenaId,
}

impl Life {
    pub const NEW: Self = Self {
        phase: Phase::Live,
        busy_until: None,
        arena: 0,
    };

    /// The life of the next buffer in the same block.
    pub(super) fn renewed(self) -> Self {
        let phase = Phase::Live;
        Self { phase, ..self }
    }
}

impl Buffer {
    pub fn phase(&self) -> Phase {
        self.life.phase
    }

    pub(crate) fn arena(&self) -> ArenaId {
        self.life.arena
    }

    pub(crate) fn set_arena(&mut self, arena: ArenaId) {
        self.life.arena = arena;
    }

    /// Until a stream has reached this point, nothing but that stream may touch the block.
    pub fn busy_until(&self) -> Option<StreamPoint> {
        self.life.busy_until
    }
}

impl Shadow {
    #[track_caller]
    pub(super) fn set_phase(&mut self, buffer: BufferRef, next: Phase) {
        let phase = self[buffer].phase();
        assert!(phase.may_become(next), "{phase:?} cannot become {next:?}");
        self.enter_phase(buffer, next);
    }

    /// Ends a block together with its context, which may happen in any phase.
    pub(crate) fn end_with_context(&mut self, buffer: BufferRef) {
        match self[buffer].phase() {
            phase if phase.is_live() => self.enter_phase(buffer, Phase::Ended),
            phase if phase.is_held() => self.enter_phase(buffer, Phase::Released),
            _ => {}
        }
    }

    fn enter_phase(&mut self, buffer: BufferRef, next: Phase) {
        self.unlist(buffer);
        let record = &mut self[buffer];
        let last = std::mem::replace(&mut record.life.phase, next);
        let usable = record.usable();
        self.list(buffer);
        if last.is_live() != next.is_live() {
            self.index.set_open(buffer, usable);
        }
        // While the driver may still refuse the free, the mappings and chunks inside must stay.
        let is_revocable = |phase| matches!(phase, Phase::Freeing | Phase::Releasing);
        let may_live = |phase: Phase| phase.is_live() || is_revocable(phase);
        if may_live(last) && !may_live(next) {
            self.forget_contents(buffer);
        }
        if matches!(next, Phase::Released | Phase::Ended) {
            self.set_busy_until(buffer, None);
            // An array is remembered until its memory is handed out again, and would crowd out the rest.
            if self[buffer].origin != Origin::Array {
                self.add_to_history(buffer);
            }
        }
    }

    /// Whether the thread that put a block in `phase` still has it. Another thread may have ended its
    /// context meanwhile, or been given its address.
    #[track_caller]
    pub(super) fn is_still(&self, buffer: BufferRef, phase: Phase) -> bool {
        let found = self.get(buffer).map_or(Phase::Released, Buffer::phase);
        assert!(
            found == phase || found == Phase::Released,
            "{found:?} is not {phase:?}"
        );
        found == phase
    }

    pub(super) fn set_busy_until(&mut self, buffer: BufferRef, point: Option<StreamPoint>) {
        let Life {
            phase, busy_until, ..
        } = self[buffer].life;
        if busy_until == point {
            return;
        }
        self[buffer].life.busy_until = point;
        self.lists.move_busy(buffer, busy_until, point);
        if let (Phase::Cached | Phase::AwaitingRelease, Some(record)) =
            (phase, &self.buffers[buffer.entry as usize])
        {
            self.lists.arenas[usize::from(record.arena())]
                .cache
                .rekey(buffer, record);
        }
    }
}
