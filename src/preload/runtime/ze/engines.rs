//! The engine that devsan's own transfers run on.
//!
//! Queues share the hardware's engines, so devsan's can end up behind one of the program's that is
//! busy, or waits for the host. Of several copy engines it takes the last, which programs use least.
//! A lone copy engine is the program's too, as drivers move copies there. Then devsan also has a
//! queue on a compute engine, and takes whichever lets an empty list through first.

use std::time::{Duration, Instant};

use super::abi::{self, Group, Handle, ListDesc, QueueDesc, Status, Tagged};
use super::copy::zeCommandListAppendMemoryCopy;
use super::device::zeDeviceGetCommandQueueGroupProperties;
use super::graph::zeCommandQueueExecuteCommandLists;
use super::stream::{
    zeCommandListClose, zeCommandListCreate, zeCommandListDestroy, zeCommandListReset,
    zeCommandQueueCreate, zeCommandQueueDestroy, zeCommandQueueSynchronize,
};
use crate::checker::{Code, output};
use crate::sys::{In, Out};

pub const TRANSFER_TIMEOUT: Duration = Duration::from_secs(1);
/// How long one engine is given before the other is tried as well.
const HEAD_START: Duration = Duration::from_micros(500);

/// A queue and a list of devsan's own, which are valid until [`Engines::close`].
#[derive(Clone, Copy)]
pub struct Engine {
    queue: Handle,
    list: Handle,
}

impl Engine {
    fn open(context: Handle, gpu: Handle, (ordinal, index): (u32, u32)) -> Result<Self, Status> {
        let desc = QueueDesc {
            ordinal,
            index,
            flags: 0,
            mode: abi::ASYNCHRONOUS,
            priority: 0,
        };
        let desc = Tagged::new(abi::QUEUE_DESC, desc);
        // SAFETY: the context is running, and the queue is new.
        unsafe {
            let queue = output(|out| zeCommandQueueCreate(context, gpu, In::to(&desc), out))?;
            let list = new_list(context, gpu, ordinal)
                .inspect_err(|_| _ = zeCommandQueueDestroy(queue))?;
            Ok(Self { queue, list })
        }
    }

    /// Each copy is a destination, a source and a size.
    ///
    /// # Safety
    /// The queue must be idle, and both sides of each copy stay allocated until it is again.
    pub unsafe fn start(
        self,
        copies: impl IntoIterator<Item = (u64, u64, u64)>,
    ) -> Result<(), Status> {
        let Self { queue, list } = self;
        // SAFETY: the caller's promise.
        unsafe {
            zeCommandListReset(list).result()?;
            for (to, from, size) in copies {
                zeCommandListAppendMemoryCopy(list, to, from, size, 0, 0, In::NULL).result()?;
            }
            zeCommandListClose(list).result()?;
            zeCommandQueueExecuteCommandLists(queue, 1, In::to(&list), 0).result()
        }
    }

    pub fn wait(self, timeout: Duration) -> Status {
        // SAFETY: the queue is valid.
        unsafe { zeCommandQueueSynchronize(self.queue, timeout.as_nanos() as u64) }
    }
}

/// In order of preference, each with the time at which it was sent a probe that is still out.
pub struct Engines(Vec<(Engine, Option<Instant>)>);

impl Engines {
    pub fn open(context: Handle, gpu: Handle) -> Result<Self, Status> {
        let mut engines = Self(Vec::new());
        for place in candidates(&groups(gpu)?) {
            match Engine::open(context, gpu, place) {
                Ok(engine) => engines.0.push((engine, None)),
                Err(status) if engines.0.is_empty() => return Err(status),
                Err(_) => {}
            }
        }
        Some(engines)
            .filter(|engines| !engines.0.is_empty())
            .ok_or(Status(abi::UNSUPPORTED_FEATURE))
    }

    /// One with a probe that is held up is left to the end of the context.
    pub fn close(self) {
        let is_idle = |engine: &(Engine, Option<_>)| {
            engine.1.is_none() || engine.0.wait(Duration::ZERO).is_ok()
        };
        for (Engine { queue, list }, _) in self.0.into_iter().filter(is_idle) {
            // SAFETY: both are devsan's own, and idle.
            unsafe {
                zeCommandListDestroy(list);
                zeCommandQueueDestroy(queue);
            }
        }
    }

    /// An engine whose queue is idle. No transfer may be outstanding.
    pub fn pick(&mut self) -> Result<Engine, Status> {
        if let [(only, _)] = self.0[..] {
            return Ok(only);
        }
        // An old probe that has come through says nothing of what the program has submitted since.
        for (engine, probed) in &mut self.0 {
            probed.take_if(|_| engine.wait(Duration::ZERO).is_ok());
        }
        while !self.0.iter().all(|engine| {
            engine
                .1
                .is_some_and(|sent| sent.elapsed() > TRANSFER_TIMEOUT)
        }) {
            for (engine, probed) in &mut self.0 {
                if probed.is_none() {
                    // SAFETY: the queue is idle, and there is no copy.
                    unsafe { engine.start([]) }?;
                    *probed = Some(Instant::now());
                }
                match engine.wait(HEAD_START) {
                    Status(abi::NOT_READY) => {}
                    status => {
                        return status
                            .result()
                            .map(|()| *engine)
                            .inspect(|_| *probed = None);
                    }
                }
            }
        }
        Err(Status(abi::NOT_READY))
    }
}

/// A regular list of devsan's own.
pub fn new_list(context: Handle, gpu: Handle, ordinal: u32) -> Result<Handle, Status> {
    let desc = Tagged::new(abi::LIST_DESC, ListDesc { ordinal, flags: 0 });
    // SAFETY: callers name a running context.
    output(|out| unsafe { zeCommandListCreate(context, gpu, In::to(&desc), out) })
}

fn groups(gpu: Handle) -> Result<Vec<Tagged<Group>>, Status> {
    let blank = Tagged::new(
        abi::GROUP_PROPERTIES,
        Group {
            flags: 0,
            max_pattern: 0,
            engines: 0,
        },
    );
    let ask = |count: &mut u32, groups: Out<Tagged<Group>>| {
        // SAFETY: `groups` is null, or has room for `count`.
        unsafe { zeDeviceGetCommandQueueGroupProperties(gpu, Out::to(count), groups) }.result()
    };
    let mut count = 0;
    ask(&mut count, Out::NULL)?;
    let mut groups = vec![blank; count as usize];
    ask(&mut count, Out::to_all(&mut groups))?;
    Ok(groups)
}

/// The ordinal and index of each engine to use.
fn candidates(groups: &[Tagged<Group>]) -> impl Iterator<Item = (u32, u32)> + use<> {
    let engines_with = |flags: u32| {
        let kind = move |group: &Tagged<Group>| group.fields.flags & (abi::GROUP_COMPUTES | flags);
        let groups = (0..)
            .zip(groups)
            .filter(move |(_, group)| kind(group) == flags);
        groups.flat_map(|(ordinal, group)| {
            (0..group.fields.engines).map(move |index| (ordinal, index))
        })
    };
    let compute = engines_with(abi::GROUP_COMPUTES).last();
    let is_needed = engines_with(abi::GROUP_COPIES).count() < 2;
    engines_with(abi::GROUP_COPIES)
        .last()
        .into_iter()
        .chain(compute.filter(|_| is_needed))
}
