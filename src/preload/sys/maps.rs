//! The kernel's list of this process's mappings.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use devsan_shadow::Span;

pub struct Maps(Vec<u8>);

pub struct Mapping<'a> {
    pub span: Span,
    /// The path of its file, a label such as `[stack]`, or nothing.
    pub name: &'a OsStr,
}

impl Maps {
    /// It is read through the thread, as `/proc/self` lists none once the first thread has ended.
    pub fn read() -> Self {
        Self(std::fs::read("/proc/thread-self/maps").unwrap_or_default())
    }

    pub fn iter(&self) -> impl Iterator<Item = Mapping<'_>> {
        self.0.split(|&byte| byte == b'\n').filter_map(|line| {
            let mut fields = line.splitn(6, |&byte| byte == b' ');
            let (start, end) = str::from_utf8(fields.next()?).ok()?.split_once('-')?;
            let (start, end) = (
                u64::from_str_radix(start, 16).ok()?,
                u64::from_str_radix(end, 16).ok()?,
            );
            let name = fields.nth(4).unwrap_or_default().trim_ascii_start();
            Some(Mapping {
                span: Span::new(start, end - start),
                name: OsStr::from_bytes(name.strip_suffix(b" (deleted)").unwrap_or(name)),
            })
        })
    }

    pub fn at(&self, address: u64) -> Option<Mapping<'_>> {
        self.iter().find(|mapping| mapping.span.contains(address))
    }
}
