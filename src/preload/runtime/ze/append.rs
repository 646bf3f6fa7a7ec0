//! What every appended command goes through, and the commands that name no memory.

use std::sync::Arc;

use devsan_shadow::{Role, Span, Step, Uses};
use smallvec::{SmallVec, smallvec};

use super::abi::{Handle, Opaque, Status};
use super::calls::calls;
use super::event::{self, zeEventHostSignal};
use super::objects::{self, Kind};
use super::{API, checked, device, graph, stream};
use crate::checker::{Call, CheckedLaunch, Code, Refused, Steps};
use crate::process::checker;
use crate::sys::In;

calls! { pub static CALLS, exported = true;
    Around fn zeCommandListAppendBarrier(list: Handle, signal: Handle, count: u32, waits: In<Handle>) =
        // SAFETY: the program passes so many events. Likewise below.
        |_, _, _| Append::new(list, Task::Nothing, signal, unsafe { waits.array(count) });
    Around fn zeCommandListAppendMemoryRangesBarrier(
        list: Handle, ranges: u32, sizes: Opaque, starts: Opaque, signal: Handle, count: u32, waits: In<Handle>,
    ) =
        // SAFETY: as above.
        |_, _, _| Append::new(list, Task::Nothing, signal, unsafe { waits.array(count) });
    Around fn zeCommandListAppendSignalEvent(list: Handle, event: Handle) =
        |_, _, _| Append::new(list, Task::Nothing, event, &[]);
    Around fn zeCommandListAppendWaitOnEvents(list: Handle, count: u32, waits: In<Handle>) =
        // SAFETY: as above.
        |_, _, _| Append::new(list, Task::Nothing, 0, unsafe { waits.array(count) });
    Around fn zeCommandListAppendEventReset(list: Handle, handle: Handle) = |_, _, _| {
        event::distrust(handle);
        Append::new(list, Task::other(), 0, &[])
    };
    Around fn zeCommandListAppendSignalEventWithParameters(list: Handle, more: Opaque, event: Handle) =
        |_, _, _| Append::new(list, Task::Nothing, event, &[]);
    Around fn zeCommandListAppendWaitOnEventsWithParameters(list: Handle, more: Opaque, count: u32, waits: In<Handle>) =
        // SAFETY: as above.
        |_, _, _| Append::new(list, Task::Nothing, 0, unsafe { waits.array(count) });

    Around fn zeCommandListAppendMemoryPrefetch(list: Handle, address: u64, size: u64) =
        |call, _, _| Append::new(list, hint(call, address, size), 0, &[]);
    Around fn zeCommandListAppendMemAdvise(list: Handle, gpu: Handle, address: u64, size: u64, advice: u32) =
        |call, _, _| Append::new(list, hint(call, address, size), 0, &[]);

    Around fn zetCommandListAppendMetricMemoryBarrier(list: Handle) = |_, _, _| Append::new(list, Task::other(), 0, &[]);
    Around fn zetCommandListAppendMetricQueryBegin(list: Handle, query: Handle) =
        |_, _, _| Append::new(list, Task::other(), 0, &[]);
    Around fn zetCommandListAppendMetricQueryEnd(list: Handle, query: Handle, signal: Handle, count: u32, waits: In<Handle>) =
        // SAFETY: as above.
        |_, _, _| Append::new(list, Task::other(), signal, unsafe { waits.array(count) });
    Around fn zetCommandListAppendMetricStreamerMarker | zetCommandListAppendMarkerExp(list: Handle, of: Handle, value: u32) =
        |_, _, _| Append::new(list, Task::other(), 0, &[]);
}

fn hint(call: &Call, address: u64, size: u64) -> Result<Uses, Refused> {
    checker()
        .range(call, Span::new(address, size))
        .map(|()| Uses::new())
}

/// What a command does between its waits and its signal.
pub enum Task {
    Nothing,
    /// A copy or a fill. Its stack is captured only if it is going to be remembered.
    Transfer(Uses),
    Step(Step),
    /// The launch of a checked kernel, on an immediate list.
    Checked(Step, Arc<[CheckedLaunch]>),
    /// Those of recorded lists, which have been checked once already.
    Replay(Vec<Step>, Option<Arc<[CheckedLaunch]>>),
    /// It has been reported. The events among these steps must fire all the same.
    Refused(Vec<Step>),
}

impl Task {
    /// Work that takes time, and uses no buffer that devsan knows of.
    pub fn other() -> Self {
        Self::Transfer(Uses::new())
    }

    pub fn replay(call: &Call, lists: &[Handle]) -> Self {
        match graph::replay(call, lists) {
            (steps, Ok(())) => Self::Replay(steps.into_vec(), checked::lists::prepare(call, lists)),
            (steps, Err(Refused)) => Self::Refused(steps.into_vec()),
        }
    }
}

impl From<Step> for Task {
    fn from(step: Step) -> Self {
        Self::Step(step)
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
    waits: SmallVec<[Handle; 2]>,
    /// The context of a copy's source, unless that is the list's.
    pub source_context: Option<Handle>,
}

impl Append {
    #[inline(always)]
    pub fn new(list: Handle, task: impl Into<Task>, signal: Handle, waits: &[Handle]) -> Self {
        let waits = if waits.is_empty() {
            smallvec![]
        } else {
            waits.into()
        };
        Self {
            list,
            task: task.into(),
            signal,
            waits,
            source_context: None,
        }
    }

    pub fn is_refused(&self) -> bool {
        matches!(self.task, Task::Refused(_))
    }

    #[inline(always)]
    pub fn complete(self, call: &Call, real: impl FnOnce() -> Status) -> Status {
        let is_alone = self.waits.is_empty() && self.signal == 0 && !device::has_several_contexts();
        match self.task {
            // The call that programs make most.
            Task::Transfer(uses) if is_alone && objects::is_surely_regular(self.list) => {
                real().on_success(|| checker().record_transfer(call, API.id(self.list), uses))
            }
            task => Self { task, ..self }.complete_any(call, real),
        }
    }

    #[inline(never)]
    fn complete_any(self, call: &Call, real: impl FnOnce() -> Status) -> Status {
        let (list, _appending) = objects::begin_append(self.list).unzip();
        if let Some(list) = list.filter(|_| device::has_several_contexts()) {
            self.check_contexts(call, list.context);
        }
        // The copy has finished when the call returns, and it has waited for nothing else.
        if matches!(self.task, Task::Transfer(_))
            && self.waits.is_empty()
            && list.is_some_and(|it| it.synchronous)
        {
            return real().on_success(|| checker().copied(call));
        }
        let (handle, signal, is_refused) = (self.list, self.signal, self.is_refused());
        let launches = match &self.task {
            Task::Checked(_, launches) | Task::Replay(_, Some(launches)) => Some(launches.clone()),
            _ => None,
        };
        let steps = self.steps(call);
        match list {
            // All that is left of the command is its place in the order of things.
            Some(_) if is_refused => stream::append_events(handle, &steps),
            None if is_refused && objects::signaller(signal).is_some() => {
                // SAFETY: the list has gone with its context, but the event is known to exist.
                unsafe { zeEventHostSignal(signal) };
            }
            None if is_refused => {}
            None => return checker().submit(call, None, steps, real),
            Some(list) if list.kind != Kind::Regular => {
                return stream::submit(call, (handle, list), steps, launches, real);
            }
            Some(_) => return real().on_success(|| checker().record(API.id(handle), steps)),
        }
        call.refusal()
    }

    fn check_contexts(&self, call: &Call, own: Handle) {
        let context_for = |role| match self.source_context {
            Some(named) if role == Role::Source => Some(API.id(named)),
            // Intel's own tests copy into the other context with this call, and expect that to work.
            Some(_) => None,
            None => Some(API.id(own)),
        };
        let work = match &self.task {
            Task::Transfer(uses) => Some((&uses[..], None)),
            Task::Step(step) | Task::Checked(step, _) => {
                step.work().map(|work| (&work.uses[..], work.kernel))
            }
            Task::Nothing | Task::Replay(..) | Task::Refused(_) => None,
        };
        work.inspect(|&work| checker().check_contexts(call, work, context_for));
    }

    fn steps(self, call: &Call) -> Steps {
        let mut steps: Steps = self
            .waits
            .iter()
            .map(|&it| Step::Wait(event::marker(it)))
            .collect();
        match self.task {
            Task::Nothing => {}
            Task::Transfer(uses) => steps.push(call.work(uses)),
            Task::Step(step) | Task::Checked(step, _) => steps.push(step),
            Task::Replay(own, _) | Task::Refused(own) => steps.extend(own),
        }
        steps.extend((self.signal != 0).then(|| Step::Signal(event::marker(self.signal))));
        steps
    }
}
