//! Pools of stream-ordered memory.

use devsan_shadow::{Id, Span};

use super::abi::*;
use super::{API, DRIVER};
use crate::checker::{Code, PoolFigure, PoolTraits, unless_refused};
use crate::process::checker;
use crate::process::hook::hooks;
use crate::sys::{In, Out};

hooks! { pub static HOOKS in DRIVER, exported = true;
    fn cuMemPoolCreate(out: Out<Handle>, properties: In<PoolProperties>) -> Status = |_, pass, _| pass().on_success(|| {
        checker().note_pool(id(out.value()), properties.get().map(PoolProperties::traits).unwrap_or_default());
    });
    fn cuMemPoolDestroy(pool: Handle) -> Status = |_, pass, _| {
        checker().drain_pool(id(pool), None);
        pass()
    };
    fn cuMemPoolTrimTo(pool: Handle, keep: u64) -> Status = |_, pass, _| {
        checker().drain_pool(id(pool), None);
        pass()
    };

    /// The attributes that are corrected take 8 bytes.
    fn cuMemPoolGetAttribute(pool: Handle, name: u32, out: Out<u64>) -> Status = |_, pass, _| {
        let correct = |figure| out.set(checker().pool_figure(id(pool), figure, out.value()));
        match name {
            MEMPOOL_ATTR_USED_MEM_CURRENT => pass().on_success(|| correct(PoolFigure::Used)),
            MEMPOOL_ATTR_USED_MEM_HIGH => pass().on_success(|| correct(PoolFigure::MostUsed)),
            MEMPOOL_ATTR_RESERVED_MEM_HIGH => pass().on_success(|| correct(PoolFigure::MostReserved)),
            MEMPOOL_ATTR_RESERVED_MEM_CURRENT => {
                if checker().is_pool_unused(id(pool)) {
                    checker().drain_pool(id(pool), None);
                }
                pass().on_success(|| correct(PoolFigure::Reserved))
            }
            _ => pass(),
        }
    };
    fn cuMemPoolSetAttribute(pool: Handle, name: u32, value: Pointer) -> Status = |_, pass, _| pass().on_success(|| {
        if name == MEMPOOL_ATTR_USED_MEM_HIGH {
            checker().reset_most_used(id(pool));
        }
    });

    fn cuMemPoolExportPointer(out: Pointer, address: Pointer) -> Status =
        |call, pass, _| unless_refused(checker().range(call, Span::new(address, 1)), pass);
}

pub fn id(pool: Handle) -> Id {
    API.id(pool as u64)
}

impl PoolProperties {
    fn traits(self) -> PoolTraits {
        PoolTraits {
            is_exact: self.handle_types != 0 || self.max_size != 0,
            is_on_host: (MEM_LOCATION_TYPE_HOST..=MEM_LOCATION_TYPE_HOST_NUMA_CURRENT)
                .contains(&self.location_type),
            gpu: (self.location_type == MEM_LOCATION_TYPE_DEVICE).then_some(self.location as u64),
        }
    }
}
