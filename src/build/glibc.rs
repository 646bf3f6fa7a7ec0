//! Lets a library that was linked with a new glibc load with an old one.
//!
//! A linker asks for the newest version of each function. Most versions since 2.28 only mark a move from `libdl` or
//! `libpthread` to `libc`, so those imports lose their version. One that an old glibc lacks altogether must be weak, or be defined in
//! `src/preload/sys/old_glibc.rs`.

use object::elf::{FileHeader64, VER_NDX_GLOBAL, Vernaux};
use object::read::elf::FileHeader;
use object::{LittleEndian as LE, pod};

/// That of RHEL 8 and of `manylinux_2_28`.
const OLDEST: u32 = 28;

/// Before glibc 2.34, these have some of the functions.
pub const LINK: &str =
    "-Clink-arg=-Wl,--push-state,--no-as-needed,-l:libdl.so.2,-l:libpthread.so.0,--pop-state";

fn is_too_new(version: &[u8]) -> bool {
    let minor = || {
        str::from_utf8(version.strip_prefix(b"GLIBC_2.")?)
            .ok()?
            .parse::<u32>()
            .ok()
    };
    minor().is_some_and(|minor| minor > OLDEST)
}

pub fn drop_new_versions(library: &[u8]) -> object::Result<Vec<u8>> {
    let sections = FileHeader64::<LE>::parse(library)?.sections(LE, library)?;
    let (mut result, mut dropped) = (library.to_vec(), Vec::new());
    let mut replace = |old: &[u8], new: &[u8]| {
        result[old.as_ptr().addr() - library.as_ptr().addr()..][..old.len()].copy_from_slice(new);
    };
    if let Some((files, names)) = sections.gnu_verneed(LE, library)? {
        let names = sections.strings(LE, library, names)?;
        for file in files {
            let versions: Vec<_> = file?.1.collect::<Result<_, _>>()?;
            let (new, old): (Vec<&Vernaux<LE>>, Vec<_>) = versions
                .into_iter()
                .partition(|version| version.name(LE, names).is_ok_and(is_too_new));
            // The loader demands every version of this list, used or not. So a new one becomes a second mention of an old one.
            for (version, stand_in) in new.into_iter().zip(old.iter().cycle()) {
                let mut changed = *version;
                (changed.vna_name, changed.vna_hash) = (stand_in.vna_name, stand_in.vna_hash);
                replace(pod::bytes_of(version), pod::bytes_of(&changed));
                dropped.push(version.vna_other.get(LE));
            }
        }
    }
    for symbol in sections
        .gnu_versym(LE, library)?
        .map_or(&[][..], |table| table.0)
    {
        if dropped.contains(&symbol.0.get(LE).index()) {
            replace(pod::bytes_of(symbol), &VER_NDX_GLOBAL.0.to_le_bytes());
        }
    }
    Ok(result)
}
