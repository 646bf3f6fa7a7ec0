//! The bytes that HIP's 2D and 3D copies touch.

use devsan_shadow::Region;

use super::abi::*;
use super::context;
use crate::checker::Sides;
use crate::sys::In;

/// `region` gives `None` for a side that is an array, which has no address.
fn sides<S>(dst: S, src: S, region: impl Fn(S) -> Option<Region>) -> Sides {
    Sides {
        to: region(dst),
        from: region(src),
    }
}

fn is_hip_5() -> bool {
    context::major_version() == 5
}

/// HIP takes a pitch or a height of 0 to mean that there are no gaps.
fn volume(start: Pointer, pitch: u64, height: u64, [width, rows, slices]: [u64; 3]) -> Region {
    let row_pitch = if pitch == 0 { width } else { pitch };
    let slice_pitch = row_pitch.saturating_mul(if height == 0 { rows } else { height });
    Region {
        start,
        width,
        rows,
        row_pitch,
        slices,
        slice_pitch,
    }
}

impl Pitched {
    pub fn region(self, extent: Triple) -> Region {
        volume(self.address, self.pitch, self.height, extent.0)
    }
}

impl PitchedCopy {
    /// With an array on one side the extent counts its elements, so this is the least that is copied.
    pub fn sides(self) -> Sides {
        sides(self.dst, self.src, |side| {
            let [x, y, z] = side.position.0;
            (side.pitched.address != 0).then(|| side.pitched.region(self.extent).at(x, y, z))
        })
    }
}

impl recent::PeerCopy {
    pub fn sides(self) -> Sides {
        let Self {
            src, dst, extent, ..
        } = self;
        PitchedCopy {
            src,
            dst,
            extent,
            kind: 0,
        }
        .sides()
    }
}

impl recent::BatchCopy {
    /// As for a [`PitchedCopy`], this is the least that is copied.
    pub fn sides(self) -> Sides {
        sides(self.dst, self.src, |side| {
            (side.kind == recent::OPERAND_POINTER)
                .then(|| volume(side.address, side.pitch, side.height, self.extent.0))
        })
    }
}

impl Place {
    fn address(self) -> Option<Pointer> {
        let types = if is_hip_5() {
            MEMORY_TYPES_5
        } else {
            MEMORY_TYPES_6
        };
        let is_host = self.memory_type == types.host;
        (self.memory_type != types.array).then_some(if is_host { self.host } else { self.device })
    }
}

impl Copy2d {
    pub fn sides(self) -> Sides {
        sides(self.dst, self.src, |side| {
            let extent = [self.width, self.height, 1];
            Some(volume(side.place.address()?, side.pitch, 0, extent).at(side.x, side.y, 0))
        })
    }
}

impl<N: Copy + Into<u64>> Copy3d<N> {
    fn sides(self) -> Sides {
        sides(self.dst, self.src, |side| {
            let (pitch, height) = (side.pitch.into(), side.height.into());
            let [x, y, z] = side.position.map(N::into);
            Some(
                volume(
                    side.place.address()?,
                    pitch,
                    height,
                    self.extent.map(N::into),
                )
                .at(x, y, z),
            )
        })
    }
}

/// A `HIP_MEMCPY3D`, of the version that is loaded.
pub enum AnyCopy3d {}

pub fn sides_3d(copy: In<AnyCopy3d>) -> Option<Sides> {
    // SAFETY: that is what the type stands for.
    unsafe {
        match is_hip_5() {
            true => copy.cast::<Copy3d<u32>>().get().map(Copy3d::sides),
            false => copy.cast::<Copy3d<u64>>().get().map(Copy3d::sides),
        }
    }
}
