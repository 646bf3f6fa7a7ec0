//! Allocation: pad, arm, record.

use std::num::NonZeroU32;

use devsan_shadow::{Buffer, DeviceId, Family, Memory, Origin, PAGE, Padding, Pattern, Span};

use super::backlog::{arm_later, may_arm_later};
use super::device::{Attached, attached};
use super::{Code, Trouble, drain, faults, is_exiting, scope, state};
use crate::options;
use crate::process::Call;
use crate::report::sink;

/// Fills in the order of the stream that an allocation was made on.
pub type OrderedFill<'a> = &'a dyn Fn(&[Span], Pattern) -> Result<(), Trouble>;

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
    /// Set if a freed block of the same device, class and size may serve in place of a new one.
    /// The class must stand for every other argument of the call.
    pub class: Option<NonZeroU32>,
    /// For memory that does not exist until a stream gets there. See also `Device::can_touch`.
    pub ordered_fill: Option<OrderedFill<'a>>,
}

impl Request<'_> {
    pub fn new(device: DeviceId, memory: Memory, family: Family, size: u64) -> Self {
        let (align, granted, pad, class, ordered_fill) = (0, PAGE, true, None, None);
        Self {
            device,
            memory,
            family,
            size,
            align,
            granted,
            pad,
            class,
            ordered_fill,
        }
    }
}

/// Returns the address for the program. `real` allocates so many bytes; it may be called several
/// times, last with the size that the program asked for, so its errors are the program's own.
pub fn allocate<E: Code>(
    call: &Call,
    request: Request,
    mut real: impl FnMut(u64) -> Result<u64, E>,
) -> Result<u64, E> {
    sink::count_allocation();
    if request.size == 0 {
        let note = |&address: &u64| *state().empties.entry(address).or_default() += 1;
        return real(0).inspect(note);
    }
    let site = call.site();
    if faults::should_fail(site) {
        return Err(E::OUT_OF_MEMORY);
    }
    let attached = attached(request.device);
    let open = attached
        .as_deref()
        .and_then(|it| Some((it, it.gate.enter()?)));
    let Some((attached, _pass)) = open else {
        return real(request.size);
    };
    if !state().shadow.has_room() {
        sink::warn("there are too many buffers to track; further ones are not checked");
        return real(request.size);
    }

    let Request {
        device,
        memory,
        family,
        size,
        class,
        ..
    } = request;
    let spare = class.and_then(|class| state().shadow.take_spare(device, class, size));
    let (user, block, armed) = match spare {
        Some(spare) => (spare.user, spare.block, spare.armed),
        None => obtain(&request, &mut real).map(|(user, block)| (user, block, false))?,
    };
    let mut buffer = Buffer::new(user, device, Origin::Allocated, family, site);
    (buffer.block, buffer.memory, buffer.class) = (block, memory, class);
    buffer.scope = scope::current();
    let due = !armed && can_arm(attached, &request, &buffer);
    let later = due && request.ordered_fill.is_none() && may_arm_later(attached, memory);
    buffer.armed = armed || (due && !later && arm(attached, &request, &buffer));
    if options::get().nan_fill && request.pad && attached.can_guard(memory) {
        fill(attached, &request, &[user], Pattern::NAN);
    }
    let inserted = state().shadow.insert(buffer);
    inserted.filter(|_| later).into_iter().for_each(arm_later);
    Ok(user.start)
}

/// A new buffer and its block: padded if at all possible.
fn obtain<E: Code>(
    &Request {
        size,
        align,
        granted,
        pad,
        ..
    }: &Request,
    real: &mut impl FnMut(u64) -> Result<u64, E>,
) -> Result<(Span, Span), E> {
    let options = options::get();
    let front = if options.front_redzone {
        options.redzone
    } else {
        0
    };
    let padding = Padding {
        front,
        back: options.redzone,
    };
    let wanted = pad && options.redzone > 0 && (align == 0 || align.is_power_of_two());

    if let Some(len) = padding.block_size(size, align, granted).filter(|_| wanted)
        && let Ok(base) = retrying(|| real(len))
    {
        let block = Span::new(base, len);
        let user = padding
            .user_start(base, align)
            .map(|start| Span::new(start, size));
        return Ok((
            user.filter(|&user| block.covers(user))
                .unwrap_or(Span::new(base, size)),
            block,
        ));
    }
    let user = Span::new(retrying(|| real(size))?, size);
    if wanted {
        sink::warn("a buffer did not fit with its redzones, so writes around it are not checked");
    }
    Ok((user, user))
}

/// Makes a call that needs device memory, and again with the quarantine empty if there was none.
pub fn retrying<T, E: Code>(mut real: impl FnMut() -> Result<T, E>) -> Result<T, E> {
    match real() {
        Err(error) if error.is_out_of_memory() && drain() => real(),
        result => result,
    }
}

fn can_arm(attached: &Attached, request: &Request, buffer: &Buffer) -> bool {
    let [_, (_, back)] = buffer.redzones(options::get().redzone);
    if back.len == 0 || is_exiting() {
        return false;
    }
    if attached.inherited {
        sink::warn("redzones are not checked in a context that a forked process inherited");
    }
    match request.ordered_fill {
        Some(_) => attached.can_guard(request.memory),
        None => {
            attached.can_guard(request.memory) && attached.passes_round_trip(request.memory, back)
        }
    }
}

fn arm(attached: &Attached, request: &Request, buffer: &Buffer) -> bool {
    let [(_, front), (_, back)] = buffer.redzones(options::get().redzone);
    let zones = [front, back];
    fill(
        attached,
        request,
        &zones[usize::from(front.len == 0)..],
        Pattern::CANARY,
    )
}

fn fill(attached: &Attached, request: &Request, spans: &[Span], pattern: Pattern) -> bool {
    match request.ordered_fill {
        Some(fill) => attached.succeeded(fill(spans, pattern)),
        None => attached.fill(request.memory, spans, pattern),
    }
}
