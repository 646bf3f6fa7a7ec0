//! The source of a kernel's instruction, from the line table that `-lineinfo` gives.
//!
//! It comes with no other debug information, so no symbolizer reads it. Inlined calls are told by an
//! instruction of NVIDIA's own, which names the earlier row of the same sequence that is the call.

use std::path::PathBuf;

use devsan_shadow::SourceLine;
use gimli::{
    AttributeValue, DebugLine, DebugLineOffset, DwLne, EndianSlice, IncompleteLineProgram,
    LineInstruction, LineRow, LittleEndian, Reader,
};

const INLINED_CALL: DwLne = DwLne(0x90);

type Bytes<'a> = EndianSlice<'a, LittleEndian>;
type Program<'a> = IncompleteLineProgram<Bytes<'a>>;

#[derive(Clone, Copy)]
struct Row {
    row: LineRow,
    /// The number of the caller's row, counted from 1, or 0 if this is not inlined.
    caller: usize,
    /// Where the inlined function's name is, among the table's strings.
    name: usize,
}

/// Innermost first. `function` is the one whose code holds the address.
pub fn at(
    tables: &[u8],
    strings: &[u8],
    (address, function): (u64, String),
) -> Option<Vec<SourceLine>> {
    let mut offset = 0;
    loop {
        let mut program = DebugLine::new(tables, LittleEndian)
            .program(DebugLineOffset(offset), 8, None, None)
            .ok()?;
        let header = program.header();
        offset += usize::from(header.format().initial_length_size()) + header.unit_length();
        // The header ends with where its strings start.
        let base = tables
            .get(..offset - header.raw_program_buf().len())?
            .last_chunk()?;
        let strings = strings
            .get(u32::from_le_bytes(*base) as usize..)
            .unwrap_or_default();
        let Some(rows) = rows_up_to(&mut program, address) else {
            continue;
        };
        let mut lines = Vec::new();
        let mut rest = &rows[..];
        while let Some((row, earlier)) = rest.split_last() {
            let name = strings
                .get(row.name..)
                .and_then(|it| it.split(|&byte| byte == 0).next());
            lines.push(SourceLine {
                function: match row.caller {
                    0 => function.clone(),
                    _ => String::from_utf8_lossy(name.unwrap_or_default()).into(),
                },
                file: path(&program, &row.row)?,
                line: row.row.line()?.get() as u32,
            });
            rest = earlier.get(..row.caller).unwrap_or_default();
        }
        return Some(lines);
    }
}

/// The rows of the sequence that holds `address`, as far as the one that does.
fn rows_up_to(program: &mut Program, address: u64) -> Option<Vec<Row>> {
    let mut instructions = program.header().instructions();
    let fresh = Row {
        row: LineRow::new(program.header()),
        caller: 0,
        name: 0,
    };
    let (mut next, mut rows) = (fresh, Vec::<Row>::new());
    while let Some(instruction) = instructions.next_instruction(program.header()).ok()? {
        if let LineInstruction::UnknownExtended(INLINED_CALL, mut operands) = instruction {
            next.caller = operands.read_uleb128().ok()? as usize;
            next.name = operands.read_uleb128().ok()? as usize;
        }
        if !next.row.execute(instruction, program).ok()? {
            continue;
        }
        if rows
            .last()
            .is_some_and(|it| (it.row.address()..next.row.address()).contains(&address))
        {
            return Some(rows);
        } else if next.row.end_sequence() {
            (next, rows) = (fresh, Vec::new());
        } else {
            rows.push(next);
            next.row.reset(program.header());
        }
    }
    None
}

fn path(program: &Program, row: &LineRow) -> Option<String> {
    let file = row.file(program.header())?;
    let parts = file
        .directory(program.header())
        .into_iter()
        .chain([file.path_name()]);
    let path = parts.map(|part| match part {
        AttributeValue::String(text) => Some(text.to_string_lossy().into_owned()),
        _ => None,
    });
    Some(path.collect::<Option<PathBuf>>()?.to_string_lossy().into())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A table for `/src/k.cu` and `/src/h.h`, whose strings start at `base`.
    fn table(base: u32, program: &[u8]) -> Vec<u8> {
        let sized = |bytes: &[u8]| [&(bytes.len() as u32).to_le_bytes(), bytes].concat();
        let fixed = [1, 1, 0xfb, 14, 10, 0, 1, 1, 1, 1, 0, 0, 0, 1];
        let header = [
            &fixed[..],
            b"/src\0\0k.cu\0\x01\0\0h.h\0\x01\0\0\0",
            &base.to_le_bytes(),
        ]
        .concat();
        sized(&[&[2, 0], &*sized(&header), program].concat())
    }

    /// Line `first` for 16 bytes. Then the next line calls `f`, whose line 3 calls `g` in the header.
    fn sequence(start: u64, first: u8) -> Vec<u8> {
        let (line, advance, emit) = (3, 2, 1);
        [
            &[0, 9, 2][..],
            &start.to_le_bytes(),
            &[line, first - 1, emit],
            &[advance, 16, line, 1, emit],
            &[0, 3, 0x90, 2, 0, line, (130 - first) & 0x7f, emit],
            &[0, 3, 0x90, 3, 2, 4, 2, line, 4, emit],
            &[advance, 16, 0, 1, 1],
        ]
        .concat()
    }

    #[test]
    fn inlined_calls_are_followed_within_their_own_sequence_and_table() {
        let second = [sequence(0x2000, 20), sequence(0x3000, 30)].concat();
        let tables = [table(0, &sequence(0x1000, 10)), table(4, &second)].concat();
        let at = |address| {
            let lines = at(&tables, b"x\0y\0f\0g\0", (address, "kernel".into()))?;
            let show = |it: &SourceLine| format!("{} {}:{}", it.function, it.file, it.line);
            Some(lines.iter().map(show).collect::<Vec<_>>().join(", "))
        };
        assert_eq!(at(0x100f).unwrap(), "kernel /src/k.cu:10");
        assert_eq!(
            at(0x3010).unwrap(),
            "g /src/h.h:7, f /src/k.cu:3, kernel /src/k.cu:31"
        );
        assert_eq!([at(0xfff), at(0x3020)], [None, None]);
    }
}
