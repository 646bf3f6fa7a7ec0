//! The parts of sentences that many findings share.

use devsan_common::report::text::counted;
use devsan_shadow::{Described, Memory, Origin, Phase, Role, Site, Span};

use crate::report::kernels;

/// How far an access leaves its buffer.
pub fn overrun(access: Span, buffer: &Described) -> String {
    let Described { span, origin, .. } = *buffer;
    let offset = access.start.wrapping_sub(span.start);
    let past = u64::try_from(access.end().saturating_sub(span.end())).unwrap_or(u64::MAX);
    if origin == Origin::Reserved {
        format!(" at offset {offset}: nothing is mapped there")
    } else if access.start < span.start {
        format!(": {} before its start", bytes(span.start - access.start))
    } else if offset == 0 {
        format!(": {} past its end", bytes(past))
    } else {
        format!(" at offset {offset}: {} past its end", bytes(past))
    }
}

pub fn whereabouts(address: u64, buffer: Option<&Described>) -> String {
    let Some(buffer) = buffer else {
        return "near no known buffer".into();
    };
    let Span { start, len } = buffer.span;
    let (distance, relation) = match address.checked_sub(start) {
        None => (start - address, "before"),
        Some(offset) if offset < len => (offset, "inside"),
        Some(offset) => (offset - len, "after"),
    };
    format!(
        "{} {relation} {}{}",
        bytes(distance),
        subject(buffer),
        fate(buffer)
    )
}

pub fn usage(role: Role, len: Option<u64>, kernel: Option<&str>, object: &str) -> String {
    let kernel = kernel.map_or_else(|| "a kernel".into(), kernel_named);
    match role {
        Role::Argument(index) | Role::Within(index) => {
            format!("launches {kernel} with argument {index} in {object}")
        }
        Role::Indirect => format!("launches {kernel} with access to {object}"),
        Role::Source | Role::Destination | Role::Range => {
            format!("{} {object}", transfer(role, len))
        }
    }
}

pub fn transfer(role: Role, len: Option<u64>) -> String {
    let amount = len.map(|len| bytes(len) + " ").unwrap_or_default();
    match (role, len) {
        (Role::Source, _) => format!("reads {amount}from"),
        // A call that takes a pointer alone is checked for one byte.
        (Role::Range, None | Some(1)) => "is given".into(),
        (Role::Range, _) => format!("is given {amount}of"),
        _ => format!("writes {amount}to"),
    }
}

pub fn kernel_named(symbol: &str) -> String {
    format!("kernel {}", kernels::name(symbol))
}

/// The end of a sentence that a stack follows, with as much as was kept of the call.
pub fn by(site: &Site) -> String {
    let call = if site.call.is_empty() {
        String::new()
    } else {
        format!(" by {}", site.call)
    };
    let thread = if site.thread == 0 {
        String::new()
    } else {
        format!(" on thread {}", site.thread)
    };
    format!("{call}{thread}:")
}

/// `a 1000-byte device buffer`.
pub fn subject(buffer: &Described) -> String {
    let noun = match (buffer.origin, buffer.memory) {
        (Origin::Reserved, _) => "address reservation",
        (Origin::Mapped, _) => "mapping",
        (Origin::Imported, _) => "imported buffer",
        (Origin::Registered, _) => "range of registered host memory",
        (Origin::Global, _) => "device variable",
        (Origin::Chunk, _) => "pool chunk",
        (Origin::Array, _) => "array",
        (Origin::Heap, _) => "heap block",
        (Origin::Image, _) => "image",
        (Origin::Physical, _) => "physical memory object",
        (Origin::Allocated, Memory::Device) => "device buffer",
        (Origin::Allocated, Memory::Host) => "host buffer",
        (Origin::Allocated, Memory::Shared) => "shared buffer",
    };
    format!("a {}-byte {noun}", buffer.span.len)
}

pub fn fate(buffer: &Described) -> &'static str {
    match buffer.phase {
        phase if phase.is_live() => "",
        Phase::Ended => " whose context or runtime has ended",
        _ => " that was already freed",
    }
}

pub fn index([x, y, z]: [u32; 3]) -> String {
    format!("({x},{y},{z})")
}

pub fn range(span: Span) -> String {
    format!("[{:#x},{:#x})", span.start, span.end())
}

pub fn bytes(count: u64) -> String {
    counted(count, "byte")
}

#[test]
fn kernel_names_are_demangled() {
    assert_eq!(kernel_named("_Z4fillPfi"), "kernel fill(float*, int)");
    assert_eq!(kernel_named("f"), "kernel f");
    assert_eq!(kernel_named("_Z!"), "kernel _Z!");
}
