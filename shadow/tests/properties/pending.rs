//! Pending work, against a model device that runs its lanes a step at a time.

use std::collections::{HashSet, VecDeque};

use devsan_shadow::{Lane, Marker, Origin, Role, Span, Step, Use, Work};
use proptest::prelude::*;

use crate::{LIMITS, buffer, shadow_with_device, site};

const LANES: u64 = 3;
const BUFFERS: usize = 3;

#[derive(Clone, Debug)]
enum Action {
    Work {
        lane: u64,
        buffer: usize,
    },
    /// On a new event.
    Signal {
        lane: u64,
    },
    Wait {
        lane: u64,
        event: prop::sample::Index,
    },
    /// The device takes a step.
    Run {
        lane: u64,
    },
    /// The host asks, and learns if it is so.
    QueryEvent(prop::sample::Index),
    QueryLane(u64),
    Reset(prop::sample::Index),
}

fn action() -> impl Strategy<Value = Action> {
    let event = any::<prop::sample::Index>;
    prop_oneof![
        3 => (0..LANES, 0..BUFFERS).prop_map(|(lane, buffer)| Action::Work { lane, buffer }),
        2 => (0..LANES).prop_map(|lane| Action::Signal { lane }),
        1 => (0..LANES, event()).prop_map(|(lane, event)| Action::Wait { lane, event }),
        6 => (0..LANES).prop_map(|lane| Action::Run { lane }),
        1 => event().prop_map(Action::QueryEvent),
        1 => (0..LANES).prop_map(Action::QueryLane),
        1 => event().prop_map(Action::Reset),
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
            Step::Work(_) => true,
            Step::Signal(_) => false,
        });
        while let Some(&Step::Signal(marker)) = steps.front() {
            self.signalled.insert(marker);
            steps.pop_front();
        }
    }

    fn reached(&self, marker: Marker) -> bool {
        match marker {
            Marker::Idle(Lane(lane)) => self.lanes[lane as usize].is_empty(),
            _ => self.signalled.contains(&marker),
        }
    }

    fn unfinished(&self) -> impl Iterator<Item = &Work> {
        self.lanes.iter().flatten().filter_map(Step::work)
    }
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn work_is_proved_unfinished_only_if_it_is_and_never_lost(
        actions in prop::collection::vec(action(), 1..80),
    ) {
        let (mut shadow, device) = shadow_with_device(LIMITS);
        let buffers = [1, 2, 3].map(|page| {
            shadow.insert(buffer(Span::new(page << 12, 8), device, Origin::Allocated)).unwrap()
        });
        let (mut gpu, mut events) = (Gpu::default(), vec![Marker::Event(0)]);
        gpu.signalled.insert(events[0]);

        for (number, action) in (1..).zip(actions) {
            let submitted = match action {
                Action::Work { lane, buffer } => {
                    let uses = [Use { buffer: buffers[buffer], role: Role::Source }];
                    let uses = uses.into_iter().collect();
                    Some((lane, Step::Work(Work { site: site(number), kernel: None, anywhere: false, uses })))
                }
                Action::Signal { lane } => {
                    events.push(Marker::Event(number.into()));
                    Some((lane, Step::Signal(Marker::Event(number.into()))))
                }
                Action::Wait { lane, event } => Some((lane, Step::Wait(*event.get(&events)))),
                Action::Run { lane } => {
                    gpu.run(lane);
                    None
                }
                Action::QueryEvent(_) | Action::QueryLane(_) | Action::Reset(_) => {
                    let marker = match &action {
                        Action::QueryEvent(event) | Action::Reset(event) => *event.get(&events),
                        Action::QueryLane(lane) => Marker::Idle(Lane(*lane)),
                        _ => unreachable!(),
                    };
                    let awaited = |step: &Step| matches!(step, Step::Wait(m) if *m == marker);
                    if !matches!(action, Action::Reset(_)) && gpu.reached(marker) {
                        shadow.reached(marker, drop);
                    } else if gpu.reached(marker) && !gpu.lanes.iter().flatten().any(awaited) {
                        gpu.signalled.remove(&marker);
                        shadow.forget_marker(marker);
                    }
                    None
                }
            };
            if let Some((lane, step)) = submitted {
                let at_once = matches!(step, Step::Signal(_)) && gpu.lanes[lane as usize].is_empty();
                gpu.lanes[lane as usize].push_back(step.clone());
                shadow.submit(device, Lane(lane), [step], None);
                if at_once {
                    gpu.run(lane);
                }
            }

            for buffer in buffers {
                let suspects = shadow.unfinished(buffer);
                for work in &suspects {
                    if work.proofs.iter().any(|&marker| !gpu.reached(marker)) {
                        prop_assert!(gpu.unfinished().any(|it| it.site == work.operation.site));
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
    let (mut shadow, device) = shadow_with_device(LIMITS);
    let buffer = shadow
        .insert(buffer(Span::new(0x1000, 8), device, Origin::Allocated))
        .unwrap();
    let uses = [Use {
        buffer,
        role: Role::Source,
    }]
    .into_iter()
    .collect();
    let work = Step::Work(Work {
        site: site(1),
        kernel: None,
        anywhere: false,
        uses,
    });
    let event = Marker::Event(7);
    shadow.submit(device, Lane(1), [work, Step::Signal(event)], None);
    shadow.submit(device, Lane(2), [Step::Wait(event)], None);
    assert_eq!(
        shadow.unfinished(buffer)[0].proofs,
        [event, Marker::Idle(Lane(1))]
    );
    shadow.reached(Marker::Idle(Lane(2)), drop);
    assert!(shadow.unfinished(buffer).is_empty());
}
