//! Padding, regions and patterns, against byte-by-byte answers.

use std::collections::BTreeSet;

use devsan_shadow::{Damage, DeviceId, Origin, PAGE, Padding, Pattern, Piece, Region, Span};
use proptest::prelude::*;

fn region() -> impl Strategy<Value = Region> {
    (0..200u64, 0..9u64, 0..4u64, 0..9u64, 0..3u64, 0..9u64).prop_map(
        |(start, width, rows, row_gap, slices, slice_gap)| {
            let row_pitch = width + row_gap;
            let slice_pitch = rows * row_pitch + slice_gap;
            Region {
                start,
                width,
                rows,
                row_pitch,
                slices,
                slice_pitch,
            }
        },
    )
}

fn bytes_of(region: Region) -> BTreeSet<u64> {
    let mut bytes = BTreeSet::new();
    for z in 0..region.slices {
        for y in 0..region.rows {
            let row = region.start + z * region.slice_pitch + y * region.row_pitch;
            bytes.extend(row..row + region.width);
        }
    }
    bytes
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn a_padded_buffer_is_aligned_and_has_both_redzones(
        size in 1..1u64 << 34,
        redzone in 1..20_000u64,
        align in (0..24u32).prop_map(|bits| 1u64 << bits),
        granted in (0..24u32).prop_map(|bits| 1u64 << bits),
        place in 0..u64::MAX - (1 << 36),
    ) {
        let padding = Padding { front: redzone, back: redzone };
        let base = place / granted * granted;
        let block = Span::new(base, padding.block_size(size, align, granted).unwrap());
        let (user, placement) = padding.place(block, size, align);
        prop_assert_eq!(user.start % align.max(PAGE), 0);

        let mut buffer = crate::buffer(user, DeviceId::NONE, Origin::Allocated);
        (buffer.block, buffer.placement) = (block, placement);
        let [(_, front), (_, back)] = buffer.redzones().collect::<Vec<_>>()[..] else {
            panic!("two redzones")
        };
        prop_assert!(block.covers(front) && block.covers(back));
        prop_assert!(front.len >= redzone && back.len >= redzone);
        prop_assert_eq!((front.end(), user.end()), (user.start.into(), back.start.into()));
    }

    #[test]
    fn a_size_that_cannot_be_padded_does_not_wrap(short in 0..2 * PAGE) {
        let padding = Padding { front: PAGE, back: PAGE };
        prop_assert_eq!(padding.block_size(u64::MAX - short, 0, PAGE), None);
    }

    #[test]
    fn a_hull_runs_from_the_first_byte_to_the_last(region in region()) {
        let (bytes, hull) = (bytes_of(region), region.hull());
        let ends = (hull.len > 0).then(|| (hull.start, hull.last()));
        prop_assert_eq!(ends, bytes.first().copied().zip(bytes.last().copied()));
    }

    #[test]
    fn regions_overlap_only_where_they_share_a_byte(a in region(), b in region(), shift in 0..12u64) {
        for b in [b, Region { start: a.start + shift, ..a }] {
            let (ours, theirs) = (bytes_of(a), bytes_of(b));
            let expected = ours.intersection(&theirs).next().filter(|_| ours != theirs);
            prop_assert_eq!(a.overlap(b).map(|shared| shared.start), expected.copied());
        }
    }

    #[test]
    fn pieces_write_exactly_the_pattern(start in 0..u64::MAX - 64, len in 0..40u64) {
        let mut expected = vec![0; len as usize];
        Pattern::CANARY.write(start, &mut expected);
        let mut memory = vec![0; len as usize];
        for piece in Pattern::CANARY.pieces(Span::new(start, len)) {
            let (address, bytes) = match piece {
                Piece::Byte { address, value } => (address, vec![value]),
                Piece::Words { address, count } => {
                    prop_assert_eq!(address % 4, 0);
                    (address, Pattern::CANARY.0.to_le_bytes().repeat(count as usize))
                }
            };
            memory[(address - start) as usize..][..bytes.len()].copy_from_slice(&bytes);
        }
        prop_assert_eq!(Damage::find(start, &memory), None);
        prop_assert_eq!(memory, expected);
    }

    #[test]
    fn damage_is_exact_to_the_byte(
        start in 0..u64::MAX - 200,
        changed in prop::collection::btree_set(0..100usize, 1..4),
    ) {
        let mut memory = vec![0; 100];
        Pattern::CANARY.write(start, &mut memory);
        changed.iter().for_each(|&at| memory[at] ^= 1);
        let (first, last) = (*changed.first().unwrap(), *changed.last().unwrap());
        let damage = Damage::find(start, &memory).unwrap();
        prop_assert_eq!(damage.span, Span::new(start + first as u64, (last - first + 1) as u64));
        prop_assert!(memory[first..=last].starts_with(&damage.bytes));
    }
}

#[test]
fn adding_zero_changes_the_canary() {
    let canary = std::hint::black_box(f32::from_bits(Pattern::CANARY.0));
    assert_ne!(
        (canary + std::hint::black_box(0.0)).to_bits(),
        Pattern::CANARY.0
    );
}

#[test]
fn a_guarded_buffer_touches_its_guard_and_its_redzones_are_mapped() {
    const GRANULE: u64 = 64 << 10;
    let sizes = [
        1,
        1000,
        1024,
        GRANULE - 4096,
        GRANULE - 1,
        GRANULE,
        GRANULE + 1,
    ];
    for (back, align) in [(4096, 256), (4096, 1), (0, 256), (100, GRANULE)] {
        for size in sizes {
            let padding = Padding { front: back, back };
            let mapped = Span::new(GRANULE, padding.mapped_size(size, align, GRANULE).unwrap());
            assert_eq!(mapped.len % GRANULE, 0);

            let (last, around) = padding.place_last(mapped, size, align);
            assert_eq!((last.start % align, last.len), (0, size));
            assert_eq!(last.end() + u128::from(around.back), mapped.end());
            assert!(u64::from(around.back) < align);
            assert!(u64::from(around.front) == back && last.start - back >= mapped.start);

            let (first, around) = padding.place_first(mapped, size);
            assert_eq!((first, around.front), (Span::new(mapped.start, size), 0));
            assert!((back..=mapped.len - size).contains(&around.back.into()));
        }
    }
}
