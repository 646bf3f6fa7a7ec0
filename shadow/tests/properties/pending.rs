//! Pending work, against a model device that runs its lanes a step at a time.

use std::collections::{HashSet, VecDeque};

use devsan_shadow::{
    BufferRef, DeviceId, Lane, Marker, Origin, Retired, Role, Shadow, Span, Step, Use, Work,
};
use proptest::prelude::*;
use proptest::sample::Index;

use crate::{LIMITS, buffer, id, shadow_with_device, site};

const LANES: u64 = 3;
const BUFFERS: usize = 3;
/// More steps than a lane keeps before it drops those that later ones speak for.
const BURST: usize = 1100;

#[derive(Clone, Debug)]
enum Action {
    Work {
        lane: u64,
        buffer: usize,
        times: usize,
    },
    /// On a new event.
    Signal {
        lane: u64,
    },
    Wait {
        lane: u64,
        event: Index,
    },
    /// The device takes steps.
    Run {
        lane: u64,
        times: usize,
    },
    /// The host asks, and learns if it is so.
    QueryEvent(Index),
    QueryLane(u64),
    Reset(Index),
    /// Whether it has been reached or not.
    Destroy(Index),
}

fn action() -> impl Strategy<Value = Action> {
    let (event, times) = (
        any::<Index>,
        || prop_oneof![30 => Just(1), 1 => Just(BURST)],
    );
    prop_oneof![
        3 => (0..LANES, 0..BUFFERS, times())
            .prop_map(|(lane, buffer, times)| Action::Work { lane, buffer, times }),
        2 => (0..LANES).prop_map(|lane| Action::Signal { lane }),
        1 => (0..LANES, event()).prop_map(|(lane, event)| Action::Wait { lane, event }),
        6 => (0..LANES, times()).prop_map(|(lane, times)| Action::Run { lane, times }),
        1 => event().prop_map(Action::QueryEvent),
        1 => (0..LANES).prop_map(Action::QueryLane),
        1 => event().prop_map(Action::Reset),
        1 => event().prop_map(Action::Destroy),
    ]
}

#[derive(Default)]
struct Gpu {
    lanes: [VecDeque<Step>; LANES as usize],
    signalled: HashSet<Marker>,
}

impl Gpu {
    /// Signals belong to the step before them, as on a copy with a completion event.
    fn run(&mut self, lane: u64) {
        let steps = &mut self.lanes[lane as usize];
        steps.pop_front_if(|step| match step {
            Step::Wait(marker) => self.signalled.contains(marker),
            step => step.work().is_some(),
        });
        while let Some(&Step::Signal(marker)) = steps.front() {
            self.signalled.insert(marker);
            steps.pop_front();
        }
    }

    fn reached(&self, marker: Marker) -> bool {
        match marker {
            Marker::Idle(lane) => self.lanes[lane.handle as usize].is_empty(),
            _ => self.signalled.contains(&marker),
        }
    }

    fn unfinished(&self) -> impl Iterator<Item = &Work> {
        self.lanes.iter().flatten().filter_map(Step::work)
    }
}

struct Host {
    shadow: Shadow,
    device: DeviceId,
    buffers: [BufferRef; BUFFERS],
}

impl Host {
    fn new() -> Self {
        let (mut shadow, device) = shadow_with_device(LIMITS);
        let insert =
            |page: u64| shadow.insert(buffer(Span::new(page << 12, 8), device, Origin::Allocated));
        let buffers = [1, 2, 3].map(insert).map(Option::unwrap);
        Self {
            shadow,
            device,
            buffers,
        }
    }

    fn lane(&self, handle: u64) -> Lane {
        Lane::new(self.device, handle)
    }

    fn copy(&self, buffer: usize, stack: u32) -> Step {
        let used = Use {
            buffer: self.buffers[buffer],
            role: Role::Source,
        };
        Step::Work(Work {
            downloads: None,
            site: site(stack),
            kernel: None,
            uses: [used].into_iter().collect(),
        })
    }

    fn submit(&mut self, lane: u64, steps: impl IntoIterator<Item = Step>) {
        self.shadow
            .submit(self.device, Some(self.lane(lane)), steps, None);
    }

    fn sees(&mut self, marker: Marker) {
        self.shadow
            .reached(marker, self.shadow.now(), &mut Retired::default());
    }
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn work_is_proved_unfinished_only_if_it_is_and_never_lost(
        actions in prop::collection::vec(action(), 1..80),
    ) {
        let (mut host, mut gpu) = (Host::new(), Gpu::default());
        let (mut events, mut destroyed) = (vec![Marker::Event(id(0))], HashSet::new());
        gpu.signalled.insert(events[0]);

        for (number, action) in (1..).zip(actions) {
            let mut submit = |lane: u64, step: Step| {
                let steps = &mut gpu.lanes[lane as usize];
                let at_once = matches!(step, Step::Signal(_)) && steps.is_empty();
                steps.push_back(step.clone());
                if at_once {
                    gpu.run(lane);
                }
                step
            };
            let usable = |event: &Index| Some(*event.get(&events)).filter(|marker| !destroyed.contains(marker));
            match &action {
                &Action::Work { lane, buffer, times } => {
                    let copy = host.copy(buffer, number);
                    host.submit(lane, (0..times).map(|_| submit(lane, copy.clone())));
                }
                &Action::Signal { lane } => {
                    let event = Marker::Event(id(number.into()));
                    host.submit(lane, [submit(lane, Step::Signal(event))]);
                    events.push(event);
                }
                Action::Wait { lane, event } => {
                    host.submit(*lane, usable(event).map(|marker| submit(*lane, Step::Wait(marker))));
                }
                &Action::Run { lane, times } => (0..times).for_each(|_| gpu.run(lane)),
                Action::QueryEvent(event) => {
                    if let Some(event) = usable(event).filter(|&marker| gpu.reached(marker)) {
                        host.sees(event);
                    }
                }
                &Action::QueryLane(lane) => {
                    let idle = Marker::Idle(host.lane(lane));
                    if gpu.reached(idle) {
                        host.sees(idle);
                    }
                }
                Action::Reset(event) => {
                    let event = *event.get(&events);
                    let awaits = |step: &Step| matches!(step, Step::Wait(it) if *it == event);
                    if !gpu.lanes.iter().flatten().any(awaits) && gpu.signalled.remove(&event) {
                        host.shadow.forget_marker(event);
                    }
                }
                Action::Destroy(event) => {
                    destroyed.insert(*event.get(&events));
                    host.shadow.forget_marker(*event.get(&events));
                }
            }

            for buffer in host.buffers {
                let suspects = host.shadow.unfinished(buffer);
                for work in &suspects {
                    prop_assert!(!work.proofs.iter().any(|proof| destroyed.contains(proof)));
                    if work.proofs.iter().any(|&marker| !gpu.reached(marker)) {
                        prop_assert!(gpu.unfinished().any(|other| other.site == work.operation.site));
                    }
                }
                if gpu.unfinished().any(|work| work.uses[0].buffer == buffer) {
                    prop_assert!(!suspects.is_empty());
                }
            }
        }
    }
}

#[test]
fn a_wait_covers_the_work_of_other_lanes_that_came_before_it() {
    let (mut host, event) = (Host::new(), Marker::Event(id(7)));
    host.submit(1, [host.copy(0, 1), Step::Signal(event)]);
    host.submit(2, [Step::Wait(event)]);
    let proofs = [event, Marker::Idle(host.lane(1))];
    assert_eq!(host.shadow.unfinished(host.buffers[0])[0].proofs, proofs);
    host.sees(Marker::Idle(host.lane(2)));
    assert!(host.shadow.unfinished(host.buffers[0]).is_empty());
}

#[test]
fn a_wait_does_not_cover_what_another_thread_submitted_meanwhile() {
    let mut host = Host::new();
    host.submit(1, [host.copy(0, 1)]);
    let (idle, began) = (Marker::Idle(host.lane(1)), host.shadow.now());
    host.submit(1, [host.copy(1, 2)]);
    host.shadow.reached(idle, began, &mut Retired::default());
    let pending = host
        .buffers
        .map(|buffer| host.shadow.unfinished(buffer).len());
    assert_eq!(pending, [0, 1, 0]);
}

#[test]
fn work_whose_event_is_destroyed_is_unprovable_and_not_finished() {
    let (mut host, event) = (Host::new(), Marker::Event(id(7)));
    host.submit(1, [host.copy(0, 1), Step::Signal(event)]);
    assert!(host.shadow.unfinished(host.buffers[0])[0].unwaited);
    host.shadow.forget_marker(event);
    assert!(!host.shadow.unfinished(host.buffers[0])[0].unwaited);
}

#[test]
fn the_last_use_of_a_buffer_outlasts_any_amount_of_later_work() {
    let (mut host, event) = (Host::new(), Marker::Event(id(7)));
    host.submit(1, [Step::Wait(event), host.copy(0, 1)]);
    host.submit(1, vec![host.copy(1, 2); 20 * BURST]);
    assert!(host.shadow.pending(host.device, usize::MAX).len() < BURST);
    let first = &host.shadow.unfinished(host.buffers[0])[0];
    assert_eq!(
        (first.operation.site, &first.proofs[..]),
        (site(1), &[event][..])
    );
}

#[test]
fn the_cap_on_lanes_says_when_it_costs_a_proof() {
    let mut host = Host::new();
    let fits = |lane: &u64| {
        host.submit(*lane, [host.copy(0, 1)]);
        !host.shadow.take_overflow()
    };
    assert_eq!((0..1 << 17).take_while(fits).count(), 1 << 16);
}
