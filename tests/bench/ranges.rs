//! One range check, on the index that every hook asks first.

use std::collections::BTreeMap;
use std::sync::{Arc, Barrier};

use devsan_shadow::{
    Buffer, Family, Heap, Id, Index, Limits, Located, Origin, PAGE, Place, RuntimeId, Shadow, Site,
    Span, StackId,
};
use parking_lot::Mutex;

use crate::{Target, best_of, heap, random, row, time};

/// Few enough for a round to fit between two interruptions.
const CHECKS: usize = 2_000;

/// Padded buffers of 1 byte to 64 KiB, side by side, as a driver hands them out.
fn buffers(count: usize) -> (Arc<Index>, Vec<Span>) {
    let mut shadow = Shadow::new(Limits {
        poison: 0,
        quarantine: 0,
        is_elastic: false,
        history: 0,
    });
    let device = shadow.attach(
        Place {
            context: None,
            gpu: Id(RuntimeId(0), 0),
            heap: Heap::Main,
        },
        |len| len,
    );
    let site = Site {
        call: &"allocate",
        stack: StackId::NONE,
        thread: 1,
    };
    let (mut next, mut state) = (0x7f00_0000_0000, 1);
    let insert = |_| {
        let user = Span::new(next + PAGE, 1 + random(&mut state, 1 << 16) as u64);
        let block = Span::new(next, user.len.next_multiple_of(PAGE) + 2 * PAGE);
        next += block.len;
        let mut buffer = Buffer::new(user, device, Origin::Allocated, Family(&"free"), site);
        buffer.block = block;
        shadow.insert(buffer).unwrap();
        user
    };
    let spans = (0..count).map(insert).collect();
    (shadow.index(), spans)
}

/// The second halves of buffers chosen at random. Read in order, they cost no cache miss.
fn queries(spans: &[Span], state: &mut u64) -> Vec<Span> {
    let half = |span: Span| Span::new(span.start + span.len / 2, span.len.div_ceil(2));
    (0..CHECKS)
        .map(|_| half(spans[random(state, spans.len())]))
        .collect()
}

fn check_all(queries: &[Span], is_inside: impl Fn(Span) -> bool) -> f64 {
    let mut queries = queries.iter().cycle();
    let check = || assert!(is_inside(*queries.next().unwrap()));
    let (nanoseconds, allocations) = heap::count(|| time(CHECKS, check));
    assert_eq!(allocations, 0, "a range check allocated");
    nanoseconds
}

fn is_inside(index: &Index, span: Span) -> bool {
    matches!(index.locate(span), Located::Inside(_))
}

pub fn one_thread() {
    for (count, name) in [(1_000, "1,000"), (1_000_000, "1,000,000")] {
        let (index, spans) = buffers(count);
        // Filled one by one, as allocations would, with what the index answers for each.
        let mut tree = BTreeMap::new();
        for &span in &spans {
            let Located::Inside(buffer) = index.locate(span) else {
                panic!("{span:?} is lost");
            };
            tree.insert(span.start, (span.len, buffer));
        }
        let tree = Mutex::new(tree);
        let in_tree = |span: Span| {
            let tree = tree.lock();
            let before = tree.range(..=span.start).next_back();
            before.is_some_and(|(&start, &(len, _))| Span::new(start, len).covers(span))
        };
        let mut state = 2;
        let [peer, ours] = best_of(500, |contestant| {
            match (contestant, queries(&spans, &mut state)) {
                (0, queries) => check_all(&queries, in_tree),
                (_, queries) => check_all(&queries, |span| is_inside(&index, span)),
            }
        });
        row(
            &format!("range check, {name} live buffers"),
            &format!("locked `BTreeMap` {peer:.0} ns"),
            &format!("{ours:.1} ns"),
            (peer / ours, "× faster"),
            Target::AtLeast(2.0),
        );
    }
}

pub fn all_cores() {
    const EACH: usize = 1_000;
    const REPEATS: usize = 200;
    let cores = std::thread::available_parallelism().unwrap().get();
    let (index, spans) = buffers(EACH * cores);
    let shares: Vec<_> = spans
        .chunks(EACH)
        .map(|share| queries(share, &mut 3))
        .collect();
    let [alone, together] = best_of(100, |contestant| {
        let shares = &shares[..[1, cores][contestant]];
        let barrier = Barrier::new(shares.len());
        let run = |share: &[Span]| {
            barrier.wait();
            let start = std::time::Instant::now();
            (0..REPEATS).for_each(|_| _ = check_all(share, |span| is_inside(&index, span)));
            (start, std::time::Instant::now())
        };
        // From the first start to the last end, so that threads that took turns do not count.
        let (starts, ends): (Vec<_>, Vec<_>) = std::thread::scope(|scope| {
            let threads: Vec<_> = shares
                .iter()
                .map(|share| scope.spawn(|| run(share)))
                .collect();
            threads
                .into_iter()
                .map(|thread| thread.join().unwrap())
                .unzip()
        });
        let elapsed = *ends.iter().max().unwrap() - *starts.iter().min().unwrap();
        elapsed.as_nanos() as f64 / (REPEATS * CHECKS) as f64
    });
    row(
        &format!("range checks on all {cores} cores"),
        &format!("one thread {alone:.1} ns"),
        &format!("{together:.1} ns each"),
        (alone / together, " of linear"),
        Target::AtLeast(0.85),
    );
}
