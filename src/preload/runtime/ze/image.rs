//! Images. They are not buffers, but are copied to and from buffers, in units of their pixels.

use devsan_shadow::{Family, Origin, Region, Uses};

use super::abi::{self, Box3, Desc, Handle, ImageDesc, Opaque, Status};
use super::append::Task;
use super::calls::{appends, calls};
use super::{API, device};
use crate::checker::{Call, Code, Refused, Sides};
use crate::process::checker;
use crate::sys::{In, Lock, Map, Out, map};

const FAMILY: Family = Family(&"zeImageDestroy");

calls! { pub static CALLS, exported = true;
    After fn zeImageCreate(context: Handle, gpu: Handle, desc: Desc<ImageDesc>, out: Out<Handle>) = |call, pass, _| {
        checker().with_memory(pass).on_success(|| {
            let plain = desc.fields().filter(|_| desc.extensions().next().is_none());
            IMAGES.lock().extend(plain.map(|desc| (out.value(), desc)));
            let size = desc.fields().and_then(|desc| region(0, desc, None, [0; 2])).map_or(0, |it| it.hull().len);
            checker().adopt_object(call, device::attach(context, gpu), Origin::Image, FAMILY, API.id(out.value()), size);
        })
    };
    Before fn zeImageDestroy(image: Handle) = |_, pass, _| {
        IMAGES.lock().remove(&image);
        checker().release_object(API.id(image));
        pass()
    };
}

appends! { pub static APPENDS, exported = true;
    fn zeCommandListAppendImageCopyToMemory(to: u64, image: Handle, part: In<Box3>) =
        |call| check(call, Sides::writing, to, (image, part), [0; 2]);
    fn zeCommandListAppendImageCopyFromMemory(image: Handle, from: u64, part: In<Box3>) =
        |call| check(call, Sides::reading, from, (image, part), [0; 2]);
    fn zeCommandListAppendImageCopyToMemoryExt(to: u64, image: Handle, part: In<Box3>, row: u32, slice: u32) =
        |call| check(call, Sides::writing, to, (image, part), [row, slice]);
    fn zeCommandListAppendImageCopyFromMemoryExt(image: Handle, from: u64, part: In<Box3>, row: u32, slice: u32) =
        |call| check(call, Sides::reading, from, (image, part), [row, slice]);
    fn zeCommandListAppendImageCopy(to: Handle, from: Handle) = |_| Task::other();
    fn zeCommandListAppendImageCopyRegion(to: Handle, from: Handle, to_part: Opaque, from_part: Opaque) =
        |_| Task::other();
}

static IMAGES: Lock<Map<Handle, ImageDesc>> = Lock::new(map());

/// The bytes of a pixel, by `ze_image_format_layout_t`. The layouts after these are for video.
const PIXEL: [u64; 14] = [1, 2, 4, 2, 4, 4, 8, 8, 16, 4, 4, 2, 2, 2];

fn check(
    call: &Call,
    side: fn(Region) -> Sides,
    start: u64,
    (image, part): (Handle, In<Box3>),
    pitches: [u32; 2],
) -> Result<Uses, Refused> {
    let image = IMAGES.lock().get(&image).copied();
    let known = image.and_then(|image| region(start, image, part.get(), pitches));
    // Whatever the layout, the first byte is used.
    checker().transfer_in_place(call, side(known.unwrap_or(Region::linear(start, 1))))
}

/// The memory side of a copy of `part`, or of the whole image. A pitch of zero means no gaps.
fn region(
    start: u64,
    image: ImageDesc,
    part: Option<Box3>,
    [row, slice]: [u32; 2],
) -> Option<Region> {
    let (pixels, height, depth) = match part {
        Some(part) => (part.width.into(), part.height, part.depth),
        None => (image.width, image.height, image.depth),
    };
    let (rows, slices) = match image.kind {
        abi::IMAGE_1D => (1, 1),
        abi::IMAGE_2D => (height.into(), 1),
        abi::IMAGE_3D => (height.into(), depth.into()),
        _ => return None,
    };
    let width = pixels.checked_mul(*PIXEL.get(image.format[0] as usize)?)?;
    let row_pitch = if row == 0 { width } else { row.into() };
    let slice_pitch = if slice == 0 {
        row_pitch.checked_mul(rows)?
    } else {
        slice.into()
    };
    Some(Region {
        start,
        width,
        rows,
        row_pitch,
        slices,
        slice_pitch,
    })
}
