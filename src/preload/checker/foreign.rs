//! Memory that devsan did not allocate, and what hooks need to know of any buffer.

use devsan_shadow::{Buffer, DeviceId, Family, Located, Memory, Origin, Span, State};

use super::access::locate;
use super::free::report_if_in_flight;
use super::{scope, state};
use crate::process::Call;
use crate::report::sink;

/// Memory whose bounds are certain. It is never padded.
#[derive(Clone, Copy, Debug)]
pub struct Foreign {
    pub device: DeviceId,
    pub memory: Memory,
    pub origin: Origin,
    /// Reservations and imports end by [`free`](super::free), with a call that accepts this.
    pub family: Family,
    pub user: Span,
    /// Differs from `user` only for a buffer that another checked process padded.
    pub block: Span,
}

impl Foreign {
    pub fn new(device: DeviceId, memory: Memory, origin: Origin, span: Span) -> Self {
        Self {
            device,
            memory,
            origin,
            family: Family("its runtime"),
            user: span,
            block: span,
        }
    }
}

/// A copy inside a reservation must lie in mappings, so hooks that adopt the one adopt the other.
pub fn adopt(
    call: &Call,
    Foreign {
        device,
        memory,
        origin,
        family,
        user,
        block,
    }: Foreign,
) {
    if origin == Origin::Reserved {
        sink::count_allocation()
    } else {
        sink::count_call()
    }
    let mut buffer = Buffer::new(user, device, origin, family, call.site());
    (buffer.block, buffer.memory, buffer.scope) = (block, memory, scope::current());
    state().shadow.adopt(buffer);
}

/// Forgets registered memory or globals in `span`. The addresses stay valid, or may be so again.
pub fn disown(origin: Origin, span: Span) {
    state().shadow.disown(origin, span);
}

/// No runtime's unmap waits for the work that uses a mapping.
pub fn unmap(call: &Call, span: Span) {
    let site = call.site();
    let mappings = state().shadow.mappings_in(span);
    for (mapping, record) in mappings {
        report_if_in_flight(call, mapping, &record);
    }
    state().shadow.unmap(span, site);
}

/// A block that the driver still has.
#[derive(Clone, Copy, Debug)]
pub struct Known {
    pub user: Span,
    pub block: Span,
    pub device: DeviceId,
    pub memory: Memory,
    pub origin: Origin,
    pub family: Family,
    /// `false` in quarantine, where queries should answer as for freed memory.
    pub live: bool,
}

/// The buffer whose block holds `address`, for translating between the two.
pub fn lookup(address: u64) -> Option<Known> {
    if locate(Span::new(address, 1)) == Located::Outside {
        return None;
    }
    let shadow = &state().shadow;
    let Buffer {
        user,
        block,
        device,
        memory,
        origin,
        family,
        state,
        ..
    } = shadow[shadow.block_at(address)?];
    let known = Known {
        user,
        block,
        device,
        memory,
        origin,
        family,
        live: state == State::Live,
    };
    matches!(state, State::Live | State::Held).then_some(known)
}

/// The program has changed the block in a way that a later buffer must not inherit.
pub fn never_reuse(address: u64) {
    change(address, |buffer| buffer.class = None);
}

/// Others see the block or its end, so its free must go straight to the driver, with no poison.
pub fn never_hold(address: u64) {
    change(address, |buffer| buffer.holdable = false);
}

fn change(address: u64, change: impl FnOnce(&mut Buffer)) {
    let shadow = &mut state().shadow;
    if let Some(buffer) = shadow.block_at(address) {
        change(&mut shadow[buffer]);
    }
}
