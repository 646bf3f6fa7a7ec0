//! Puts a checked kernel's access into words.

use devsan_shadow::{BadAccess, Described, Effect, Finding, Shape, StackId, Target, Terms};

use super::phrases::{by, bytes, index, kernel_named, range, subject};
use super::{Passage, history};
use crate::report::kernels::demangled;

#[derive(Clone, Copy)]
struct Words {
    block: &'static str,
    thread: &'static str,
    shared: &'static str,
    local: &'static str,
}

impl Words {
    fn of(access: &BadAccess) -> Self {
        match access.terms {
            Terms::Cuda => Self {
                block: "block",
                thread: "thread",
                shared: "shared",
                local: "local",
            },
            Terms::OpenCl => Self {
                block: "work-group",
                thread: "work-item",
                shared: "local",
                local: "private",
            },
        }
    }
}

/// The second ends with the argument, if there is one.
pub(super) fn passages(finding: &Finding, access: &BadAccess) -> Vec<Passage> {
    let words = Words::of(access);
    let thread = match access.position {
        Some([block, thread]) => format!(
            "in {} {}, {} {}",
            words.block,
            index(block),
            words.thread,
            index(thread)
        ),
        None => "by a tensor descriptor".into(),
    };
    let argument = access
        .argument
        .map(|(index, _)| format!(", through argument {index}"));
    let mut passages = vec![
        (sentence(access, finding.buffer.as_ref()), StackId::NONE),
        (thread + &argument.unwrap_or_default(), StackId::NONE),
    ];
    passages.extend(finding.site.map(|site| {
        (
            format!("{}, launched{}", grid(access.shape, words), by(&site)),
            site.stack,
        )
    }));
    passages.extend(finding.buffer.iter().flat_map(history));
    passages.extend(access.victim.map(|victim| {
        let text = format!(
            "the address is in {}, {}, allocated{}",
            subject(&victim),
            range(victim.span),
            by(&victim.allocated)
        );
        (text, victim.allocated.stack)
    }));
    passages.extend(
        access
            .fault
            .iter()
            .map(|reason| (format!("the device faulted: {reason}"), StackId::NONE)),
    );
    passages
}

fn grid(
    Shape {
        grid,
        block,
        shared_bytes,
    }: Shape,
    Words {
        block: blocks,
        thread: threads,
        shared,
        ..
    }: Words,
) -> String {
    let shared = match shared_bytes {
        0 => String::new(),
        size => format!(" and {} of {shared} memory", bytes(size.into())),
    };
    let count = if grid == [0; 3] {
        String::new()
    } else {
        index(grid) + " "
    };
    format!(
        "a grid of {count}{blocks}s with {} {threads}s{shared}",
        index(block)
    )
}

pub(super) fn sentence(access: &BadAccess, buffer: Option<&Described>) -> String {
    let &BadAccess {
        width,
        offset,
        size,
        ..
    } = access;
    let verb = match (access.effect, access.position) {
        (Effect::Read, Some(_)) => "reads",
        (Effect::Write, Some(_)) => "writes",
        (Effect::Atomic, Some(_)) => "atomically updates",
        (Effect::Read, None) => "may read",
        (_, None) => "may write",
    };
    let (kernel, Words { shared, local, .. }) = (kernel_named(&access.kernel), Words::of(access));
    // A compiler gives a function's own array a name such as `_ZZ4scanE8start_of` or `scan.start_of`, or none. It may split one, and number the parts.
    let named =
        |what: &str, symbol: &str| match demangled(symbol.split("_$_").next().unwrap_or(symbol))
            .rsplit([':', '.'])
            .find(|part| part.parse::<u32>().is_err())
        {
            None | Some("") => format!("a {size}-byte {what}"),
            Some(name) => format!("the {size}-byte {what} {name}"),
        };
    let buffer = || buffer.map(subject).unwrap_or_default();
    let target = match &access.target {
        Target::Buffer => buffer(),
        Target::FreedBuffer => buffer() + " that was already freed",
        Target::Null => "a null pointer".into(),
        Target::Host => {
            return format!(
                "{kernel} {verb} {} of host memory that the device cannot reach",
                bytes(width)
            );
        }
        Target::Nowhere => {
            return format!(
                "{kernel} {verb} {} at an address with no memory",
                bytes(width)
            );
        }
        Target::Unknown => {
            return format!("{kernel} {verb} {} that nothing has written", bytes(width));
        }
        Target::Variable(symbol) => named("variable", symbol),
        Target::Shared(symbol) => named(&format!("{shared} array"), symbol),
        Target::DynamicShared if access.terms == Terms::OpenCl => named("local array", ""),
        Target::DynamicShared => format!("{} of dynamic shared memory", bytes(size)),
        Target::Local => format!("a {size}-byte {local} array"),
        Target::Array => format!("a {size}-byte array"),
    };
    let overrun = match &access.target {
        Target::Buffer if access.is_unwritten => ": nothing has written there".into(),
        _ if access.is_unwritten => {
            ": nothing has written there, or only what was unwritten itself".into()
        }
        Target::FreedBuffer | Target::Null => String::new(),
        _ if offset < 0 => format!(": {} before its start", bytes(offset.unsigned_abs())),
        _ => format!(
            ": {} past its end",
            bytes(
                offset
                    .unsigned_abs()
                    .saturating_add(width)
                    .saturating_sub(size)
            )
        ),
    };
    format!(
        "{kernel} {verb} {} at offset {offset} of {target}{overrun}",
        bytes(width)
    )
}
