//! Allocation, checking, freeing, quarantine and shutdown, against a list that is searched.

use std::num::NonZeroU32;

use devsan_shadow::{
    BufferRef, CacheKey, DeviceId, Fit, Heap, Kind, Limits, Located, Origin, PAGE, Place, Role,
    Shadow, Span,
};
use proptest::prelude::*;
use proptest::sample::Index;

use crate::{LIMITS, PLACE, buffer, free_call, release, shadow_with_device, site};

const BUDGET: u64 = 16 * PAGE;

#[derive(Clone, Debug)]
enum Action {
    Allocate {
        block: Span,
        front: u64,
        back: u64,
    },
    /// Near an edge of an earlier buffer.
    Free {
        which: Index,
        offset: i64,
    },
    Check {
        which: Index,
        from_end: bool,
        offset: i64,
        len: u64,
    },
    Restart,
}

/// Of every order of magnitude, crowded around the places where arithmetic breaks.
fn magnitude() -> impl Strategy<Value = u64> {
    (any::<u64>(), prop_oneof![4 => 48..64u32, 1 => 0..64u32]).prop_map(|(bits, drop)| bits >> drop)
}

fn action() -> impl Strategy<Value = Action> {
    let anchors = prop::sample::select(vec![0, 0x7f00 << 32, 1 << 63, 0xff00 << 48, u64::MAX]);
    let allocate = (
        anchors,
        magnitude(),
        any::<bool>(),
        magnitude(),
        0..3u64,
        0..3u64,
    )
        .prop_map(
            |(anchor, distance, below, len, front, back): (u64, _, _, u64, _, _)| {
                let start = if below {
                    anchor.wrapping_sub(distance)
                } else {
                    anchor.wrapping_add(distance)
                };
                let block = Span::new(start, len.min(u64::MAX - start).saturating_add(1));
                Action::Allocate {
                    block,
                    front: front * block.len.min(99) / 8,
                    back: back * block.len.min(99) / 8,
                }
            },
        );
    let offset = || prop_oneof![Just(0i64), -3..4i64, -40..40i64];
    prop_oneof![
        10 => allocate,
        6 => (any::<Index>(), offset()).prop_map(|(which, offset)| Action::Free { which, offset }),
        12 => (any::<Index>(), any::<bool>(), offset(), prop_oneof![0..5u64, magnitude()])
            .prop_map(|(which, from_end, offset, len)| Action::Check { which, from_end, offset, len }),
        1 => Just(Action::Restart),
    ]
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    Live,
    Held,
    Released,
    Ended,
}

/// Puts a freed buffer in quarantine, and does what that makes due. Returns the blocks released.
fn hold(shadow: &mut Shadow, freed: BufferRef) -> Vec<BufferRef> {
    let mut actions = shadow.hold(freed);
    actions
        .release
        .extend(shadow.evicted(&actions.evict, true).release);
    actions
        .release
        .iter()
        .for_each(|&buffer| release(shadow, buffer));
    shadow.assert_consistent();
    actions.release
}

/// What the quarantine and the cache take of their budget.
fn withheld_bytes(shadow: &Shadow) -> u64 {
    let blocks = shadow.withheld(|_| true).into_iter();
    blocks.map(|block| shadow[block].block.len.max(PAGE)).sum()
}

struct Record {
    id: BufferRef,
    user: Span,
    block: Span,
    state: State,
    /// A free of it was refused, so it is no leak.
    is_excused: bool,
}

struct Pair {
    shadow: Shadow,
    device: DeviceId,
    model: Vec<Record>,
    /// Also those that the model has dropped.
    ever: Vec<Span>,
}

fn within(span: Span, address: u64) -> bool {
    (u128::from(span.start)..u128::from(span.start) + u128::from(span.len))
        .contains(&address.into())
}

impl Pair {
    fn at(&self, address: u64) -> Option<&Record> {
        self.model
            .iter()
            .find(|record| within(record.block, address))
    }

    fn allocate(&mut self, block: Span, front: u64, back: u64) {
        let apart = |old: Span| !within(old, block.start) && !within(block, old.start);
        // A driver never hands out what devsan holds.
        if !self
            .model
            .iter()
            .all(|old| old.state != State::Held || apart(old.block))
        {
            return;
        }
        let user = Span::new(block.start + front, block.len - front - back);
        let mut new = buffer(user, self.device, Origin::Allocated);
        new.block = block;
        let id = self.shadow.insert(new).unwrap();
        self.model.retain(|old| apart(old.block));
        self.model.push(Record {
            is_excused: false,
            id,
            user,
            block,
            state: State::Live,
        });
        self.ever.push(user);
    }

    fn free(&mut self, address: u64) {
        let expected = match self.at(address) {
            Some(record) if record.user.start == address => match record.state {
                State::Live => Ok(record.id),
                State::Ended => Err(Kind::UseAfterShutdown),
                State::Held | State::Released => Err(Kind::DoubleFree),
            },
            _ => Err(Kind::BadFree),
        };
        assert_eq!(
            self.shadow
                .free(free_call(address))
                .map(|freed| freed.0)
                .map_err(|finding| finding.kind()),
            expected
        );
        let Ok(freed) = expected else {
            let named = self
                .model
                .iter_mut()
                .filter(|record| record.block.contains(address));
            return named.for_each(|record| record.is_excused = true);
        };
        self.set_state(freed, State::Held);
        let fits = self.shadow.may_quarantine(&self.shadow[freed]);
        let leaving = hold(&mut self.shadow, freed);
        assert!(if fits {
            !leaving.contains(&freed)
        } else {
            leaving == [freed]
        });
        for buffer in leaving {
            self.set_state(buffer, State::Released);
        }
        let held = self
            .model
            .iter()
            .filter(|record| record.state == State::Held);
        let held: u64 = held.map(|record| record.block.len.max(PAGE)).sum();
        assert_eq!(withheld_bytes(&self.shadow), held);
        assert!(held <= BUDGET);
    }

    fn set_state(&mut self, id: BufferRef, state: State) {
        self.model
            .iter_mut()
            .find(|record| record.id == id)
            .unwrap()
            .state = state;
    }

    fn check(&self, span: Span) {
        let last = u128::from(span.start) + u128::from(span.len.max(1)) - 1;
        let runs_into = self.at(last.try_into().unwrap_or(u64::MAX));
        let expected = match self.at(span.start) {
            _ if span.len == 0 => Ok(None),
            None if runs_into.is_some_and(|record| record.state == State::Live) => {
                Err(Kind::OutOfBoundsCopy)
            }
            None => Ok(None),
            Some(Record {
                state: State::Ended,
                ..
            }) => Err(Kind::UseAfterShutdown),
            Some(Record {
                state: State::Held | State::Released,
                ..
            }) => Err(Kind::UseAfterFree),
            Some(&Record { id, user, .. }) => {
                let inside =
                    within(user, span.start) && last.try_into().is_ok_and(|at| within(user, at));
                if inside {
                    Ok(Some(id))
                } else {
                    Err(Kind::OutOfBoundsCopy)
                }
            }
        };
        assert_eq!(
            self.shadow
                .check(span, Role::Source)
                .map_err(|finding| finding.kind()),
            expected
        );
        match (self.shadow.index().locate(span), expected) {
            (Located::Inside(buffer), _) => assert_eq!(expected, Ok(Some(buffer))),
            (Located::Outside, _) => assert_eq!(expected, Ok(None)),
            (Located::Unsure, Ok(Some(_))) => panic!("a good copy took the slow path"),
            (Located::Unsure, _) => {}
        }
    }

    fn restart(&mut self) {
        let (leaks, _) = self.shadow.end_devices(&[self.device], site(0));
        let live = self
            .model
            .iter()
            .filter(|record| record.state == State::Live && !record.is_excused)
            .count();
        assert_eq!(
            leaks.iter().map(|leak| leak.count).sum::<u64>(),
            live as u64
        );
        for record in &mut self.model {
            record.state = match record.state {
                State::Live | State::Ended => State::Ended,
                State::Held | State::Released => State::Released,
            };
        }
        assert_eq!(self.shadow.leaks(), []);
        self.device = self.shadow.attach(PLACE, |len| len);
    }
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn every_verdict_is_the_models(actions in prop::collection::vec(action(), 1..300)) {
        let (shadow, device) = shadow_with_device(Limits { quarantine: BUDGET, ..LIMITS });
        let mut pair = Pair { shadow, device, model: Vec::new(), ever: vec![Span::new(64, 64)] };
        for action in actions {
            match action {
                Action::Allocate { block, front, back } => pair.allocate(block, front, back),
                Action::Free { which, offset } => {
                    pair.free(which.get(&pair.ever).start.wrapping_add_signed(offset));
                }
                Action::Check { which, from_end, offset, len } => {
                    let near = *which.get(&pair.ever);
                    let edge = if from_end { near.last() } else { near.start };
                    pair.check(Span::new(edge.wrapping_add_signed(offset), len));
                }
                Action::Restart => pair.restart(),
            }
        }
        pair.ever.iter().for_each(|&span| pair.check(span));
    }
}

#[test]
fn history_is_bounded_and_says_so() {
    let (mut shadow, device) = shadow_with_device(Limits {
        history: 2,
        ..LIMITS
    });
    for start in [0x1000, 0x2000, 0x3000] {
        assert!(!shadow.history_full());
        shadow.insert(buffer(Span::new(start, 8), device, Origin::Allocated));
        let (freed, _) = shadow.free(free_call(start)).unwrap();
        release(&mut shadow, freed);
    }
    assert!(shadow.history_full());
    assert_eq!(
        shadow.free(free_call(0x1000)).unwrap_err().kind(),
        Kind::BadFree
    );
    assert_eq!(
        shadow.free(free_call(0x2000)).unwrap_err().kind(),
        Kind::DoubleFree
    );
}

#[test]
fn cached_blocks_stay_within_the_budget_and_come_back_oldest_first() {
    let (mut shadow, device) = shadow_with_device(Limits {
        quarantine: BUDGET,
        ..LIMITS
    });
    let class = NonZeroU32::MIN;
    for page in 1..=40 {
        let mut new = buffer(Span::new(page * PAGE, 8), device, Origin::Allocated);
        new.class = Some(class);
        shadow.insert(new);
        let (freed, _) = shadow.free(free_call(page * PAGE)).unwrap();
        hold(&mut shadow, freed);
        assert!(withheld_bytes(&shadow) <= BUDGET);
    }
    let find = |len, class| {
        let key = CacheKey {
            device,
            class,
            is_guarded: false,
            len,
            stream: None,
        };
        shadow
            .find_cached(key, len, Fit::SameSize)
            .map(|block| shadow[block].user.start)
    };
    assert_eq!(
        [find(9, class), find(8, NonZeroU32::MAX), find(8, class)],
        [None, None, Some(25 * PAGE)]
    );
}

#[test]
fn an_elastic_quarantine_recycles_a_loop_that_is_larger_than_its_budget() {
    const BUFFERS: u64 = 200;
    let mut shadow = Shadow::new(Limits {
        quarantine: BUDGET,
        is_elastic: true,
        ..LIMITS
    });
    let device = shadow.attach(
        Place {
            heap: Heap::Ordered,
            ..PLACE
        },
        |len| len,
    );
    let key = CacheKey {
        device,
        class: NonZeroU32::MIN,
        is_guarded: false,
        len: PAGE,
        stream: None,
    };
    let mut made = 0;
    for _ in 0..20 {
        let allocate = |_| {
            let cached = shadow.find_cached(key, PAGE, Fit::SameSize);
            made += u64::from(cached.is_none());
            let start = cached.map_or(made * PAGE, |block| shadow[block].user.start);
            let mut new = buffer(Span::new(start, PAGE), device, Origin::Allocated);
            new.class = Some(key.class);
            match cached {
                Some(old) => shadow.reuse(old, new),
                None => shadow.insert(new).unwrap(),
            };
            start
        };
        for start in (0..BUFFERS).map(allocate).collect::<Vec<_>>() {
            let (freed, _) = shadow.free(free_call(start)).unwrap();
            assert_eq!(hold(&mut shadow, freed), []);
        }
    }
    assert!(
        (BUFFERS + BUFFERS / 4..=BUFFERS + BUFFERS / 2).contains(&made),
        "{made}"
    );
}

#[test]
fn a_forked_child_keeps_its_parents_bounds_but_not_its_leaks() {
    let (mut shadow, device) = shadow_with_device(LIMITS);
    shadow.insert(buffer(Span::new(0x1000, 8), device, Origin::Allocated));
    shadow.forked();
    shadow.insert(buffer(Span::new(0x2000, 3), device, Origin::Allocated));
    assert!(shadow.check(Span::new(0x1000, 9), Role::Source).is_err());
    assert_eq!(
        shadow
            .leaks()
            .iter()
            .map(|leak| leak.bytes)
            .collect::<Vec<_>>(),
        [3]
    );
}
