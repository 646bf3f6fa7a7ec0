//! Mapping a GPU's memory at reserved addresses, for guard pages.

use devsan_shadow::Span;

use super::Dialect;
use super::abi::*;
use crate::checker::{Paging, output};

/// What the documentation of `cudaMalloc` promises, and programs for HIP count on too.
const PROMISED_ALIGNMENT: u64 = 256;

fn properties(ordinal: Ordinal) -> AllocationProperties {
    AllocationProperties {
        kind: MEM_ALLOCATION_TYPE_PINNED,
        location_type: MEM_LOCATION_TYPE_DEVICE,
        location: ordinal,
        ..AllocationProperties::default()
    }
}

pub fn total_memory<S: Dialect>(ordinal: Ordinal) -> Option<u64> {
    // SAFETY: it only fills in an integer.
    S::quietly(|| output(|out| unsafe { (S::CALLS.device_total_memory)(out, ordinal) })).ok()
}

pub fn paging<S: Dialect>(ordinal: Ordinal) -> Option<Paging> {
    // SAFETY: it only fills in an integer.
    let granule = output(|out| unsafe {
        (S::CALLS.granularity)(out, &properties(ordinal), MEM_ALLOC_GRANULARITY_MINIMUM)
    });
    Some(Paging {
        granule: granule.ok().filter(|granule| granule.is_power_of_two())?,
        align: PROMISED_ALIGNMENT,
        total: total_memory::<S>(ordinal)?,
    })
}

/// Whether every GPU can reach the memory of this one, and this one theirs.
pub fn has_only_peers<S: Dialect>(ordinal: Ordinal) -> bool {
    // SAFETY: each call only fills in an integer.
    unsafe {
        let reaches = |gpu, peer| output(|out| (S::CALLS.can_access_peer)(out, gpu, peer)) == Ok(1);
        let is_peer = |gpu| gpu == ordinal || (reaches(gpu, ordinal) && reaches(ordinal, gpu));
        output(|out| (S::CALLS.device_count)(out)).is_ok_and(|count| (0..count).all(is_peer))
    }
}

/// Puts new memory at `span`, open to this GPU and to every peer that the program could open a
/// buffer to. `open_to_host` comes before those. Returns the handle of the memory.
///
/// # Safety
/// The span must be reserved by devsan, and have no mapping.
pub unsafe fn map<S: Dialect>(
    ordinal: Ordinal,
    span: Span,
    open_to_host: impl FnOnce() -> Result<(), S>,
) -> Result<Handle, S> {
    let (properties, calls) = (properties(ordinal), S::CALLS);
    // SAFETY: the caller's promise, and the pointers are to locals.
    unsafe {
        let open_to = |location| {
            let (location_type, flags) =
                (MEM_LOCATION_TYPE_DEVICE, MEM_ACCESS_FLAGS_PROT_READWRITE);
            (calls.set_access)(
                span.start,
                span.len,
                &Access {
                    location_type,
                    location,
                    flags,
                },
                1,
            )
            .result()
        };
        let is_user = |&gpu: &Ordinal| {
            gpu == ordinal || output(|out| (calls.can_access_peer)(out, gpu, ordinal)) == Ok(1)
        };
        let open = || {
            (0..output(|out| (calls.device_count)(out))?)
                .filter(is_user)
                .try_for_each(open_to)
        };

        let handle = output(|out| {
            (calls.create_memory)(out, span.len, &raw const properties as Pointer, 0)
        })?;
        let mapped = (calls.map)(span.start, span.len, 0, handle, 0).result();
        mapped.inspect_err(|_| _ = (calls.release_memory)(handle))?;
        open_to_host()
            .and_then(|()| open())
            .inspect_err(|_| unmap::<S>(span, handle))?;
        Ok(handle)
    }
}

/// # Safety
/// Both must be from [`map`], and no work may be using them.
pub unsafe fn unmap<S: Dialect>(span: Span, handle: Handle) {
    // SAFETY: the caller's promise.
    unsafe {
        (S::CALLS.unmap)(span.start, span.len);
        (S::CALLS.release_memory)(handle);
    }
}
