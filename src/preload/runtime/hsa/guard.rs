//! HSA's side of [`VirtualMemory`], from ROCr 6 on.

use std::sync::OnceLock;

use devsan_shadow::Span;

use super::abi::*;
use super::virtual_memory::*;
use super::{ROCR, driver, gaps, memory, query};
use crate::checker::{Code, Paging, VirtualMemory, output};
use crate::sys::library::imports;
use crate::sys::{In, Out};

imports! { in ROCR;
    fn hsa_amd_memory_pool_get_info(pool: Handle, attribute: u32, value: Out<u64>) -> Status;
    fn hsa_amd_agent_memory_pool_get_info(agent: Handle, pool: Handle, attribute: u32, value: Out<u32>) -> Status;
    fn hsa_amd_vmem_set_access(start: Pointer, size: u64, access: &Access, count: usize) -> Status;
}

/// `hsa_amd_memory_type_t` for memory that is not pinned.
const MEMORY_TYPE_NONE: u32 = 0;

pub struct Mapper {
    pub gpu: Handle,
    heap: OnceLock<Option<Heap>>,
    sample: OnceLock<Result<Pointer, Status>>,
}

/// A GPU's ordinary, coarse-grained memory.
struct Heap {
    pool: Handle,
    paging: Paging,
    /// The GPUs that can be given access, its own among them.
    gpus: Vec<Handle>,
    /// With a large PCI BAR, the host can use this memory without asking.
    cpu: Option<Handle>,
}

impl Heap {
    fn survey(gpu: Handle) -> Option<Self> {
        let number = |pool, name| {
            // SAFETY: no attribute below is wider than this, and narrower ones fill its low end.
            output(|out| unsafe { hsa_amd_memory_pool_get_info(pool, name, out) }).ok()
        };
        let is_ordinary = |&pool: &Handle| {
            number(pool, AMD_MEMORY_POOL_INFO_RUNTIME_ALLOC_ALLOWED) == Some(1)
                && number(pool, AMD_MEMORY_POOL_INFO_GLOBAL_FLAGS)
                    == Some(AMD_MEMORY_POOL_GLOBAL_FLAG_COARSE_GRAINED)
        };
        let pool = driver::pools(gpu).into_iter().find(is_ordinary)?;
        let reaches = |agent| {
            // SAFETY: the attribute is 32 bits wide.
            let access = output(|out| unsafe {
                hsa_amd_agent_memory_pool_get_info(
                    agent,
                    pool,
                    AMD_AGENT_MEMORY_POOL_INFO_ACCESS,
                    out,
                )
            });
            access.is_ok_and(|access| access != AMD_MEMORY_POOL_ACCESS_NEVER_ALLOWED)
        };
        let users = |wanted| {
            driver::agents().filter_map(move |(agent, kind)| {
                (kind == wanted && reaches(agent)).then_some(agent)
            })
        };
        Some(Self {
            pool,
            paging: Paging {
                granule: number(pool, AMD_MEMORY_POOL_INFO_RUNTIME_ALLOC_GRANULE)
                    .filter(|granule| granule.is_power_of_two())?,
                align: number(pool, AMD_MEMORY_POOL_INFO_RUNTIME_ALLOC_ALIGNMENT)?,
                total: number(pool, AMD_MEMORY_POOL_INFO_SIZE)?,
            },
            gpus: users(DEVICE_TYPE_GPU).collect(),
            cpu: users(DEVICE_TYPE_CPU).next(),
        })
    }

    fn users(&self) -> impl Iterator<Item = Handle> {
        self.gpus.iter().copied().chain(self.cpu)
    }
}

fn open(span: Span, agent: Handle) -> Result<(), Status> {
    let access = Access {
        permissions: ACCESS_PERMISSION_RW,
        agent,
    };
    // SAFETY: the span is a mapping of devsan's, and there is one description.
    unsafe { hsa_amd_vmem_set_access(span.start, span.len, &access, 1) }.result()
}

fn free_addresses(span: Span) {
    // SAFETY: the reservation is devsan's, and has no mapping.
    unsafe { hsa_amd_vmem_address_free(span.start, span.len) };
}

impl Mapper {
    pub fn new(gpu: Handle) -> Self {
        Self {
            gpu,
            heap: OnceLock::new(),
            sample: OnceLock::new(),
        }
    }

    fn heap(&self) -> Option<&Heap> {
        self.heap.get_or_init(|| Heap::survey(self.gpu)).as_ref()
    }

    pub fn total_memory(&self) -> Option<u64> {
        Some(self.heap()?.paging.total)
    }

    /// Whether mappings are made of this pool's memory.
    pub fn serves(&self, pool: Handle) -> bool {
        self.heap().is_some_and(|heap| heap.pool == pool)
    }

    /// Lets the host use a mapping of this GPU's memory, if it can use an ordinary buffer.
    pub fn open_to_host(&self, span: Span) -> Result<(), Status> {
        self.heap()
            .and_then(|heap| heap.cpu)
            .map_or(Ok(()), |cpu| open(span, cpu))
    }

    /// An ordinary buffer that is open to the same agents as a mapping, for ROCr to describe.
    pub fn sample(&self) -> Result<Pointer, Status> {
        *self.sample.get_or_init(|| {
            let heap = self.heap().ok_or(STATUS_ERROR)?;
            let users: Vec<_> = heap.users().collect();
            // SAFETY: the pool and the agents are this session's, and the list has that length.
            unsafe {
                let sample =
                    output(|out| memory::hsa_amd_memory_pool_allocate(heap.pool, 1, 0, out))?;
                query::hsa_amd_agents_allow_access(
                    users.len() as u32,
                    In::from_raw(users.as_ptr()),
                    0,
                    sample,
                )
                .result()?;
                Ok(sample)
            }
        })
    }

    fn back(&self, span: Span) -> Result<Handle, Status> {
        let heap = self.heap().ok_or(STATUS_ERROR)?;
        // SAFETY: the pool is this session's, and the span is a reservation of devsan's.
        unsafe {
            let handle = output(|out| {
                hsa_amd_vmem_handle_create(heap.pool, span.len, MEMORY_TYPE_NONE, 0, out)
            })?;
            let opened = hsa_amd_vmem_map(span.start, span.len, 0, handle, 0)
                .result()
                .and_then(|()| {
                    let opened = heap.users().try_for_each(|agent| open(span, agent));
                    opened.inspect_err(|_| _ = hsa_amd_vmem_unmap(span.start, span.len))
                });
            opened.inspect_err(|_| _ = hsa_amd_vmem_handle_release(handle))?;
            Ok(handle)
        }
    }
}

impl VirtualMemory for Mapper {
    fn paging(&self, _size: u64) -> Option<Paging> {
        Some(self.heap().filter(|_| driver::can_map())?.paging)
    }

    fn obstacle(&self) -> Option<&'static str> {
        None
    }

    fn reserve(&self, len: u64) -> Option<u64> {
        gaps::reserve(len)
    }

    fn unreserve(&self, reservation: Span) {
        gaps::unreserve(reservation);
    }

    fn map(&self, span: Span) -> Option<u64> {
        // The program may fill the device before it first asks about a buffer.
        self.sample().ok()?;
        let _exclusive = gaps::exclusive();
        let take = || {
            // SAFETY: ROCr takes the addresses only if they are free.
            output(|out| unsafe { hsa_amd_vmem_address_reserve(out, span.len, span.start, 0) }).ok()
        };
        gaps::hand_over(span, take, free_addresses)?;
        self.back(span).inspect_err(|_| free_addresses(span)).ok()
    }

    fn unmap(&self, span: Span, handle: u64) {
        let _exclusive = gaps::exclusive();
        // SAFETY: both are from `map`, and nothing uses them.
        unsafe {
            hsa_amd_vmem_unmap(span.start, span.len);
            hsa_amd_vmem_handle_release(handle);
        }
        gaps::take_back(span, free_addresses);
    }

    fn is_stalled(&self) -> bool {
        false
    }
}
