//! What every appended command goes through, and the commands that name no memory.

use devsan_shadow::{Marker, Step, Uses};

use super::abi::{Handle, Opaque, Ptr, Status};
use super::calls::calls;
use super::events::{self, zeEventHostSignal};
use super::lanes;
use super::objects::{self, Kind};
use crate::checker::{self, Code, Refused};
use crate::process::Call;

calls! { pub static CALLS, exported = true;
    Around fn zeCommandListAppendBarrier(list: Handle, signal: Handle, count: u32, waits: Ptr<Handle>) =
        |_, _, _| Append::new(list, Task::Nothing, signal, (count, waits));
    Around fn zeCommandListAppendMemoryRangesBarrier(
        list: Handle, ranges: u32, sizes: Opaque, starts: Opaque, signal: Handle, count: u32, waits: Ptr<Handle>,
    ) = |_, _, _| Append::new(list, Task::Nothing, signal, (count, waits));
    Around fn zeCommandListAppendSignalEvent(list: Handle, event: Handle) =
        |_, _, _| Append::new(list, Task::Nothing, event, NO_WAITS);
    Around fn zeCommandListAppendWaitOnEvents(list: Handle, count: u32, waits: Ptr<Handle>) =
        |_, _, _| Append::new(list, Task::Nothing, 0, (count, waits));
    Before fn zeCommandListAppendEventReset(list: Handle, event: Handle) = |_, pass, _| {
        events::distrust(event);
        pass()
    };
    Around fn zeCommandListAppendMemoryPrefetch(list: Handle, address: u64, length: u64) =
        |_, _, _| Append::new(list, Task::other(), 0, NO_WAITS);
}

type Steps = smallvec::SmallVec<[Step; 3]>;

pub const NO_WAITS: (u32, Ptr<Handle>) = (0, Ptr::NULL);

/// What a command does between its waits and its signal.
pub enum Task {
    Nothing,
    /// A copy or a fill. Its stack is captured only if it is going to be remembered.
    Transfer(Uses),
    Steps(Vec<Step>),
    /// It has been reported. The events among these steps must fire all the same.
    Refused(Vec<Step>),
}

impl Task {
    /// Work that takes time, and uses no buffer that devsan knows of.
    pub fn other() -> Self {
        Self::Transfer(Uses::new())
    }

    pub fn replay(call: &Call, lists: impl Iterator<Item = Handle> + Clone) -> Self {
        match lanes::replay(call, lists) {
            (steps, Ok(())) => Self::Steps(steps),
            (steps, Err(Refused)) => Self::Refused(steps),
        }
    }
}

impl From<Result<Uses, Refused>> for Task {
    #[inline]
    fn from(checked: Result<Uses, Refused>) -> Self {
        checked.map_or(Self::Refused(Vec::new()), Self::Transfer)
    }
}

/// A command that has been checked.
pub struct Append {
    list: Handle,
    task: Task,
    signal: Handle,
    waits: (u32, Ptr<Handle>),
}

impl Append {
    #[inline]
    pub fn new(
        list: Handle,
        task: impl Into<Task>,
        signal: Handle,
        waits: (u32, Ptr<Handle>),
    ) -> Self {
        Self {
            list,
            task: task.into(),
            signal,
            waits,
        }
    }

    pub fn is_refused(&self) -> bool {
        matches!(self.task, Task::Refused(_))
    }

    #[inline(always)]
    pub fn complete(self, call: &Call, real: impl FnOnce() -> Status) -> Status {
        if self.is_refused() {
            return self.refuse(call);
        }
        let status = real();
        self.note(call, status);
        status
    }

    /// After the real call has returned `status`.
    #[inline(always)]
    pub fn note(self, call: &Call, status: Status) {
        let Some(lane) = objects::lane(self.list) else {
            return;
        };
        let list = self.list;
        let alone = self.waits.0 == 0 && status.is_ok();
        match self.task {
            // It is over, and tells of no other work that is.
            Task::Transfer(_) if alone && lane.synchronous => {}
            // The call that programs make most.
            Task::Transfer(uses) if alone && self.signal == 0 && lane.kind == Kind::Regular => {
                checker::record(list, [checker::work(call, uses)]);
            }
            _ if lane.kind != Kind::Regular => {
                lanes::submitted(call, list, lane, status, self.steps(call))
            }
            _ if status.is_ok() => checker::record(list, self.steps(call)),
            _ => {}
        }
    }

    #[inline(never)]
    fn steps(self, call: &Call) -> Steps {
        let Self {
            task,
            signal,
            waits: (count, waits),
            ..
        } = self;
        let mut steps: Steps = waits
            .each(count)
            .map(|event| Step::Wait(Marker::Event(event)))
            .collect();
        match task {
            Task::Nothing => {}
            Task::Transfer(uses) => steps.push(checker::work(call, uses)),
            Task::Steps(own) | Task::Refused(own) => steps.extend(own),
        }
        if signal != 0 {
            steps.push(Step::Signal(Marker::Event(signal)));
        }
        steps
    }

    /// Leaves the command's place in the order of things, and nothing else of it.
    #[cold]
    fn refuse(self, call: &Call) -> Status {
        if objects::lane(self.list).is_some() {
            lanes::append_events(self.list, &self.steps(call));
        } else if objects::flag(self.signal).is_some() {
            // SAFETY: the list has gone with its context, but the event is known to exist.
            unsafe { zeEventHostSignal(self.signal) };
        }
        Status::INVALID_ARGUMENT
    }
}
