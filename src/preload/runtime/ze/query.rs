//! Questions about an address, and settings for a range.

use devsan_shadow::Span;

use super::abi::{self, Desc, Handle, KernelAllocation, Opaque, Status, Tagged};
use super::calls::calls;
use super::sharing;
use crate::checker::{Call, Code, View, unless_refused};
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
        if properties.chained_fd(abi::EXPORT_FD).is_some() && checker().refuses_export(address) {
            return Status(abi::UNSUPPORTED_FEATURE).into();
        }
        let view = checker().view(address);
        let status = view.query(address, |at| next(context, at, properties, gpu), drop);
        match (view, properties.chained_fd(abi::EXPORT_FD).filter(|_| status.is_ok())) {
            (View::Buffer(buffer), Some(fd)) => unless_refused(sharing::export_fd(&buffer, fd), || status),
            _ => status,
        }
    };
    Before fn zeMemSetAtomicAccessAttributeExp(context: Handle, gpu: Handle, address: u64, size: u64, value: u32) =
        |call, pass, _| lasting_setting(call, address, size, pass);
    Before fn zeDeviceSetCacheAdviceExt(gpu: Handle, address: u64, size: u64, region: u32) =
        |call, pass, _| lasting_setting(call, address, size, pass);
    Twice fn zeMemGetAtomicAccessAttributeExp(context: Handle, gpu: Handle, address: u64, size: u64, out: Opaque) =
        |_, _, next| checker().query(address, |at| next(context, gpu, at, size, out), drop);
    After fn zeKernelGetAllocationPropertiesExp(kernel: Handle, count: Out<u32>, out: Out<Tagged<KernelAllocation>>) =
        |_, pass, _| pass().on_success(|| for index in 0..count.value() as usize {
            // SAFETY: the driver has just filled in so many.
            hide_padding(unsafe { out.at(index) });
        });
}

/// For a setting that stays with the block.
fn lasting_setting(call: &Call, address: u64, size: u64, real: impl FnOnce() -> Status) -> Status {
    checker().never_reuse(address);
    unless_refused(checker().range(call, Span::new(address, size)), real)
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
