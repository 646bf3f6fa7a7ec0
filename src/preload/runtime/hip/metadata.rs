//! Which arguments of a kernel are pointers, from the note in its code object.
//!
//! HIP has no call for that. But it hands every code object to ROCr, unpacked, whether it came from
//! a file, a fat binary or a compiler.

use std::sync::{Arc, LazyLock};

use hashbrown::HashMap;
use serde::Deserialize;

use super::HIP;
use crate::process::Lock;
use crate::process::hook::hooks;
use crate::process::library::Library;
use crate::report::sink;

static ROCR: Library = Library::new("libhsa-runtime64");

hooks! { pub static HOOKS in ROCR, exported = true, nested = true;
    fn hsa_code_object_reader_create_from_memory(image: *const u8, size: usize, reader: u64)
        -> super::abi::Status = |_, pass, _| pass().then(|| {
            if HIP.path().is_some() {
                // SAFETY: ROCr has accepted these bytes, and the caller keeps them for it.
                learn(unsafe { std::slice::from_raw_parts(image, size) });
            }
        });
}

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Layout {
    /// The index of each pointer among the arguments, and its offset in their block.
    pub pointers: Vec<(u16, u64)>,
    /// Those are all that it can be given: no argument is a structure that might hold more.
    pub complete: bool,
}

static LAYOUTS: Lock<LazyLock<HashMap<String, Arc<Layout>>>> =
    Lock::new(LazyLock::new(HashMap::new));

pub fn layout(kernel: &str) -> Option<Arc<Layout>> {
    LAYOUTS.lock().get(kernel).cloned()
}

fn learn(image: &[u8]) {
    let kernels = kernels(image).unwrap_or_default();
    let mut layouts = LAYOUTS.lock();
    let mut ambiguous = false;
    for (name, layout) in kernels {
        let layout = Arc::new(layout);
        let known = layouts.entry(name).or_insert_with(|| layout.clone());
        if *known != layout {
            (*known, ambiguous) = (Arc::default(), true);
        }
    }
    drop(layouts);
    if ambiguous {
        sink::note("HIP kernels of one name take different arguments, so those are not checked");
    }
}

#[derive(Deserialize)]
struct Metadata {
    #[serde(rename = "amdhsa.kernels")]
    kernels: Vec<Kernel>,
}

#[derive(Deserialize)]
struct Kernel {
    #[serde(rename = ".name")]
    name: String,
    #[serde(rename = ".args", default)]
    arguments: Vec<Argument>,
}

#[derive(Deserialize)]
struct Argument {
    #[serde(rename = ".offset")]
    offset: u64,
    #[serde(rename = ".size")]
    size: u64,
    #[serde(rename = ".value_kind")]
    kind: String,
}

fn kernels(image: &[u8]) -> Option<Vec<(String, Layout)>> {
    let metadata: Metadata = rmp_serde::from_slice(note(image)?).ok()?;
    let describe = |Kernel { name, arguments }| {
        let pointers = (0..=u16::MAX)
            .zip(&arguments)
            .filter(|(_, it)| it.kind == "global_buffer");
        let layout = Layout {
            pointers: pointers.map(|(index, it)| (index, it.offset)).collect(),
            complete: !arguments
                .iter()
                .any(|it| it.kind == "by_value" && it.size > 8),
        };
        (name, layout)
    };
    Some(metadata.kernels.into_iter().map(describe).collect())
}

/// The contents of the `NT_AMDGPU_METADATA` note of an ELF image.
fn note(image: &[u8]) -> Option<&[u8]> {
    const NT_AMDGPU_METADATA: usize = 32;
    let bytes = |at: usize, len: usize| image.get(at..)?.get(..len);
    let number = |at, len| {
        let from_top = bytes(at, len)?.iter().rev();
        Some(from_top.fold(0, |number, &byte| number << 8 | usize::from(byte)))
    };
    // Offsets within the file are read as 32 bits, so no sum of them overflows.
    let (headers, header_size, count) = (number(32, 4)?, number(54, 2)?, number(56, 2)?);
    for header in (0..count).map(|index| headers + index * header_size) {
        if number(header, 4)? != libc::PT_NOTE as usize {
            continue;
        }
        let mut at = number(header + 8, 4)?;
        let end = at + number(header + 32, 4)?;
        while at < end {
            let (name_size, size, kind) = (number(at, 4)?, number(at + 4, 4)?, number(at + 8, 4)?);
            let contents = at + 12 + name_size.next_multiple_of(4);
            if kind == NT_AMDGPU_METADATA && bytes(at + 12, name_size)? == b"AMDGPU\0" {
                return bytes(contents, size);
            }
            at = contents + size.next_multiple_of(4);
        }
    }
    None
}
