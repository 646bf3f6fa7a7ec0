//! What a loaded module takes from the others and offers them, read from its dynamic section.

use std::ffi::{CStr, c_char};

use libc::{Elf64_Phdr, Elf64_Sym, dl_phdr_info};
use object::elf::{
    DT_GNU_HASH, DT_HASH, DT_JMPREL, DT_PLTRELSZ, DT_RELA, DT_RELACOUNT, DT_RELASZ, DT_STRTAB,
    DT_SYMTAB, DynamicTag, R_X86_64_64, R_X86_64_GLOB_DAT, R_X86_64_JUMP_SLOT, RelocationType,
    STB_WEAK, SymbolType,
};

/// `Elf64_Rela`.
#[repr(C)]
struct Relocation {
    offset: usize,
    kind: u32,
    symbol: u32,
    addend: i64,
}

/// A word in which the loader puts the address of another module's symbol.
pub struct Import<'a> {
    pub name: &'a CStr,
    pub slot: usize,
    /// It is a pointer among the module's data, and not one of the loader's own.
    pub is_data: bool,
    /// The module may test the word, to learn whether anyone defines the symbol.
    pub is_weak: bool,
}

pub struct Export<'a> {
    pub name: &'a CStr,
    /// Where its `Elf64_Sym` is.
    pub slot: usize,
    pub kind: SymbolType,
    pub address: usize,
    pub size: usize,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Linkage {
    pub bias: usize,
    pub dynamic: usize,
}

pub fn headers(info: &dl_phdr_info) -> &[Elf64_Phdr] {
    // SAFETY: only the loader makes such a record, and it has that many headers.
    unsafe { std::slice::from_raw_parts(info.dlpi_phdr, info.dlpi_phnum.into()) }
}

impl Linkage {
    pub fn of(info: &dl_phdr_info) -> Option<Self> {
        let bias = info.dlpi_addr as usize;
        let dynamic = headers(info)
            .iter()
            .find(|it| it.p_type == libc::PT_DYNAMIC)?;
        Some(Self {
            bias,
            dynamic: bias + dynamic.p_vaddr as usize,
        })
    }

    /// # Safety
    /// The module must be mapped.
    unsafe fn value(self, tag: DynamicTag) -> Option<usize> {
        // SAFETY: the dynamic section is pairs of words, up to one whose tag is 0.
        let entries = (0..).map(|at| unsafe { *(self.dynamic as *const [u64; 2]).add(at) });
        let mut entries = entries.take_while(|&[tag, _]| tag != 0);
        let [_, value] = entries.find(|entry| entry[0] as i64 == tag.0)?;
        Some(value as usize)
    }

    /// # Safety
    /// The module must be mapped.
    unsafe fn address(self, tag: DynamicTag) -> Option<usize> {
        // SAFETY: the caller's promise.
        let at = unsafe { self.value(tag) }?;
        // The loader adds the bias to these in place, if it can write there.
        Some(if at < self.bias { at + self.bias } else { at })
    }

    /// The symbols that it offers to other modules.
    ///
    /// # Safety
    /// The module must stay mapped while the result is used.
    pub unsafe fn exports<'a>(self) -> impl Iterator<Item = Export<'a>> {
        // SAFETY: the loader uses all of these tables itself, and they are as ELF lays them out.
        unsafe {
            let word = |table: usize, at: usize| *(table as *const u32).add(at) as usize;
            // The last symbol ends the chain of the bucket that starts last.
            let in_gnu_table = |table| {
                let (buckets, first) = (word(table, 0), word(table, 1));
                let start = 4 + 2 * word(table, 2);
                let last = (start..start + buckets).map(|at| word(table, at)).max()?;
                let ends_chain = |it: &usize| word(table, start + buckets + it - first) & 1 != 0;
                Some((Some(last).filter(|&it| it >= first)?..).find(ends_chain)? + 1)
            };
            let count = (self.address(DT_HASH).map(|table| word(table, 1)))
                .or_else(|| in_gnu_table(self.address(DT_GNU_HASH)?));
            let tables = self.address(DT_SYMTAB).zip(self.address(DT_STRTAB));
            (0..count.unwrap_or(0)).filter_map(move |number| {
                let (symbols, names) = tables?;
                let slot = symbols + number * size_of::<Elf64_Sym>();
                let symbol = *(slot as *const Elf64_Sym);
                (symbol.st_shndx != 0).then(|| Export {
                    name: CStr::from_ptr((names + symbol.st_name as usize) as *const c_char),
                    slot,
                    kind: SymbolType(symbol.st_info & 0xf),
                    address: self.bias.wrapping_add(symbol.st_value as usize),
                    size: symbol.st_size as usize,
                })
            })
        }
    }

    /// # Safety
    /// The module must stay mapped meanwhile.
    pub unsafe fn each_import(self, mut visit: impl FnMut(Import)) {
        // SAFETY: the loader uses all of these tables itself, and they are as ELF lays them out.
        unsafe {
            let (value, address) = (|tag| self.value(tag), |tag| self.address(tag));
            let relocations = |table, size| match (address(table), value(size)) {
                (Some(table), Some(size @ 1..)) => std::slice::from_raw_parts(
                    table as *const Relocation,
                    size / size_of::<Relocation>(),
                ),
                _ => &[],
            };
            let (Some(symbols), Some(names)) = (address(DT_SYMTAB), address(DT_STRTAB)) else {
                return;
            };
            let plt = relocations(DT_JMPREL, DT_PLTRELSZ);
            // Those that name no symbol come first, and are most of a large library's.
            let named = relocations(DT_RELA, DT_RELASZ)
                .iter()
                .skip(value(DT_RELACOUNT).unwrap_or(0));
            for relocation in named.chain(plt) {
                let is_data = match RelocationType(relocation.kind) {
                    R_X86_64_GLOB_DAT | R_X86_64_JUMP_SLOT => false,
                    R_X86_64_64 if relocation.addend == 0 => true,
                    _ => continue,
                };
                let symbol = &*(symbols as *const Elf64_Sym).add(relocation.symbol as usize);
                if symbol.st_shndx == 0 {
                    let name = CStr::from_ptr((names + symbol.st_name as usize) as *const c_char);
                    visit(Import {
                        name,
                        slot: self.bias + relocation.offset,
                        is_data,
                        is_weak: symbol.st_info >> 4 == STB_WEAK.0
                            && RelocationType(relocation.kind) != R_X86_64_JUMP_SLOT,
                    });
                }
            }
        }
    }
}
