//! Reading a core dump: an ELF file whose sections are tables, as `cudacoredump.h` describes them.
//!
//! A table belongs to one row of another, which its `sh_link` and `sh_info` name. So a device has
//! grids and multiprocessors, a multiprocessor has blocks, a block warps, and a warp threads. Later
//! drivers add fields to the end of a row.

use devsan_shadow::{Culprit, Threads};
use object::elf::{FileHeader64, SectionHeader64};
use object::read::elf::{FileHeader, SectionHeader};
use object::{File, LittleEndian as LE, Object, ObjectSection, ObjectSymbol, SymbolKind};

use super::dump_lines;

// The types of sections.
const RELOCATED_CODE: u32 = 0x8000_0007;
const MULTIPROCESSORS: u32 = 0x8000_000b;
const GRIDS: u32 = 0x8000_000c;
const THREADS: u32 = 0x8000_000f;
const ARGUMENTS: u32 = 0x8000_0012;

/// The exception of a failed assertion.
pub const ASSERTION: u32 = 12;

// The offsets of fields in each kind of row.
mod grid {
    pub const ID: usize = 0;
    pub const ENTRY: usize = 24;
}
mod multiprocessor {
    pub const EXCEPTION: usize = 8;
    pub const HAS_ERROR_PC: usize = 12;
    pub const ERROR_PC: usize = 16;
}
mod block {
    pub const GRID: usize = 0;
    pub const INDEX: usize = 8;
}
mod warp {
    pub const ERROR_PC: usize = 0;
    pub const HAS_ERROR_PC: usize = 24;
}
mod thread {
    pub const INDEX: usize = 20;
    pub const EXCEPTION: usize = 32;
}

pub struct Exception {
    /// `None` if neither a thread nor a multiprocessor has one.
    pub kind: Option<u32>,
    pub culprit: Option<Culprit>,
}

#[derive(Clone, Copy)]
struct Dump<'a> {
    bytes: &'a [u8],
    sections: &'a [SectionHeader64<LE>],
}

#[derive(Clone, Copy)]
struct Row<'a> {
    /// The number of its section, and its own number there.
    place: (u32, u32),
    bytes: &'a [u8],
}

impl Row<'_> {
    fn u32(self, offset: usize) -> Option<u32> {
        Some(u32::from_le_bytes(
            *self.bytes.get(offset..)?.first_chunk()?,
        ))
    }

    fn u64(self, offset: usize) -> Option<u64> {
        Some(u64::from_le_bytes(
            *self.bytes.get(offset..)?.first_chunk()?,
        ))
    }

    fn triple(self, offset: usize) -> Option<[u32; 3]> {
        Some([
            self.u32(offset)?,
            self.u32(offset + 4)?,
            self.u32(offset + 8)?,
        ])
    }

    fn is_set(self, offset: usize) -> bool {
        self.u32(offset).is_some_and(|it| it != 0)
    }
}

impl<'a> Dump<'a> {
    fn parse(bytes: &'a [u8]) -> Option<Self> {
        let sections = FileHeader64::<LE>::parse(bytes)
            .ok()?
            .section_headers(LE, bytes)
            .ok()?;
        Some(Self { bytes, sections })
    }

    /// The rows of one section. One that is no table is a single row.
    fn rows_in(self, number: u32) -> impl Iterator<Item = Row<'a>> {
        let section = self.sections.get(number as usize);
        let bytes = section
            .and_then(|it| it.data(LE, self.bytes).ok())
            .unwrap_or_default();
        let width = section
            .map(|it| it.sh_entsize(LE) as usize)
            .filter(|&it| it > 0);
        let rows = (0..).zip(bytes.chunks(width.unwrap_or(usize::MAX)));
        rows.map(move |(row, bytes)| Row {
            place: (number, row),
            bytes,
        })
    }

    fn rows_of(self, kind: u32) -> impl Iterator<Item = Row<'a>> {
        let sections = (0..)
            .zip(self.sections)
            .filter(move |it| it.1.sh_type(LE).0 == kind);
        sections.flat_map(move |it| self.rows_in(it.0))
    }

    fn parent(self, row: Row) -> Option<Row<'a>> {
        let section = &self.sections[row.place.0 as usize];
        self.rows_in(section.sh_link(LE))
            .nth(section.sh_info(LE) as usize)
    }

    fn is_child(self, row: Row, parent: Row) -> bool {
        self.parent(row).is_some_and(|it| it.place == parent.place)
    }

    /// The loaded code that holds `address`, and the symbol of its function there.
    fn code_at(self, address: u64) -> Option<(File<'a>, String)> {
        let mut files = self
            .rows_of(RELOCATED_CODE)
            .flat_map(|it| File::parse(it.bytes));
        files.find_map(|file| {
            let mut functions = file.symbols().filter(|it| it.kind() == SymbolKind::Text);
            let function = functions.find(|it| address.wrapping_sub(it.address()) < it.size())?;
            let name = function.name().ok()?.into();
            Some((file, name))
        })
    }

    /// What the first faulting warp tells: its threads, its grid, and the faulting instruction.
    fn warp_of(self, first: Row) -> Option<(Threads, u64, Option<u64>)> {
        let warp = self.parent(first)?;
        let block = self.parent(warp)?;
        let last = self
            .rows_in(first.place.0)
            .filter(|it| it.is_set(thread::EXCEPTION))
            .last()?;
        let threads = Threads {
            block: block.triple(block::INDEX)?,
            first: first.triple(thread::INDEX)?,
            last: last.triple(thread::INDEX)?,
        };
        let pc = warp
            .u64(warp::ERROR_PC)
            .filter(|_| warp.is_set(warp::HAS_ERROR_PC));
        Some((threads, block.u64(block::GRID)?, pc))
    }

    /// A warp may have ended before its fault is noticed. Then only its multiprocessor knows of it.
    fn culprit(self, thread: Option<Row>, unit: Option<Row>) -> Option<Culprit> {
        let (threads, grid, pc) = match thread.and_then(|it| self.warp_of(it)) {
            Some((threads, grid, pc)) => (Some(threads), Some(grid), pc),
            None => {
                let unit = unit.filter(|it| it.is_set(multiprocessor::HAS_ERROR_PC))?;
                (None, None, unit.u64(multiprocessor::ERROR_PC))
            }
        };
        let mut grids = self
            .rows_of(GRIDS)
            .filter(|it| grid.is_none() || it.u64(grid::ID) == grid);
        let grid = grids.next().filter(|_| grids.next().is_none());
        let (_, kernel) = self.code_at(grid.and_then(|it| it.u64(grid::ENTRY)).or(pc)?)?;
        let arguments =
            grid.and_then(|grid| self.rows_of(ARGUMENTS).find(|&it| self.is_child(it, grid)));
        let arguments = arguments.map_or(&[][..], |it| it.bytes.as_chunks().0);
        let source = pc.and_then(|pc| {
            let (file, function) = self.code_at(pc)?;
            let section = |name| file.section_by_name(name)?.data().ok();
            dump_lines::at(
                section(".debug_line")?,
                section(".debug_str").unwrap_or_default(),
                (pc, function),
            )
        });
        Some(Culprit {
            kernel,
            arguments: arguments.iter().copied().map(u64::from_le_bytes).collect(),
            threads,
            source: source.unwrap_or_default(),
        })
    }
}

/// `None` if these bytes are no dump.
pub fn exception(bytes: &[u8]) -> Option<Exception> {
    let dump = Dump::parse(bytes)?;
    let thread = dump
        .rows_of(THREADS)
        .find(|it| it.is_set(thread::EXCEPTION));
    let unit = dump
        .rows_of(MULTIPROCESSORS)
        .find(|it| it.is_set(multiprocessor::EXCEPTION));
    let kind = thread.map_or_else(
        || unit?.u32(multiprocessor::EXCEPTION),
        |it| it.u32(thread::EXCEPTION),
    );
    Some(Exception {
        kind,
        culprit: dump.culprit(thread, unit),
    })
}
