//! One life of ROCr, from the first `hsa_init` to the last `hsa_shut_down`. No handle outlives it.

use std::num::NonZeroU32;
use std::sync::{Arc, OnceLock};

use devsan_shadow::{DeviceId, Heap, Memory};

use super::abi::*;
use super::channel::HostMemory;
use super::device::Agent;
use super::guard::Mapper;
use super::transfer::Transfers;
use super::{API, driver, event, guarded, launch, memory, module, sharing};
use crate::checker::{Call, Device};
use crate::process::checker;
use crate::sys::Lock;

static CURRENT: Lock<Option<Arc<Session>>> = Lock::new(None);

#[derive(Clone, Copy)]
pub struct Pool {
    handle: Handle,
    pub owner: Handle,
    pub memory: Memory,
    /// Differs from every other pool's.
    pub number: NonZeroU32,
}

pub struct Session {
    process: u32,
    host: HostMemory,
    gpus: Vec<Handle>,
    mappers: Vec<Arc<Mapper>>,
    /// Of CPUs and GPUs. A region has the handle of its pool.
    pools: Vec<Pool>,
    size_granule: OnceLock<u64>,
    /// A GPU can use no host memory but what is locked for it.
    pub needs_locks: bool,
    pub transfers: Arc<Transfers>,
}

/// HSA has no contexts, so all of it is one.
const CONTEXT: u64 = 0;

pub fn current() -> Option<Arc<Session>> {
    CURRENT.lock().clone()
}

pub fn begin() {
    let session = Session::survey().map(Arc::new);
    *CURRENT.lock() = session;
}

/// Does nothing the second time.
pub fn end(call: &Call) {
    let Some(session) = CURRENT.lock().take() else {
        return;
    };
    checker().shut_down(call, API.id(CONTEXT));
    if session.process == std::process::id() {
        session.transfers.close();
    }
    guarded::forget_all();
    module::forget_all();
    sharing::forget_all();
    launch::forget_all();
    event::forget_all();
}

impl Session {
    fn survey() -> Option<Self> {
        let (mut gpus, mut pools) = (Vec::new(), Vec::new());
        for (owner, kind) in driver::agents() {
            let memory = match kind {
                DEVICE_TYPE_CPU => Memory::Host,
                DEVICE_TYPE_GPU => Memory::Device,
                _ => continue,
            };
            gpus.extend((memory == Memory::Device).then_some(owner));
            for handle in driver::pools(owner) {
                let number = NonZeroU32::MIN.saturating_add(pools.len() as u32);
                pools.push(Pool {
                    handle,
                    owner,
                    memory,
                    number,
                });
            }
        }
        let host = pools.iter().find(|pool| pool.memory == Memory::Host)?;
        let host = HostMemory {
            cpu: host.owner,
            pool: host.handle,
        };
        Some(Self {
            process: std::process::id(),
            host,
            needs_locks: !gpus.iter().any(|&gpu| driver::reaches_all_host_memory(gpu)),
            mappers: gpus.iter().map(|&gpu| Arc::new(Mapper::new(gpu))).collect(),
            gpus,
            pools,
            size_granule: OnceLock::new(),
            transfers: Arc::new(Transfers::new(host)),
        })
    }

    pub fn pool(&self, handle: Handle) -> Option<Pool> {
        self.pools
            .iter()
            .copied()
            .find(|pool| pool.handle == handle)
    }

    pub fn agent(&self, handle: Handle) -> Arc<dyn Device> {
        let transfers = self.transfers.clone();
        let mapper = self.mapper(handle);
        Arc::new(Agent {
            handle,
            transfers,
            mapper,
        })
    }

    pub fn mapper(&self, gpu: Handle) -> Option<Arc<Mapper>> {
        self.mappers.iter().find(|it| it.gpu == gpu).cloned()
    }

    /// Host memory that every GPU can reach.
    pub fn pin(&self, size: u64) -> Result<Pointer, Status> {
        self.host.allocate(size, &self.gpus)
    }

    pub fn device(&self, agent: Handle) -> DeviceId {
        API.attach(Some(CONTEXT), agent, Heap::Main, || self.agent(agent))
    }

    /// The device of memory and work that belong to no one GPU.
    pub fn host_device(&self) -> DeviceId {
        self.device(self.host.cpu)
    }

    /// The device of the first of `agents` that is a GPU.
    pub fn device_among(&self, agents: &[Handle]) -> DeviceId {
        let gpu = agents.iter().find(|agent| self.gpus.contains(agent));
        self.device(gpu.copied().unwrap_or(self.host.cpu))
    }

    /// What this ROCr rounds sizes up to when it is asked about them: older ones give whole pages.
    pub fn size_granule(&self) -> u64 {
        *self.size_granule.get_or_init(|| {
            let sample = self.host.allocate(1, &[]).ok();
            let seen = sample.and_then(driver::allocation_at);
            if let Some(sample) = sample {
                memory::release(sample);
            }
            seen.map_or(1, |span| span.len)
        })
    }
}
