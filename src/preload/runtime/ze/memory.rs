//! Allocating and freeing.

use std::num::NonZeroU32;
use std::sync::atomic::Ordering::Relaxed;

use devsan_shadow::{Family, Memory, PAGE, Span};

use super::abi::{self, Desc, DeviceDesc, FreeDesc, Handle, HostDesc, Status, Tagged};
use super::calls::calls;
use super::device::{self, HOST};
use super::{API, sharing};
use crate::checker::{Call, Code, Free, Request, Timing};
use crate::process::checker;
use crate::sys::{In, Out};

pub const FAMILY: Family = Family(&"zeMemFree");

pub static DEFERRED: Tagged<FreeDesc> = Tagged::new(
    abi::FREE_DESC,
    FreeDesc {
        policy: abi::DEFER_FREE,
    },
);

calls! { pub static CALLS, exported = true;
    Allocating fn zeMemAllocDevice(
        context: Handle, on_device: Desc<DeviceDesc>, size: u64, align: u64, gpu: Handle, out: Out<u64>,
    ) = |call, _, next| {
        let allocation = Allocation { context, gpu, memory: Memory::Device, on_device, on_host: In::NULL, size, align };
        allocation.allocate(call, out, |size, align| next(context, on_device, size, align, gpu, out))
    };
    Allocating fn zeMemAllocHost(
        context: Handle, on_host: Desc<HostDesc>, size: u64, align: u64, out: Out<u64>,
    ) = |call, _, next| {
        let allocation = Allocation { context, gpu: HOST, memory: Memory::Host, on_device: In::NULL, on_host, size, align };
        allocation.allocate(call, out, |size, align| next(context, on_host, size, align, out))
    };
    Allocating fn zeMemAllocShared(
        context: Handle, on_device: Desc<DeviceDesc>, on_host: Desc<HostDesc>, size: u64, align: u64,
        gpu: Handle, out: Out<u64>,
    ) = |call, _, next| {
        let allocation = Allocation { context, gpu, memory: Memory::Shared, on_device, on_host, size, align };
        allocation.allocate(call, out, |size, align| next(context, on_device, on_host, size, align, gpu, out))
    };

    Freeing fn zeMemFree(context: Handle, address: u64) =
        |call, _, next| free(call, context, Free::new(address, &[FAMILY]), |base| next(context, base));
    Freeing fn zeMemFreeExt(context: Handle, desc: Desc<FreeDesc>, address: u64) = |call, pass, next| {
        let Some(FreeDesc { policy }) = desc.fields() else { return pass().into() };
        let (desc, policy) = match policy & abi::BLOCKING_FREE != 0 && checker().stands_in_for_pool(call, address) {
            true => (In::to(&DEFERRED), abi::DEFER_FREE),
            false => (desc, policy),
        };
        let (timing, hold) = timing_of(call, policy, address);
        let request = Free { timing, hold, ..Free::new(address, &[FAMILY]) };
        free(call, context, request, |base| next(context, desc, base))
    };
}

/// The arguments of any of the three allocation calls.
struct Allocation<'call> {
    context: Handle,
    gpu: Handle,
    memory: Memory,
    on_device: Desc<'call, DeviceDesc>,
    on_host: Desc<'call, HostDesc>,
    size: u64,
    align: u64,
}

/// Extensions that leave a buffer an ordinary one.
const HARMLESS: [u32; 6] = [
    abi::IPC_TYPE_DESC,
    abi::WRITE_COMBINED_DESC,
    abi::RELAXED_LIMITS,
    abi::RELAXED_LIMITS_EXT,
    abi::COMPRESSION_DESC,
    abi::RAYTRACING_DESC,
];

impl Allocation<'_> {
    fn allocate(&self, call: &Call, out: Out<u64>, real: impl Fn(u64, u64) -> Status) -> Status {
        let &Self {
            context,
            gpu,
            memory,
            size,
            align,
            ..
        } = self;
        if out.is_null() || context == 0 || (memory == Memory::Device && gpu == HOST) {
            return real(size, align);
        }
        let device = device::attach(context, gpu);
        let imported = self
            .on_device
            .chained_fd(abi::IMPORT_FD)
            .or(self.on_host.chained_fd(abi::IMPORT_FD));
        if let Some(fd) = imported {
            return real(size, align).on_success(|| {
                out.set(sharing::import_fd(call, context, device, out.value(), fd))
            });
        }
        let exportable = self.extensions().any(|stype| stype == abi::EXPORT_DESC);
        let understood = self
            .extensions()
            .all(|stype| stype == abi::EXPORT_DESC || HARMLESS.contains(&stype));
        // Such a call may wrap memory that exists already, and goes on existing after the free.
        if !understood || self.host_flags() & abi::USE_HOST_POINTER != 0 {
            let status = checker().with_memory(|| real(size, align));
            return status.on_success(|| checker().note_untracked(Span::new(out.value(), size)));
        }

        let (granted, class) = (align.max(PAGE), self.class());
        let request = Request {
            align,
            granted,
            pad: !exportable,
            migrates: memory == Memory::Shared,
            class,
            // Mapped memory has neither a cache bias nor an ordinal.
            guardable: class.is_some()
                && self
                    .on_device
                    .fields()
                    .is_some_and(|desc| (desc.flags, desc.ordinal) == (0, 0)),
            // With no device named, devsan has no queue to reach shared memory by.
            ..Request::new(
                device,
                if gpu == HOST { Memory::Host } else { memory },
                FAMILY,
                size,
            )
        };
        let address = checker().allocate(call, request, |block| {
            let align = if block == size { align } else { granted };
            real(block, align).result().map(|()| out.value())
        });
        if let (Ok(address), true) = (address, exportable) {
            checker().share(address);
        }
        Status::of(address.map(|address| out.set(address)))
    }

    fn extensions(&self) -> impl Iterator<Item = u32> {
        self.on_device
            .extensions()
            .chain(self.on_host.extensions())
            .map(|(stype, _)| stype)
    }

    fn host_flags(&self) -> u32 {
        self.on_host.fields().map_or(0, |desc| desc.flags)
    }

    /// All the other arguments in one word, if they fit. Shared memory is never reused: advice and
    /// attributes stay with its pages.
    fn class(&self) -> Option<NonZeroU32> {
        let (flags, ordinal) = match (self.on_device.fields(), self.on_host.fields()) {
            (Some(desc), None) if self.memory == Memory::Device => (desc.flags, desc.ordinal),
            (None, Some(desc)) if self.memory == Memory::Host => (desc.flags, 0),
            _ => return None,
        };
        let plain =
            self.extensions().next().is_none() && (self.align == 0 || self.align.is_power_of_two());
        let bytes = [
            1,
            u8::try_from(flags).ok()?,
            u8::try_from(ordinal).ok()?,
            self.align.trailing_zeros() as u8,
        ];
        NonZeroU32::new(u32::from_le_bytes(bytes))
            .filter(|_| plain && !device::is_stalled(self.context))
    }
}

/// How a free under `policy` stands to pending work, and whether its block may be held back.
fn timing_of(call: &Call, policy: u32, address: u64) -> (Timing<'static>, bool) {
    if policy & abi::BLOCKING_FREE != 0 {
        let has_waited = checker().wait_for_users(call, address);
        // Otherwise the real free would wait.
        if !has_waited
            && checker()
                .lookup(address)
                .is_some_and(|known| known.is_guarded)
        {
            crate::report::sink::warn(
                "a blocking free of a buffer with guard pages returned before its work was seen to end; \
                 if the program counts on that wait, use a newer Level Zero loader or guard_pages=off",
            );
        }
        (Timing::Waited, has_waited)
    } else if policy & abi::DEFER_FREE != 0 {
        device::RELEASE_DEFERRED.store(true, Relaxed);
        (Timing::Deferred, true)
    } else {
        (Timing::Eager, true)
    }
}

pub fn free(
    call: &Call,
    context: Handle,
    request: Free,
    real: impl FnOnce(u64) -> Status,
) -> Status {
    if context == 0 {
        return real(request.address);
    }
    let real = |base| {
        if device::free_later(context, base) {
            Status::SUCCESS
        } else {
            real(base)
        }
    };
    checker().free(
        call,
        Free {
            context: Some(API.id(context)),
            ..request
        },
        real,
    )
}
