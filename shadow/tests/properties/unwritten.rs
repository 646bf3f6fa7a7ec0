//! The padding of structures is told from bytes that should have been written.

use devsan_shadow::{Pattern, Span, Unwritten};
use proptest::collection::vec;
use proptest::prelude::*;

const START: u64 = 0x1000;

fn fresh(len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    Pattern::UNWRITTEN.write(START, &mut bytes);
    bytes
}

/// The place of each member, as C lays them out, and the size of the structure.
fn layout(sizes: &[usize]) -> (Vec<usize>, usize) {
    let mut end = 0_usize;
    let place = |&size: &usize| {
        end = end.next_multiple_of(size) + size;
        end - size
    };
    let places = sizes.iter().map(place).collect();
    (places, end.next_multiple_of(*sizes.iter().max().unwrap()))
}

proptest! {
    #[test]
    fn padding_is_no_finding_but_a_missing_element_is(logs in vec(0..5_usize, 1..5), count in 1..40_usize, missing in 0..40_usize) {
        let sizes = Vec::from_iter(logs.iter().map(|log| 1 << log));
        let (places, stride) = layout(&sizes);
        let written = |skipped: Option<usize>| {
            let mut bytes = fresh(count * stride);
            for element in (0..count).filter(|&element| Some(element) != skipped) {
                places.iter().zip(&sizes).for_each(|(place, &size)| bytes[element * stride + place..][..size].fill(element as u8));
            }
            Unwritten::find(START, &bytes)
        };
        prop_assert_eq!(written(None), None);
        // A short copy could be one structure.
        if stride.is_multiple_of(4) && count * stride > 512 {
            let element = Span::new(START + (missing % count * stride) as u64, stride as u64);
            prop_assert!(written(Some(missing % count)).is_some_and(|found| found.longest.covers(element)));
        }
    }
}

#[test]
fn a_short_member_may_have_the_patterns_value() {
    let mut bytes = fresh(256 * 8);
    for (value, element) in (0..=255).zip(bytes.chunks_mut(8)) {
        element[0] = value;
        element[4..].fill(1);
    }
    assert_eq!(Unwritten::find(START, &bytes), None);
}

#[test]
fn every_second_float_and_the_end_of_each_row_are_not_padding() {
    for (stride, written) in [(8, 4), (1024, 512), (1024, 996)] {
        let mut bytes = fresh(4096);
        bytes
            .chunks_mut(stride)
            .for_each(|part| part[..written].fill(0));
        let found = Unwritten::find(START, &bytes).unwrap();
        assert_eq!(
            (found.bytes, found.parts),
            (
                (4096 / stride * (stride - written)) as u64,
                4096 / stride as u64
            )
        );
    }
}

#[test]
fn a_lone_word_proves_nothing_in_the_midst_of_megabytes() {
    let found = |place: usize, len: usize| {
        let mut bytes = vec![0; 8 << 20];
        Pattern::UNWRITTEN.write(0, &mut bytes[place..][..len]);
        Unwritten::find(START, &bytes).is_some()
    };
    assert!(!found(400, 4) && found(400, 8) && found((8 << 20) - 4, 4));
}

#[test]
fn padding_may_be_in_a_large_structure_or_be_written_in_some() {
    for (len, holes) in [(168, &[4][..]), (64, &[4, 20, 52])] {
        let mut bytes = vec![0; len];
        holes
            .iter()
            .for_each(|&at| Pattern::UNWRITTEN.write(0, &mut bytes[at..][..4]));
        assert_eq!(Unwritten::find(START, &bytes), None);
    }
}

#[test]
fn two_bytes_are_the_least_that_is_judged() {
    assert!(
        Unwritten::find(START, &fresh(2)).is_some() && Unwritten::find(START, &fresh(1)).is_none()
    );
}
