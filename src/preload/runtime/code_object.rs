//! The parameters of AMD's kernels, from the note in their code object.

use object::elf::NoteType;
use serde::Deserialize;

use crate::checker::{Param, ParamKind, Signature};
use crate::process::checker;
use crate::sys::{elf_note, with_large_stack};

const NT_AMDGPU_METADATA: NoteType = NoteType(32);

#[derive(Deserialize)]
struct Metadata {
    #[serde(rename = "amdhsa.kernels")]
    kernels: Vec<Kernel>,
}

#[derive(Deserialize)]
pub struct Kernel {
    #[serde(rename = ".name")]
    pub name: String,
    /// Of its descriptor.
    #[serde(rename = ".symbol", default)]
    pub symbol: String,
    #[serde(rename = ".args", default)]
    arguments: Vec<Argument>,
}

#[derive(Deserialize, PartialEq)]
struct Argument {
    #[serde(rename = ".offset")]
    offset: usize,
    #[serde(rename = ".size")]
    size: usize,
    #[serde(rename = ".value_kind")]
    kind: String,
}

/// None if the image has no such note.
pub fn kernels(image: &[u8]) -> Vec<Kernel> {
    let parse = |note| with_large_stack(|| rmp_serde::from_slice::<Metadata>(note).ok());
    let metadata = elf_note(image, b"AMDGPU", NT_AMDGPU_METADATA).and_then(parse);
    metadata.map_or_else(Vec::new, |metadata| metadata.kernels)
}

impl Kernel {
    pub fn takes_the_same(&self, other: &Self) -> bool {
        self.arguments == other.arguments
    }

    pub fn signature(&self) -> Signature {
        let param = |(index, argument): (u16, &Argument)| {
            let kind = match argument.kind.as_str() {
                "global_buffer" => ParamKind::Pointer,
                "by_value" => ParamKind::Aggregate,
                _ => return None,
            };
            Some(Param {
                index,
                offset: argument.offset,
                size: argument.size,
                kind,
            })
        };
        let params: Vec<_> = (0..=u16::MAX)
            .zip(&self.arguments)
            .filter_map(param)
            .collect();
        // A structure may hold pointers to pointers.
        let anywhere = params
            .iter()
            .any(|param| param.kind == ParamKind::Aggregate && param.size > 8);
        checker().signature(&self.name, params, anywhere)
    }
}
