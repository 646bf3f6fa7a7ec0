//! Reading canaries: which bytes to read, and what their damage means.

use smallvec::SmallVec;

use crate::{
    Block, Buffer, BufferRef, Damage, DeviceId, Finding, Operation, Problem, Shadow, Site, Span,
    State, Work, Zone,
};

/// The claim of one thread on a block, which stays allocated until [`Shadow::inspected`].
#[derive(Clone, Debug)]
pub struct Inspection {
    pub buffer: BufferRef,
    pub user: Span,
    pub block: Block,
    /// In order of address.
    pub zones: SmallVec<[(Zone, Span); 3]>,
}

impl Shadow {
    /// The buffers, of one device or of all, that have a canary to verify.
    pub fn guarded(&self, device: Option<DeviceId>) -> Vec<BufferRef> {
        let chosen = |record: &Buffer| device.is_none_or(|device| device == record.device);
        let guarded = self
            .own()
            .filter(|(_, record)| chosen(record) && record.is_guarded());
        guarded.map(|(buffer, _)| buffer).collect()
    }

    /// Claims a block. `None` if it has no canary, is gone, or another thread is at it already.
    pub fn inspect(&mut self, buffer: BufferRef) -> Option<Inspection> {
        let free = |record: &&Buffer| !record.inspected && !self.is_inherited(record);
        let record = self
            .get(buffer)
            .filter(free)
            .filter(|record| record.is_guarded())?;
        let [front, back] = record.redzones(if record.armed { self.limits.redzone } else { 0 });
        let poisoned = if record.reported { 0 } else { record.poisoned };
        let freed = (Zone::Freed, Span::new(record.user.start, poisoned.into()));
        let filled =
            |&(zone, span): &(Zone, Span)| span.len > 0 && (record.armed || zone == Zone::Freed);
        let zones = [front, freed, back].into_iter().filter(filled).collect();
        Some(self.claim(buffer, zones))
    }

    /// Claims a buffer whose redzones have yet to be filled.
    pub fn inspect_unarmed(&mut self, buffer: BufferRef) -> Option<Inspection> {
        let due =
            |record: &&Buffer| matches!(record.state, State::Live | State::Held) && !record.armed;
        let record = self.get(buffer).filter(due).filter(|it| !it.inspected)?;
        let redzones = record.redzones(self.limits.redzone).into_iter();
        Some(self.claim(buffer, redzones.filter(|(_, span)| span.len > 0).collect()))
    }

    fn claim(&mut self, buffer: BufferRef, zones: SmallVec<[(Zone, Span); 3]>) -> Inspection {
        let record = &mut self[buffer];
        record.inspected = true;
        Inspection {
            buffer,
            user: record.user,
            block: record.as_block(),
            zones,
        }
    }

    pub fn inspected(&mut self, inspection: &Inspection) {
        if let Some(record) = self.get_mut(inspection.buffer) {
            record.inspected = false;
        }
    }

    /// So many bytes at the start of a freed buffer now hold the canary.
    pub fn poisoned(&mut self, buffer: BufferRef, len: u32) {
        if let Some(record) = self.get_mut(buffer) {
            record.poisoned = len;
        }
    }

    /// Describes damage to a buffer. `suspects` is all the work since its canary was last seen
    /// whole, where that is known, and `seen_at` the call that looked.
    pub fn written(
        &mut self,
        buffer: BufferRef,
        (zone, damage): (Zone, Damage),
        suspects: &[Work],
        seen_at: Option<Site>,
    ) -> Option<Finding> {
        let record = self.get_mut(buffer)?;
        record.class = None;
        let record = &self[buffer];
        let had_it =
            |work: &&Work| work.anywhere || work.uses.iter().any(|used| used.buffer == buffer);
        // Work that is still running may have done it too.
        let running = self
            .pending
            .work_of(Some(record.device))
            .filter(|_| !suspects.is_empty());
        let mut kernels: Vec<_> = running
            .chain(suspects.iter().rev())
            .filter(had_it)
            .filter(|work| work.kernel.is_some())
            .take(record.launches.len())
            .map(|work| Operation {
                buffers: Vec::new(),
                ..self.operation(work)
            })
            .collect();
        let certain = kernels.len() == 1;
        if kernels.is_empty() {
            kernels.extend(record.launches.iter().flatten().map(|launch| Operation {
                site: Site {
                    call: "",
                    stack: launch.stack,
                    thread: 0,
                },
                kernel: Some(self.kernel_name(launch.kernel)),
                buffers: Vec::new(),
            }));
        }
        // A freed buffer may be read back in a batch, during some unrelated call. Its
        // record names the free already.
        let site = if certain {
            Some(kernels[0].site)
        } else {
            seen_at.filter(|_| record.ended.is_none())
        };
        Some(Finding {
            address: damage.span.start,
            problem: Problem::Written {
                zone,
                damage,
                kernels,
                certain,
            },
            site,
            buffer: Some(record.describe()),
        })
    }
}

impl Buffer {
    fn is_guarded(&self) -> bool {
        matches!(self.state, State::Live | State::Held) && (self.armed || self.poisoned > 0)
    }
}
