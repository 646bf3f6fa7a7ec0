//! Pools of stream-ordered memory.

use devsan_shadow::Id;

use super::Dialect;
use super::abi::*;
use crate::checker::{PoolFigure, PoolTraits, output};
use crate::process::checker;
use crate::sys::{In, Out};

/// The pool that a GPU's allocations come from unless they name one.
pub fn current<S: Dialect>(ordinal: Ordinal) -> Option<Id> {
    // SAFETY: it only fills in a handle.
    let pool = output(|out| unsafe { (S::CALLS.device_pool)(out, ordinal) });
    pool.ok().map(|pool| S::API.id(pool))
}

pub fn create<S: Dialect>(
    out: Out<Handle>,
    properties: In<PoolProperties>,
    real: impl FnOnce() -> S,
) -> S {
    let traits = |properties: PoolProperties| PoolTraits {
        is_exact: properties.handle_types != 0 || properties.max_size != 0,
        is_on_host: (MEM_LOCATION_TYPE_HOST..=MEM_LOCATION_TYPE_HOST_NUMA_CURRENT)
            .contains(&properties.location_type),
        gpu: (properties.location_type == MEM_LOCATION_TYPE_DEVICE)
            .then_some(properties.location as u64),
    };
    real().on_success(|| {
        checker().note_pool(
            S::API.id(out.value()),
            properties.get().map(traits).unwrap_or_default(),
        )
    })
}

/// Makes a call that trims or destroys a pool, once that has its blocks back.
pub fn shrink<S: Dialect>(pool: Handle, real: impl FnOnce() -> S) -> S {
    checker().flush_pool(S::API.id(pool));
    real()
}

/// Each of these attributes takes 8 bytes.
fn figure_of(attribute: u32) -> Option<PoolFigure> {
    match attribute {
        MEMPOOL_ATTR_USED_MEM_CURRENT => Some(PoolFigure::Used),
        MEMPOOL_ATTR_USED_MEM_HIGH => Some(PoolFigure::MostUsed),
        MEMPOOL_ATTR_RESERVED_MEM_CURRENT => Some(PoolFigure::Reserved),
        MEMPOOL_ATTR_RESERVED_MEM_HIGH => Some(PoolFigure::MostReserved),
        _ => None,
    }
}

pub fn get_attribute<S: Dialect>(
    pool: Handle,
    attribute: u32,
    out: Out<u64>,
    real: impl FnOnce() -> S,
) -> S {
    let Some(figure) = figure_of(attribute) else {
        return real();
    };
    let threshold = || {
        // SAFETY: the program passes this pool to the runtime too.
        output(|out| unsafe {
            (S::CALLS.pool_attribute)(pool, MEMPOOL_ATTR_RELEASE_THRESHOLD, out)
        })
    };
    let ask = || real().result().map(|()| out.value());
    let corrected = checker().pool_figure(
        S::API.id(pool),
        figure,
        S::quietly(threshold).unwrap_or(0),
        ask,
    );
    S::of(corrected.map(|bytes| out.set(bytes)))
}

pub fn set_attribute<S: Dialect>(pool: Handle, attribute: u32, real: impl FnOnce() -> S) -> S {
    real().on_success(|| {
        if let Some(figure) = figure_of(attribute) {
            checker().reset_pool_figure(S::API.id(pool), figure);
        }
    })
}
