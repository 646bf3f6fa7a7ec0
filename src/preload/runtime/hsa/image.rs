//! Images. They lie in the program's own buffers, and are copied to and from others.

use devsan_shadow::{Region, Span};

use super::abi::*;
use super::{ROCR, copy, unless_from_hip};
use crate::checker::{Call, Sides, unless_refused};
use crate::process::checker;
use crate::process::hook::hooks;
use crate::sys::In;

hooks! { pub static HOOKS in ROCR, exported = true;
    fn hsa_ext_image_create(agent: Handle, desc: Pointer, data: Pointer, access: u32, out: Pointer) -> Status =
        |call, pass, _| create(call, data, pass);
    fn hsa_ext_image_create_with_layout(
        agent: Handle, desc: Pointer, data: Pointer, access: u32, layout: u32, row: u64, slice: u64, out: Pointer,
    ) -> Status = |call, pass, _| create(call, data, pass);
    fn hsa_amd_image_create(
        agent: Handle, desc: Pointer, layout: Pointer, data: Pointer, access: u32, out: Pointer,
    ) -> Status = |call, pass, _| create(call, data, pass);

    fn hsa_ext_image_import(agent: Handle, src: Pointer, row: u64, slice: u64, image: Handle, part: In<ImageRegion>) -> Status =
        |call, pass, _| unless_from_hip(pass, || copy::blocking(call, Sides::reading(least(src, [row, slice], part)), pass));
    fn hsa_ext_image_export(agent: Handle, image: Handle, dst: Pointer, row: u64, slice: u64, part: In<ImageRegion>) -> Status =
        |call, pass, _| unless_from_hip(pass, || copy::blocking(call, Sides::writing(least(dst, [row, slice], part)), pass));
}

fn create(call: &Call, data: Pointer, real: impl Fn() -> Status + Copy) -> Status {
    unless_from_hip(real, || {
        unless_refused(checker().range(call, Span::new(data, 1)), real)
    })
}

/// The memory side of a copy, were each pixel one byte. ROCr does not tell an image's format.
fn least(start: Pointer, [row, slice]: [u64; 2], part: In<ImageRegion>) -> Region {
    let [width, rows, slices] = part.get().map_or([0; 3], |it| it.range.map(u64::from));
    let row_pitch = row.max(width);
    let slice_pitch = slice.max(row_pitch.saturating_mul(rows));
    Region {
        start,
        width,
        rows,
        row_pitch,
        slices,
        slice_pitch,
    }
}
