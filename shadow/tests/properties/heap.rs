//! The records of the host's heap, under an allocator that reuses addresses in every way.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::sync::atomic::AtomicU64;

use devsan_shadow::Span;
use devsan_shadow::heap::{
    Blocks, HeapBlock, InHeap, LostTrack, Maker, Marking, RUN, Store, Trace,
};
use proptest::prelude::*;

#[derive(Default)]
struct Runs(RefCell<BTreeMap<u64, &'static [AtomicU64; RUN]>>);

impl Store for Runs {
    fn run(&self, number: u64) -> Option<&[AtomicU64; RUN]> {
        self.0.borrow().get(&number).copied()
    }

    fn make_run(&self, number: u64) -> Option<&[AtomicU64; RUN]> {
        let make = || {
            let words: Vec<_> = (0..RUN).map(|_| AtomicU64::new(0)).collect();
            (&*words.leak()).try_into().unwrap()
        };
        Some(self.0.borrow_mut().entry(number).or_insert_with(make))
    }

    fn numbers(&self) -> Vec<u64> {
        self.0.borrow().keys().copied().collect()
    }
}

/// A little below the end of a run of every level.
const BASE: u64 = (1 << 46) - 4096;

fn block(start: u64, len: u64) -> HeapBlock {
    HeapBlock::new(Span::new(start, len), Maker::Program, Trace(len))
}

fn spans() -> impl Strategy<Value = Span> {
    let near = (0..1000u64, prop_oneof![1..=8u64, 9..3000u64]);
    let far = (0..100_000u64, 1000..5_000_000u64);
    prop_oneof![4 => near, 1 => far].prop_map(|(place, len)| {
        let start = BASE + 8 * place;
        Span::new(if len > 8 { start / 16 * 16 } else { start }, len)
    })
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 24, ..crate::seeded() })]

    /// Each new block first frees those in its way.
    #[test]
    fn live_blocks_are_judged_exactly(wanted in prop::collection::vec(spans(), 1..80)) {
        let (blocks, mut live) = (Blocks(Runs::default()), Vec::<Span>::new());
        for span in wanted {
            for old in live.extract_if(.., |other| other.intersection(span).is_some()) {
                blocks.entry(old.start).unwrap().end(Trace(7));
                prop_assert!(matches!(blocks.locate(old), InHeap::Freed(it) if it.span == old));
            }
            let new = block(span.start, span.len);
            prop_assert_eq!(blocks.insert(new), Ok(()));
            live.push(span);
            for &Span { start, len } in &live {
                let (whole, half) = (block(start, len), len / 2);
                prop_assert_eq!(blocks.locate(Span::new(start + half, len - half)), InHeap::Inside(whole));
                prop_assert_eq!(blocks.locate(Span::new(start + half, len - half + 1)), InHeap::Astride(whole));
            }
        }
        let mut listed = Vec::new();
        blocks.each_live(|block| listed.push(block.span));
        listed.sort_by_key(|span| span.start);
        live.sort_by_key(|span| span.start);
        prop_assert_eq!(listed, live);
        prop_assert_eq!(blocks.locate(Span::new(BASE - 64, 64)), InHeap::Unknown);
    }
}

#[test]
fn a_missed_free_accuses_no_later_block_and_is_noticed() {
    let blocks = Blocks(Runs::default());
    blocks.insert(block(BASE + 64, 32)).unwrap();
    let over = block(BASE, 2000);
    blocks.insert(over).unwrap();
    assert_eq!(
        blocks.locate(Span::new(BASE + 64, 500)),
        InHeap::Inside(over)
    );
    assert_eq!(blocks.insert(block(BASE, 3000)), Err(LostTrack::MissedFree));
}

#[test]
fn an_older_block_excuses_only_until_another_is_seen_in_its_place() {
    let blocks = Blocks(Runs::default());
    let older = HeapBlock {
        maker: Maker::Unknown,
        ..block(BASE, 2000)
    };
    let (newer, overrun) = (block(BASE + 64, 32), Span::new(BASE + 64, 40));
    blocks.insert(older).unwrap();
    assert_eq!(blocks.locate(overrun), InHeap::Unknown);
    blocks.insert(newer).unwrap();
    assert_eq!(blocks.locate(overrun), InHeap::Astride(newer));
    blocks.entry(BASE + 64).unwrap().end(Trace(7));
    assert!(matches!(blocks.locate(newer.span), InHeap::Freed(_)));
}

#[test]
fn a_search_goes_through_the_programs_blocks_and_not_a_runtimes() {
    let blocks = [
        (100, Maker::Program),
        (200, Maker::Runtime),
        (300, Maker::Program),
    ];
    let blocks = blocks.map(|(start, maker)| (Span::new(start, 16), maker));
    let buffers = [1000, 2000, 3000].map(|start| Span::new(start, 100));
    let readable = [buffers[0], Span::new(500, 100)];
    let mut marking = Marking::new(blocks.into(), &buffers, &readable);
    let pointers = [
        (100, 1099),
        (200, 3000),
        (300, 3000),
        (1000, 500),
        (500, 2000),
    ];
    let pointers = BTreeMap::from(pointers);
    [108, 200, 316, 3100]
        .into_iter()
        .for_each(|root| marking.visit(root));
    while let [span] = marking.unread()[..] {
        marking.visit(pointers[&span.start]);
    }
    assert_eq!(
        buffers.map(|buffer| marking.has_reached(buffer)),
        [true, true, false]
    );
}
