//! Buffers inside buffers: mappings in a reservation, and chunks in a pool.

use devsan_shadow::{Kind, Origin, Role, Shadow, Span};
use proptest::prelude::*;

use crate::{LIMITS, buffer, shadow_with_device, site};

fn verdict(shadow: &Shadow, start: u64, len: u64) -> Option<Kind> {
    shadow
        .check(Span::new(start, len), Role::Source)
        .err()
        .map(|finding| finding.kind())
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn a_copy_is_good_if_all_of_it_is_mapped(mapped: [bool; 8], start in 0..128u64, len in 1..60u64) {
        let (mut shadow, device) = shadow_with_device(LIMITS);
        for half in [0, 64] {
            shadow.adopt(buffer(Span::new(half, 64), device, Origin::Reserved));
        }
        for part in (0..8).filter(|&part| mapped[part as usize]) {
            shadow.adopt(buffer(Span::new(part * 16, 16), device, Origin::Mapped));
        }
        let good = (start..start + len).all(|at| mapped.get(at as usize / 16) == Some(&true));
        prop_assert_eq!(verdict(&shadow, start, len), (!good).then_some(Kind::OutOfBoundsCopy));
    }
}

#[test]
fn chunks_are_buffers_and_pools_nest() {
    let (mut shadow, device) = shadow_with_device(LIMITS);
    shadow.insert(buffer(Span::new(1000, 100), device, Origin::Allocated));
    shadow.create_pool(Span::new(1000, 100));
    assert!(shadow.allocate_chunk(Span::new(1000, 40), site(1), None));
    assert!(shadow.allocate_chunk(Span::new(1040, 10), site(2), None));
    assert_eq!(verdict(&shadow, 1000, 41), Some(Kind::OutOfBoundsCopy));
    assert_eq!(
        verdict(&shadow, 1000, 100),
        None,
        "the whole pool may be cleared"
    );

    shadow.create_pool(Span::new(1000, 40));
    assert!(shadow.allocate_chunk(Span::new(1000, 4), site(3), None));
    assert_eq!(shadow.destroy_pool(1000).unwrap()[0].bytes, 4);

    shadow.free_chunk(1000, site(4), None).unwrap();
    assert_eq!(verdict(&shadow, 1000, 1), Some(Kind::UseAfterFree));
    assert_eq!(
        shadow.free_chunk(1000, site(5), None).unwrap_err().kind(),
        Kind::DoubleFree
    );
    let leaks = shadow.leaks();
    assert_eq!(
        leaks.iter().map(|leak| leak.bytes).collect::<Vec<_>>(),
        [10]
    );
}
