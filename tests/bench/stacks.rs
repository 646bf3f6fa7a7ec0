//! Capturing and storing a stack of 20 frames.

use std::hint::black_box;

use crate::{Target, best_of, heap, row, stack, time};

const FRAMES: usize = 20;

#[inline(always)]
fn capture_here() -> devsan_shadow::StackId {
    stack::capture(black_box(64), || false)
}

/// What the peer is timed on: the unwinding alone, into a buffer that is there already.
#[inline(never)]
fn by_backtrace(addresses: &mut Vec<usize>) {
    addresses.clear();
    backtrace::trace(|frame| {
        addresses.extend((frame.ip() as usize).checked_sub(1));
        true
    });
}

/// Runs `work` beneath `levels` more frames. Each bit of `path` picks one of two call sites.
#[inline(never)]
fn beneath(levels: usize, path: usize, work: &mut dyn FnMut()) {
    if levels == 0 {
        work();
        black_box(0);
    } else if path & 1 == 0 {
        // Unlike on both sides, or the compiler would make one call of the two.
        black_box(1u8);
        beneath(levels - 1, path >> 1, work);
        black_box(1u8);
    } else {
        black_box(2u64);
        beneath(levels - 1, path >> 1, work);
        black_box(2u64);
    }
}

pub fn capture() {
    let mut addresses = Vec::with_capacity(64);
    let mut ours = Vec::new();
    let mut compare = |levels| {
        beneath(levels, 0, &mut || {
            by_backtrace(&mut addresses);
            let calls = &stack::get(capture_here()).unwrap().frames;
            ours = calls.iter().map(|call| call.address).collect();
        });
        // They differ in the unwinder's own frame, and in where this closure called it.
        assert!(addresses.ends_with(&ours[2..]) && addresses.len() == ours.len());
        ours.len()
    };
    let levels = FRAMES - compare(0);
    assert_eq!(compare(levels), FRAMES);

    for (paths, name) in [(1, "the same each time"), (256, "one of 256")] {
        let mut distinct = std::collections::HashSet::new();
        (0..paths)
            .for_each(|path| beneath(levels, path, &mut || _ = distinct.insert(capture_here())));
        assert_eq!(distinct.len(), paths);

        let mut state = 4;
        let mut each = |work: &mut dyn FnMut()| {
            time(200, || {
                beneath(levels, crate::random(&mut state, paths), work)
            })
        };
        let mut round = 0;
        let [calls, peer, ours] = best_of(400, |contestant| match contestant {
            0 => each(&mut || ()),
            1 => each(&mut || by_backtrace(&mut addresses)),
            _ => {
                round += 1;
                let mut capture = || _ = black_box(capture_here());
                let (nanoseconds, allocations) = heap::count(|| each(&mut capture));
                assert!(round < 100 || allocations == 0, "a warm capture allocated");
                nanoseconds
            }
        });
        let (peer, ours) = (peer - calls, ours - calls);
        row(
            &format!("capture and store a {FRAMES}-frame stack, {name}"),
            &format!("`backtrace` {peer:.0} ns"),
            &format!("{ours:.0} ns"),
            (peer / ours, "× faster"),
            Target::AtLeast(5.0),
        );
    }
}
