//! The source of a line of the PTX in a cubin, which has lost its own `.loc` directives.
//!
//! One table leads from machine code to the PTX, and another from machine code to the source.

use std::sync::Arc;

use devsan_shadow::SourceLine;
use gimli::{DebugLine, DebugLineOffset, LittleEndian};
use object::{File, Object, ObjectSection, ObjectSymbol, RelocationTarget};

use super::image::Parsed;
use crate::checker::LineTable;
use crate::runtime::cuda::dump_lines;

/// `None` if the PTX is not from a cubin.
pub fn table(parsed: &Arc<Parsed>) -> Option<LineTable> {
    parsed.borrow_owner().cubin.as_ref()?;
    let parsed = parsed.clone();
    Some(Box::new(move |place| {
        let cubin = parsed.borrow_owner().cubin.as_deref().unwrap_or_default();
        source_of(cubin, place.code_line, &place.function).unwrap_or_default()
    }))
}

fn source_of(cubin: &[u8], line: u32, function: &str) -> Option<Vec<SourceLine>> {
    let file = File::parse(cubin).ok()?;
    let address = address_of(&relocated(&file, ".nv_debug_line_sass")?, line.into())?;
    let strings = file
        .section_by_name(".debug_str")
        .and_then(|section| section.data().ok());
    dump_lines::at(
        &relocated(&file, ".debug_line")?,
        strings.unwrap_or_default(),
        (address, function.into()),
    )
}

/// The code of every function starts at 0, so each gets an address of its own.
fn relocated(file: &File, name: &str) -> Option<Vec<u8>> {
    let section = file.section_by_name(name)?;
    let mut bytes = section.data().ok()?.to_vec();
    for (offset, relocation) in section.relocations() {
        let RelocationTarget::Symbol(symbol) = relocation.target() else {
            continue;
        };
        let symbol = file.symbol_by_index(symbol).ok()?;
        let start = ((symbol.section_index()?.0 as u64) << 32).wrapping_add(symbol.address());
        let word = bytes.get_mut(offset as usize..)?.first_chunk_mut()?;
        *word = u64::from_le_bytes(*word)
            .wrapping_add(start)
            .wrapping_add_signed(relocation.addend())
            .to_le_bytes();
    }
    Some(bytes)
}

/// The last machine instruction of a line of the PTX. One that the assembler has joined to another has none, so the
/// nearest line stands for it.
fn address_of(tables: &[u8], line: u64) -> Option<u64> {
    let (mut offset, mut rows) = (0, Vec::new());
    while let Ok(program) =
        DebugLine::new(tables, LittleEndian).program(DebugLineOffset(offset), 8, None, None)
    {
        offset += usize::from(program.header().format().initial_length_size())
            + program.header().unit_length();
        let mut program = program.rows();
        while let Some((_, row)) = program.next_row().ok()? {
            rows.push((row.address(), row.line().filter(|_| !row.end_sequence())));
        }
    }
    let with_code = rows.array_windows().filter(|[row, next]| row.0 < next.0);
    let distances =
        with_code.filter_map(|&[(address, own), _]| Some((own?.get().abs_diff(line), address)));
    distances
        .rev()
        .min_by_key(|&(distance, _)| distance)
        .map(|(_, address)| address)
}
