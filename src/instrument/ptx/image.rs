//! Finds the PTX in what a program gives the driver to load.

use std::io::Read;

use object::elf::ELFMAG;
use object::{Object, ObjectSection};

const FAT_BINARY: [u8; 4] = 0xba55_ed50_u32.to_le_bytes();

const KIND_PTX: u64 = 1;
const KIND_CUBIN: u64 = 2;
const FLAG_LZ4: u64 = 0x2000;
const FLAG_ZSTD: u64 = 0x8000;
/// As in `sm_90a`: the code is for that very GPU, and the driver prefers it there.
const FLAG_EXACT_TARGET: u64 = 0x10_0000;

/// A damaged header must not make devsan ask for more memory than this.
const LARGEST: u64 = 1 << 30;

pub struct Code {
    pub text: String,
    /// The cubin that the text is from, if it is. Only its tables then have the lines of the source.
    pub cubin: Option<Vec<u8>>,
}

/// One of the images in a fat binary.
struct Entry<'a> {
    kind: u64,
    target: u32,
    flags: u64,
    payload: &'a [u8],
    /// Once it is decompressed.
    size: u64,
}

/// The PTX of the code that a GPU runs, in a fat binary, a cubin or PTX itself. `capability` is 90 for `sm_90`.
///
/// PTX for another target will not do: its source may have been another, by `__CUDA_ARCH__`.
pub fn code_in(image: &[u8], capability: u32) -> Option<Code> {
    if !image.starts_with(&FAT_BINARY) {
        return text_in(image.into());
    }
    let entries: Vec<_> = entries(image)?.collect();
    let best = |kind, fits: &dyn Fn(&Entry) -> bool| {
        let usable = entries
            .iter()
            .filter(|entry| entry.kind == kind && entry.runs_on(capability) && fits(entry));
        usable.max_by_key(|entry| entry.rank())
    };
    let entry = match best(KIND_CUBIN, &|cubin| cubin.target / 10 == capability / 10) {
        // The copy in a cubin has lost the lines of its source.
        Some(cubin) => best(KIND_PTX, &|ptx| ptx.rank() == cubin.rank()).unwrap_or(cubin),
        None => best(KIND_PTX, &|_| true)?,
    };
    text_in(entry.contents()?)
}

/// A cubin that was built with `-lineinfo` or `-G` has its PTX, with a zero for each line's end.
fn text_in(image: Vec<u8>) -> Option<Code> {
    if !image.starts_with(&ELFMAG) {
        let text = String::from_utf8_lossy(image.split(|&byte| byte == 0).next()?).into();
        return Some(Code { text, cubin: None });
    }
    let text = object::File::parse(&*image)
        .ok()?
        .section_by_name(".nv_debug_ptx_txt")?
        .data()
        .ok()?;
    Some(Code {
        text: String::from_utf8_lossy(text).replace('\0', "\n"),
        cubin: Some(image),
    })
}

/// The driver is not told the size of an image. `first` gives so many of its bytes, and is asked for none that a
/// whole image of its kind lacks. `None` stands for text, which ends at a zero.
pub fn size_of_image<'a>(first: impl Fn(usize) -> &'a [u8]) -> Option<usize> {
    let size = if first(4) == FAT_BINARY {
        field::<8>(first(16), 8)?.checked_add(field::<2>(first(16), 6)?)
    } else if first(4) == ELFMAG {
        // The tables of its segments and its sections come last.
        let header = first(64);
        let end = |table, entry, count| {
            field::<8>(header, table)?
                .checked_add(field::<2>(header, entry)? * field::<2>(header, count)?)
        };
        end(32, 54, 56).max(end(40, 58, 60))
    } else {
        None
    };
    size.map(|size| size as usize)
}

fn field<const SIZE: usize>(header: &[u8], at: usize) -> Option<u64> {
    let mut bytes = [0; 8];
    bytes[..SIZE].copy_from_slice(header.get(at..)?.first_chunk::<SIZE>()?);
    Some(u64::from_le_bytes(bytes))
}

fn entries(fat_binary: &[u8]) -> Option<impl Iterator<Item = Entry<'_>>> {
    let (header_size, size) = (field::<2>(fat_binary, 6)?, field::<8>(fat_binary, 8)?);
    let mut rest = fat_binary
        .get(header_size as usize..)?
        .get(..size as usize)?;
    Some(std::iter::from_fn(move || {
        let (header, after) = rest.split_at_checked(field::<4>(rest, 4)? as usize)?;
        let (padded, after) = after.split_at_checked(field::<8>(header, 8)? as usize)?;
        rest = after;
        let (flags, compressed_size) = (field::<8>(header, 40)?, field::<4>(header, 16)?);
        Some(Entry {
            kind: field::<2>(header, 0)?,
            target: field::<4>(header, 28)? as u32,
            flags,
            payload: if flags & (FLAG_LZ4 | FLAG_ZSTD) == 0 {
                padded
            } else {
                padded.get(..compressed_size as usize)?
            },
            size: field::<8>(header, 56)?,
        })
    }))
}

impl Entry<'_> {
    fn runs_on(&self, capability: u32) -> bool {
        self.target == capability || self.target < capability && self.flags & FLAG_EXACT_TARGET == 0
    }

    fn rank(&self) -> (u32, u64) {
        (self.target, self.flags & FLAG_EXACT_TARGET)
    }

    fn contents(&self) -> Option<Vec<u8>> {
        let size = Some(self.size).filter(|&size| size <= LARGEST)?;
        if self.flags & FLAG_LZ4 != 0 {
            lz4_flex::block::decompress(self.payload, size as usize).ok()
        } else if self.flags & FLAG_ZSTD != 0 {
            let (decoder, mut contents) = (
                ruzstd::decoding::StreamingDecoder::new(self.payload).ok()?,
                Vec::new(),
            );
            decoder
                .take(size)
                .read_to_end(&mut contents)
                .ok()
                .map(|_| contents)
        } else {
            Some(self.payload.into())
        }
    }
}
