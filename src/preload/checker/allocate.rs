//! Allocation: pad, record, arm.

use std::num::NonZeroU32;

use devsan_shadow::{Buffer, DeviceId, Family, Id, Memory, Origin, PAGE, Pattern, Placement, Span};

use super::backing::{Allocation, Placed};
use super::device::{Attached, whereabouts};
use super::{Call, Checker, Code, Counter, Stream};
use crate::options::CheckAt;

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
        let address = match call.caller.fails_allocation(call.site()) {
            true => Err(E::OUT_OF_MEMORY),
            false => self.allocate_buffer(call, request, &mut real),
        };
        address.inspect_err(|_| self.note_failed_allocation(call.site(), request.size))
    }

    fn allocate_buffer<E: Code>(
        &self,
        call: &Call,
        mut request: Request,
        real: &mut dyn FnMut(u64) -> Result<u64, E>,
    ) -> Result<u64, E> {
        let (site, device, size) = (call.site(), request.device, request.size);
        let mut state = self.state();
        self.age_failed_allocation(&mut state);
        let (attached, has_room) = (state.devices.get(&device).cloned(), state.shadow.has_room());
        let Some(attached) = attached.filter(|_| has_room) else {
            drop(state);
            if !has_room {
                self.warn("there are too many buffers to track; further ones are not checked");
            }
            return real(size);
        };
        let pool = request.pool.map(|handle| state.pool(handle));
        let stream = request
            .stream
            .map(|stream| state.timelines.identify(stream));
        drop(state);

        let is_exact = pool.is_some_and(|(_, traits)| traits.is_exact);
        request.pad &= !is_exact;
        if let Some((pool, _)) = pool.filter(|_| stream.is_some() && request.pad) {
            request.class = Some(pool.0);
        }
        let is_announced = request.memory == Memory::Device
            && attached.capabilities.announces_launches
            && self.is_trusted(attached.place);
        let mut template = Buffer::new(
            Span::default(),
            device,
            Origin::Allocated,
            request.family,
            site,
        )
        .in_scope(call.scope());
        (template.memory, template.migrates) = (request.memory, request.migrates);
        (template.pool, template.holdable) = (pool.map(|(pool, _)| pool), !is_exact);
        // Whoever sets `check_at` is hunting a writer, which may be one that no hook sees.
        template.exposed = !is_announced || self.check_at != CheckAt::Free;
        let allocation = Allocation {
            request,
            attached: &attached,
            stream: stream.map(|stream| stream.id),
            template,
        };
        let placed = match self.place_in_slot(&allocation) {
            Some(placed) => placed,
            None => (self.place_in_block(&allocation, real))
                .inspect_err(|&error| self.note_failure(error, Some((call, &request))))?,
        };

        let (address, _proof) = (placed.1.user.start, self.driver_still_works());
        let contents = self
            .fresh_pattern()
            .filter(|_| request.pad && self.has_canaries(&attached, request.memory));
        match stream {
            Some(stream) => self.initialize_in_order(call, &attached, placed, stream, contents),
            None => self.initialize(&attached, placed, contents),
        }
        Ok(address)
    }

    /// Writes the redzones of a new buffer, or leaves them for the next launch, and writes its `contents`.
    fn initialize(&self, attached: &Attached, (buffer, record): Placed, contents: Option<Pattern>) {
        let trial = || match record.migrates {
            true => attached.enter(|| attached.device.scratch())?,
            false => Some(record.redzones().last()?.1),
        };
        // SAFETY: the span is devsan's own, or in a block that the program has yet to be given.
        let keeps_canaries =
            || trial().is_some_and(|span| unsafe { self.passes_round_trip(attached, span) });
        let arms = !record.is_armed()
            && self.can_arm(attached, &record)
            && (record.memory == Memory::Host || keeps_canaries());
        if let Some(contents) = contents
            && self.has_canaries(attached, record.memory)
        {
            let memory = whereabouts(record.block, record.memory, record.migrates);
            // SAFETY: the block is allocated, and the program has yet to be given it.
            attached.enter(|| unsafe { self.fill_on(attached, memory, &[record.user], contents) });
        }
        let is_due_now = |&buffer: &_| arms && self.state().shadow.arm(buffer);
        self.write_canaries(buffer.filter(is_due_now).as_slice());
    }

    pub(super) fn can_arm(&self, attached: &Attached, record: &Buffer) -> bool {
        let is_padded = record.placement != Placement::PLAIN;
        if is_padded && attached.inherited && !self.is_exiting() {
            self.warn("redzones are not checked in a context that a forked process inherited");
        }
        is_padded && self.has_canaries(attached, record.memory)
    }
}
