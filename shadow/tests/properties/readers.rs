//! Readers of the index beside its writer.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use devsan_shadow::{Limits, Located, Origin, Span};

use crate::{LIMITS, buffer, free_call, shadow_with_device};

#[test]
fn a_reader_is_right_or_unsure_while_the_tree_is_rebuilt_around_it() {
    let (mut shadow, device) = shadow_with_device(Limits {
        history: 0,
        ..LIMITS
    });
    let steady = Span::new(0x7f00_0000_1000, 16);
    let id = shadow
        .insert(buffer(steady, device, Origin::Allocated))
        .unwrap();
    let (index, done) = (shadow.index(), AtomicBool::new(false));

    std::thread::scope(|scope| {
        scope.spawn(|| {
            while !done.load(Relaxed) {
                let inside = index.locate(steady);
                assert!(inside == Located::Inside(id) || inside == Located::Unsure);
                assert_eq!(index.locate(Span::new(steady.start, 17)), Located::Unsure);
            }
        });
        for round in 0..30_000 {
            let neighbour = Span::new(steady.start ^ 1 << (4 + round % 60), 16);
            shadow.insert(buffer(neighbour, device, Origin::Allocated));
            let (freed, _) = shadow.free(free_call(neighbour.start)).unwrap();
            crate::release(&mut shadow, freed);
        }
        done.store(true, Relaxed);
    });
    assert_eq!(index.locate(steady), Located::Inside(id));
}
