//! Which executable or library an address is in.
//!
//! Nothing watches `dlopen` or `dlclose`, which a plugin can call behind any hook's back. Whoever
//! kept a [`Module`] asks [`Module::is_loaded`] before trusting it again.

use std::ffi::{CString, OsStr};
use std::fs::File;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use object::LittleEndian;
use object::elf::{ELF_NOTE_GNU, FileHeader64, NT_GNU_BUILD_ID};

use super::mapping::Mapping;
use super::python;
use super::table::{Table, mix};
use crate::sys::elf_note;
use crate::sys::maps::Maps;
use object::read::elf::FileHeader;

static MODULES: Table<Module, { 1 << 14 }> = Table::new();

/// One file, loaded at one address. The record outlives the mapping.
#[derive(Debug)]
pub(crate) struct Module {
    /// Absolute, wherever the program has gone since.
    pub path: PathBuf,
    /// What to subtract from an address to get the one in the file's symbols.
    pub bias: usize,
    range: Range<usize>,
    /// The loader's name for it: empty for the executable.
    name: CString,
    /// Bytes of the first page that tell this build from another, and where they start.
    signature: (usize, Box<[u8]>),
}

/// The module that is loaded at `address` now. Takes no lock with glibc 2.35 or later.
pub(crate) fn module_at(address: usize) -> Option<&'static Module> {
    let mapping = Mapping::at(address)?;
    let hash = mix(0, mapping.range.start);
    let entry = MODULES.intern(hash, |module| module.is(&mapping), || Module::new(&mapping))?;
    Some(&entry.value)
}

impl Module {
    fn new(mapping: &Mapping) -> Self {
        let name = Path::new(OsStr::from_bytes(mapping.name().to_bytes()));
        let mapped = name.is_relative().then(|| mapped_file(mapping.range.start));
        let page = mapping.first_page();
        let signature = signature(page).unwrap_or_default();
        Self {
            path: mapped.flatten().unwrap_or_else(|| name.to_owned()),
            bias: mapping.bias,
            range: mapping.range.clone(),
            name: mapping.name().to_owned(),
            signature: (signature.start, page[signature].into()),
        }
    }

    /// The last part of the path, such as `libamdhip64.so.6`.
    pub fn file_name(&self) -> &str {
        self.path.file_name().and_then(OsStr::to_str).unwrap_or("")
    }

    pub fn contains(&self, address: usize) -> bool {
        self.range.contains(&address)
    }

    pub fn range(&self) -> Range<usize> {
        self.range.clone()
    }

    pub fn is_executable(&self) -> bool {
        self.name.is_empty()
    }

    pub fn is_devsan(&self) -> bool {
        // In a unit test, this code and its callers are one module.
        !cfg!(test) && self.contains(module_at as *const () as usize)
    }

    /// Whether it stays for as long as devsan does. Python never unloads an installed package.
    pub(super) fn is_permanent(&self) -> bool {
        let is_package =
            || python::is_present() && self.path.to_string_lossy().contains("-packages/");
        self.is_executable() || self.is_devsan() || self.file_name() == "libc.so.6" || is_package()
    }

    /// Whether this is what `address`, which must be running code, belongs to now.
    pub(super) fn is_loaded(&self, address: usize) -> bool {
        Mapping::at(address).is_some_and(|mapping| self.is(&mapping))
    }

    /// A file that holds this very build, unless it was deleted or rebuilt.
    pub fn file(&self) -> Option<&Path> {
        let (start, signature) = &self.signature;
        let same_build = |path: &&Path| {
            let mut bytes = vec![0; signature.len()];
            let read = |file: File| file.read_exact_at(&mut bytes, *start as u64);
            File::open(path).and_then(read).is_ok() && bytes == **signature
        };
        let running = self
            .is_executable()
            .then_some(Path::new("/proc/thread-self/exe"));
        [&*self.path].into_iter().chain(running).find(same_build)
    }

    fn is(&self, mapping: &Mapping) -> bool {
        let (start, signature) = &self.signature;
        self.range == mapping.range
            && mapping.first_page()[*start..].starts_with(signature)
            && *self.name == *mapping.name()
    }
}

/// Where an ELF file's first page has its build ID, or else its headers.
fn signature(page: &[u8]) -> Option<Range<usize>> {
    let headers = || {
        let segments = FileHeader64::<LittleEndian>::parse(page)
            .ok()?
            .program_headers(LittleEndian, page)
            .ok()?;
        page.get(..segments.as_ptr_range().end.addr() - page.as_ptr().addr())
    };
    let bytes = elf_note(page, ELF_NOTE_GNU, NT_GNU_BUILD_ID).or_else(headers)?;
    let start = bytes.as_ptr().addr() - page.as_ptr().addr();
    Some(start..start + bytes.len())
}

/// The kernel's name for the file that is mapped at `address`.
fn mapped_file(address: usize) -> Option<PathBuf> {
    Some(PathBuf::from(Maps::read().at(address as u64)?.name)).filter(|path| path.is_absolute())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_slow_search_agrees_with_the_fast_one() {
        for address in [libc::getpid as *const (), module_at as *const ()] {
            let module = module_at(address as usize).unwrap();
            assert!(module.is(&Mapping::search(address as usize).unwrap()));
            assert_eq!(module.file(), Some(&*module.path));
        }
        assert!(module_at(8).is_none() && Mapping::search(8).is_none());
    }
}
