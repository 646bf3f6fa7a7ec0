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
            return self.refuse();
        }
        let status = real();
        self.note(call, status);
        status
    }

    /// After the real call has returned `status`.
    #[inline(always)]
    pub fn note(self, call: &Call, status: Status) {
        let Self {
            list,
            task,
            signal,
            waits: (count, waits),
        } = self;
        let Some(lane) = objects::lane(list) else {
            return;
        };
        let (transfer, rest) = match task {
            // It is over, and tells of no other work that is.
            Task::Transfer(_) if lane.synchronous && count == 0 && status.is_ok() => {
                (None, Vec::new())
            }
            Task::Transfer(uses) => (Some(checker::work(call, uses)), Vec::new()),
            Task::Steps(steps) => (None, steps),
            Task::Nothing | Task::Refused(_) => (None, Vec::new()),
        };
        let waits = waits
            .each(count)
            .map(|event| Step::Wait(Marker::Event(event)));
        let signal = (signal != 0).then_some(Step::Signal(Marker::Event(signal)));
        if lane.kind != Kind::Regular {
            if count > 0 || transfer.is_some() || !rest.is_empty() || !lane.synchronous {
                lanes::submitted(
                    call,
                    list,
                    lane,
                    status,
                    waits.chain(transfer).chain(rest).chain(signal),
                );
            }
        } else if status.is_ok() {
            checker::record(list, waits.chain(transfer).chain(rest).chain(signal));
        }
    }

    /// Leaves the command's place in the order of things, and nothing else of it.
    #[cold]
    fn refuse(self) -> Status {
        let Self {
            list,
            task,
            signal,
            waits: (count, waits),
        } = self;
        if objects::lane(list).is_some() {
            let waits = waits
                .each(count)
                .map(|event| Step::Wait(Marker::Event(event)));
            let mut steps: Vec<_> = waits.collect();
            if let Task::Refused(inner) = task {
                steps.extend(inner);
            }
            steps.extend((signal != 0).then_some(Step::Signal(Marker::Event(signal))));
            lanes::append_events(list, &steps);
        } else if objects::flag(signal).is_some() {
            // SAFETY: the list has gone with its context, but the event is known to exist.
            unsafe { zeEventHostSignal(signal) };
        }
        Status::INVALID_ARGUMENT
    }
}
