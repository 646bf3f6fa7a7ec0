//! What a loaded module takes from the others, read from its dynamic section.

use std::ffi::{CStr, c_char};

use libc::{Elf64_Phdr, Elf64_Sym, dl_phdr_info};
use object::elf::{
    DT_JMPREL, DT_PLTRELSZ, DT_RELA, DT_RELASZ, DT_STRTAB, DT_SYMTAB, DynamicTag, R_X86_64_64,
    R_X86_64_GLOB_DAT, R_X86_64_JUMP_SLOT, RelocationType,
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
    /// The module must stay mapped meanwhile.
    pub unsafe fn each_import(self, mut visit: impl FnMut(Import)) {
        // SAFETY: the loader uses all of these tables itself, and they are as ELF lays them out.
        unsafe {
            let value = |tag: DynamicTag| {
                let entries = (0..).map(|at| *(self.dynamic as *const [u64; 2]).add(at));
                let mut entries = entries.take_while(|&[tag, _]| tag != 0);
                entries
                    .find(|entry| entry[0] as i64 == tag.0)
                    .map(|[_, value]| value as usize)
            };
            // The loader adds the bias to these in place, if it can write there.
            let address =
                |tag| value(tag).map(|at| if at < self.bias { at + self.bias } else { at });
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
            for relocation in relocations(DT_RELA, DT_RELASZ).iter().chain(plt) {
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
                    });
                }
            }
        }
    }
}
