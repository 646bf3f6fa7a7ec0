//! Descriptors, by which hardware copies the tiles of a tensor. It keeps to the tensor as that is described, so it
//! is the description that has to fit the buffer.

use devsan_instrument::{Argument, Site};
use devsan_shadow::{Finding, Problem, Span};
use hashbrown::HashMap;

use super::CheckedLaunch;
use super::bounds::Bound;
use crate::checker::{Call, Checker};

/// Nothing ends a descriptor, and some programs make new ones for each launch.
const GENERATION: usize = 1 << 12;

/// Its bytes, which mean nothing to devsan.
pub type Descriptor = [u8; 128];

#[derive(Default)]
pub(super) struct Descriptors {
    recent: HashMap<Descriptor, Span>,
    older: HashMap<Descriptor, Span>,
}

/// Triton and CUTLASS clear this one bit after the driver has made a descriptor.
fn key(mut descriptor: Descriptor) -> Descriptor {
    descriptor[10] &= !0x20;
    descriptor
}

impl Checker {
    /// A runtime has made a descriptor for a tensor that has these bytes.
    pub fn note_descriptor(&self, descriptor: Descriptor, tensor: Span) {
        let Descriptors { recent, older } = &mut self.state().kernels.descriptors;
        if recent.len() >= GENERATION {
            *older = std::mem::take(recent);
        }
        recent.insert(key(descriptor), tensor);
    }

    pub fn tensor_of(&self, descriptor: Descriptor) -> Option<Span> {
        let Descriptors { recent, older } = &self.state().kernels.descriptors;
        recent
            .get(&key(descriptor))
            .or(older.get(&key(descriptor)))
            .copied()
    }

    pub(super) fn check_descriptors(&self, call: &Call, launch: &CheckedLaunch) {
        let described = &launch.kernel.loaded.checked.described;
        for (index, (argument, site)) in described.iter().enumerate() {
            let is_first = described[..index]
                .iter()
                .all(|earlier| earlier.0 != *argument);
            if let Some(finding) = is_first
                .then(|| self.check_descriptor(launch, *argument, site))
                .flatten()
            {
                self.report(call, finding);
            }
        }
    }

    fn check_descriptor(
        &self,
        launch: &CheckedLaunch,
        argument: Argument,
        site: &Site,
    ) -> Option<Finding> {
        let tensor = self.tensor_of(*launch.bytes(argument).first_chunk()?)?;
        let extent = launch.extent_of(&self.state().shadow, argument, tensor.start)?;
        (!extent.usable().covers(tensor)).then(|| {
            let access = launch.describe(site, tensor, &Bound::Buffer(Some(argument), extent));
            let problem = Problem::BadAccess(access.into());
            Finding {
                problem,
                address: tensor.start,
                site: None,
                buffer: Some(extent.described),
            }
        })
    }
}
