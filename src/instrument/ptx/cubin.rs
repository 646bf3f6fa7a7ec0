//! What the assembler has made of each line of the PTX in a cubin.

use std::collections::HashMap;
use std::ops::Range;

use gimli::{DebugLine, DebugLineOffset, LittleEndian};
use object::{File, Object, ObjectSection, ObjectSymbol, RelocationTarget, SectionIndex};

/// Since Volta, an instruction has so many bytes, and its lowest nine bits name its operation.
const INSTRUCTION: usize = 16;
const ADDITIONS: [u16; 2] = [0x021, 0x029];
const FUSED_ADDITIONS: [u16; 2] = [0x023, 0x02b];

pub struct Cubin<'a> {
    file: File<'a>,
    /// Runs of machine code, each with its line.
    runs: Vec<(Range<u64>, u32)>,
}

impl<'a> Cubin<'a> {
    pub fn parse(bytes: &'a [u8]) -> Option<Self> {
        let mut cubin = Self {
            file: File::parse(bytes).ok()?,
            runs: Vec::new(),
        };
        let (tables, mut offset) = (cubin.section(".nv_debug_line_sass")?, 0);
        while let Ok(program) =
            DebugLine::new(&tables, LittleEndian).program(DebugLineOffset(offset), 8, None, None)
        {
            offset += usize::from(program.header().format().initial_length_size())
                + program.header().unit_length();
            let (mut rows, mut last) = (program.rows(), None);
            while let Some((_, row)) = rows.next_row().ok()? {
                let run = last.map(|(start, line)| (start..row.address(), line));
                cubin.runs.extend(run.filter(|run| !run.0.is_empty()));
                last = row
                    .line()
                    .filter(|_| !row.end_sequence())
                    .map(|line| (row.address(), line.get() as u32));
            }
        }
        Some(cubin)
    }

    /// The code of every function starts at 0, so here each has the number of its section above that.
    pub fn section(&self, name: &str) -> Option<Vec<u8>> {
        let section = self.file.section_by_name(name)?;
        let mut bytes = section.data().ok()?.to_vec();
        for (offset, relocation) in section.relocations() {
            let RelocationTarget::Symbol(symbol) = relocation.target() else {
                continue;
            };
            let symbol = self.file.symbol_by_index(symbol).ok()?;
            let start = ((symbol.section_index()?.0 as u64) << 32).wrapping_add(symbol.address());
            let word = bytes.get_mut(offset as usize..)?.first_chunk_mut()?;
            *word = u64::from_le_bytes(*word)
                .wrapping_add(start)
                .wrapping_add_signed(relocation.addend())
                .to_le_bytes();
        }
        Some(bytes)
    }

    /// The last machine code of a line. One that the assembler has joined to another has none, so the nearest line
    /// stands for it.
    pub fn address_of(&self, line: u32) -> Option<u64> {
        self.runs
            .iter()
            .rev()
            .min_by_key(|run| run.1.abs_diff(line))
            .map(|run| run.0.start)
    }

    /// For the lines that have become additions of floats: whether those are fused. `None` if only some are.
    pub(super) fn fusions(&self) -> HashMap<u32, Option<bool>> {
        let mut fusions = HashMap::new();
        for (run, line) in &self.runs {
            let section = self
                .file
                .section_by_index(SectionIndex((run.start >> 32) as usize));
            let code = section
                .and_then(|section| section.data())
                .unwrap_or_default();
            let code = code
                .get(run.start as u32 as usize..run.end as u32 as usize)
                .unwrap_or_default();
            for instruction in code.as_chunks::<INSTRUCTION>().0 {
                let operation = u16::from_le_bytes([instruction[0], instruction[1] & 1]);
                let is_fused = FUSED_ADDITIONS.contains(&operation);
                if is_fused || ADDITIONS.contains(&operation) {
                    fusions
                        .entry(*line)
                        .or_insert(Some(is_fused))
                        .take_if(|known| *known != is_fused);
                }
            }
        }
        fusions
    }
}
