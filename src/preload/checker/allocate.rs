//! Allocation: pad, record, arm.

use std::num::NonZeroU32;
use std::sync::atomic::Ordering::Relaxed;

use devsan_shadow::{
    Buffer, DeviceId, Family, Id, Memory, Origin, PAGE, Pattern, Placement, Site, Span, SpareKey,
};

use super::device::{Attached, whereabouts};
use super::ordered::Order;
use super::{Call, Checker, Code, Counter, Stream};
use crate::options::CheckAt;

/// Drivers align a buffer of this size to a page of the GPU, and RDMA code rounds down to those.
const LARGE: u64 = 1 << 20;
const GPU_PAGE: u64 = 64 << 10;

#[derive(Clone, Copy)]
pub struct Request<'a> {
    pub device: DeviceId,
    pub memory: Memory,
    pub family: Family,
    pub size: u64,
    /// What the program asked for, or 0.
    pub align: u64,
    /// The alignment that the driver will give a padded block.
    pub granted: u64,
    /// `false` for memory whose base or size means something to others, such as exported memory.
    pub pad: bool,
    /// See [`Buffer::migrates`].
    pub migrates: bool,
    /// Set if a freed block of the same device, class and size may serve in place of a new one.
    /// The class must stand for every other argument of the call.
    pub class: Option<NonZeroU32>,
    /// Plain device memory, for which a mapping with guard pages can stand in.
    pub guardable: bool,
    /// For memory that does not exist until this stream gets to the allocation.
    pub stream: Option<&'a dyn Stream>,
    /// The runtime's pool that such memory comes from.
    pub pool: Option<Id>,
}

impl Request<'_> {
    pub fn new(device: DeviceId, memory: Memory, family: Family, size: u64) -> Self {
        Self {
            device,
            memory,
            family,
            size,
            align: 0,
            granted: PAGE,
            pad: true,
            migrates: false,
            class: None,
            guardable: false,
            stream: None,
            pool: None,
        }
    }
}

impl Checker {
    /// Returns the address for the program. `real` allocates so many bytes; it may be called several
    /// times, last with the size that the program asked for, so its errors are the program's own.
    pub fn allocate<E: Code>(
        &self,
        call: &Call,
        request: Request,
        mut real: impl FnMut(u64) -> Result<u64, E>,
    ) -> Result<u64, E> {
        self.sink.count(Counter::Allocations);
        if request.size == 0 {
            return real(0).inspect(|&address| self.state().empty_buffers.add(address));
        }
        if call.caller.fails_allocation(call.site()) {
            return Err(E::OUT_OF_MEMORY);
        }
        self.allocate_buffer(call, request, &mut real)
    }

    fn allocate_buffer<E: Code>(
        &self,
        call: &Call,
        mut request: Request,
        real: &mut dyn FnMut(u64) -> Result<u64, E>,
    ) -> Result<u64, E> {
        let (site, device, size) = (call.site(), request.device, request.size);
        let mut state = self.state();
        let (attached, has_room) = (state.devices.get(&device).cloned(), state.shadow.has_room());
        let Some(attached) = attached.filter(|_| has_room) else {
            drop(state);
            if !has_room {
                self.warn("there are too many buffers to track; further ones are not checked");
            }
            return real(size);
        };
        let pool = state.pools.traits(request.pool);
        request.pad &= !pool.is_exact;
        let order = request.stream.map(|stream| Order {
            stream,
            serial: state.ordered.serial(stream.lane()),
        });
        if let Some(handle) = request.pool.filter(|_| order.is_some() && request.pad) {
            request.class = Some(state.pools.class(handle));
        }
        let stream = order.map_or(0, |it| it.serial);
        let key = (request.class).map(|class| SpareKey {
            device,
            class,
            size,
            stream,
        });
        let spare = key.and_then(|key| state.shadow.take_spare(key));
        let behind = spare
            .as_ref()
            .filter(|_| order.is_some())
            .and_then(|&(old, _)| {
                state.pools.released(old);
                state.ordered.fences.remove(old)
            });
        drop(state);

        let mut buffer = match spare {
            Some((_, spare)) => spare.reuse(site),
            None => match self.guard(&attached, &request, (site, stream)) {
                Some(guarded) => guarded,
                None => self
                    .obtain(&request, site, real)
                    .inspect_err(|&error| self.failed(error, Some((call, &request))))?,
            },
        };
        self.count_if_guarded(&buffer);
        let is_announced = request.memory == Memory::Device
            && attached.device.announces_launches()
            && self.is_trusted(attached.place);
        // Whoever sets `check_at` is hunting a writer, which may be one that no hook sees.
        buffer.exposed = !is_announced || self.check_at != CheckAt::Free;
        buffer.migrates = request.migrates;
        buffer.holdable &= !pool.is_exact;
        let address = buffer.user.start;
        let buffer = buffer.in_scope(call.scope());
        match order {
            Some(order) => self.adopt_in_order(call, &attached, (buffer, behind), &request, order),
            None => self.adopt_at_once(&attached, buffer, request.pad),
        }
        Ok(address)
    }

    /// A new buffer and its block. This is where its placement is chosen: padded if at all possible.
    fn obtain<E: Code>(
        &self,
        &Request {
            device,
            memory,
            family,
            size,
            align,
            granted,
            pad,
            class,
            ..
        }: &Request,
        site: Site,
        real: &mut dyn FnMut(u64) -> Result<u64, E>,
    ) -> Result<Buffer, E> {
        let wanted = pad && self.padding.back > 0 && (align == 0 || align.is_power_of_two());
        let align = if size >= LARGE {
            align.max(GPU_PAGE)
        } else {
            align
        };
        let len = self
            .padding
            .block_size(size, align, granted)
            .filter(|_| wanted);
        let padded = len.and_then(|len| Some(Span::new(self.retrying(|| real(len)).ok()?, len)));
        let (block, (user, placement)) = match padded {
            Some(block) => (block, self.padding.place(block, size, align)),
            None => {
                let block = Span::new(self.retrying(|| real(size))?, size);
                if wanted {
                    self.warn("a buffer did not fit with its redzones, so writes around it are not checked");
                }
                (block, (block, Placement::PLAIN))
            }
        };
        let mut buffer = Buffer::new(user, device, Origin::Allocated, family, site);
        (buffer.block, buffer.placement, buffer.memory, buffer.class) =
            (block, placement, memory, class);
        Ok(buffer)
    }

    fn adopt_at_once(&self, attached: &Attached, record: Buffer, may_fill: bool) {
        let (memory, user) = (record.memory, record.user);
        let trial = || match record.migrates {
            true => attached.enter(|| attached.device.scratch())?,
            false => Some(record.redzones().last()?.1),
        };
        // SAFETY: the span is devsan's own, or in a block that the program has yet to be given.
        let keeps_canaries =
            || trial().is_some_and(|span| unsafe { self.passes_round_trip(attached, span) });
        let can_arm =
            self.can_arm(attached, &record) && (memory == Memory::Host || keeps_canaries());
        if may_fill && self.nan_fill.load(Relaxed) && self.has_canaries(attached, memory) {
            let memory = whereabouts(record.block, memory, record.migrates);
            // SAFETY: the block is allocated, and the program has yet to be given it.
            attached.enter(|| unsafe { self.fill_on(attached, memory, &[user], Pattern::NAN) });
        }
        let mut state = self.state();
        // The context may have ended meanwhile, and the block with it.
        if state.devices.contains_key(&attached.id)
            && let Some(buffer) = state.shadow.insert(record)
            && can_arm
            && state.shadow.arm(buffer)
        {
            drop(state);
            self.write_canaries(&[buffer]);
        }
    }

    pub(super) fn can_arm(&self, attached: &Attached, record: &Buffer) -> bool {
        let is_padded = record.placement != Placement::PLAIN;
        if is_padded && attached.inherited && !self.is_exiting() {
            self.warn("redzones are not checked in a context that a forked process inherited");
        }
        is_padded && self.has_canaries(attached, record.memory)
    }
}
