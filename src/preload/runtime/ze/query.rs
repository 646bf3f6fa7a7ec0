//! Questions about an address.

use devsan_shadow::Span;

use super::abi::{self, Desc, Handle, KernelAllocation, Opaque, Status, Tagged};
use super::calls::calls;
use super::sharing;
use crate::checker::{Code, View};
use crate::process::checker;
use crate::sys::Out;

calls! { pub static CALLS, exported = true;
    Twice fn zeMemGetAddressRange(context: Handle, address: u64, base: Out<u64>, size: Out<u64>) =
        |_, _, next| checker().query(address, |at| next(context, at, base, size), |buffer| {
            base.set(buffer.start);
            size.set(buffer.len);
        });
    /// With an extension chained to the properties, this exports the buffer.
    Twice fn zeMemGetAllocProperties(context: Handle, address: u64, properties: Desc<()>, gpu: Opaque) = |_, _, next| {
        let view = checker().view(address);
        view.query(address, |at| next(context, at, properties, gpu), drop).on_success(|| {
            if let (View::Buffer(buffer), Some(fd)) = (view, properties.chained_fd(abi::EXPORT_FD)) {
                sharing::export_fd(&buffer, fd);
            }
        })
    };
    After fn zeKernelGetAllocationPropertiesExp(kernel: Handle, count: Out<u32>, out: Out<Tagged<KernelAllocation>>) =
        |_, pass, _| pass().on_success(|| for index in 0..count.value() as usize {
            // SAFETY: the driver has just filled in so many.
            hide_padding(unsafe { out.at(index) });
        });
}

fn hide_padding(place: Out<Tagged<KernelAllocation>>) -> Option<()> {
    let mut properties = place.get()?;
    let buffer = checker()
        .lookup(properties.fields.base)
        .filter(|it| it.is_padded())?;
    (properties.fields.base, properties.fields.size) = (buffer.user.start, buffer.user.len);
    place.set(properties);
    Some(())
}

pub fn allocation_at(context: Handle, address: u64) -> Option<Span> {
    let Span { mut start, mut len } = Span::default();
    // SAFETY: callers name a running context.
    let status =
        unsafe { zeMemGetAddressRange(context, address, Out::to(&mut start), Out::to(&mut len)) };
    // Some drivers allocate empty buffers.
    Some(Span::new(start, len.max(1))).filter(|found| status.is_ok() && found.contains(address))
}
