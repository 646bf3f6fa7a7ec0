//! Streams and events that end, or begin to capture, while devsan has a use for them. The fake GPU
//! fails the test if it is given one afterwards.

use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use devsan_shadow::Step;

use super::frees::with_a_stream;
use super::interleavings::race;
use super::*;
use crate::sys::lock::model;

impl Program {
    fn destroy(&self, marker: Marker) {
        self.checker.forget(marker);
        self.gpu.destroyed.lock().unwrap().push(marker);
    }

    /// Has the streams that freed blocks give them back, as a trim of their pool does.
    fn flush(&self) {
        let mut state = self.checker.state();
        let blocks = state.shadow.withheld(|_| true);
        let actions = state.shadow.flush(&blocks);
        drop(state);
        self.checker.reclaim(actions, reclaim::Leeway::FLUSH);
    }
}

/// Lane 1 has yet to get to the free.
fn with_a_held_block() -> Program {
    let (program, stream) = with_a_stream(1 << 20);
    let buffer = program.try_allocate(SIZE, Some(&stream)).unwrap();
    program.free_with(buffer, Timing::InOrder(&stream));
    program
}

#[test]
fn a_stream_is_not_destroyed_under_a_flush() {
    model::check(|| {
        let program = with_a_held_block();
        let stream = Marker::Idle(program.lane(1));
        race(
            &program,
            |thread| thread.flush(),
            || program.destroy(stream),
        );
    });
}

#[test]
fn a_flush_gets_nothing_into_a_capture() {
    model::check(|| {
        let program = with_a_held_block();
        let lane = program.lane(1);
        let begin = || {
            model::step();
            *program.gpu.capturing.lock().unwrap() = Some(lane);
        };
        race(
            &program,
            |thread| thread.flush(),
            || program.checker.begin_capture(lane, None, begin),
        );
    });
}

#[test]
fn neither_a_stream_nor_an_event_is_destroyed_under_a_query() {
    model::check(|| {
        let program = Program::new();
        let (buffer, lane, event) = (program.allocate(), program.lane(1), Marker::Event(CONTEXT));
        program.launch(1, "done", buffer, |_| ());
        let record = smallvec![Step::Signal(event)];
        (program.checker).submit(&program.call(), Some(lane), record, || Status::Success);
        race(
            &program,
            move |thread| thread.free(buffer),
            || {
                [event, Marker::Idle(lane)]
                    .into_iter()
                    .for_each(|it| program.destroy(it))
            },
        );
        assert_eq!(program.kinds(), []);
    });
}

#[test]
fn a_lane_that_another_thread_has_waited_for_counts_as_finished() {
    model::check(|| {
        let program = Program::new();
        let (buffer, checker) = (program.allocate(), &program.checker);
        program.launch(1, "done", buffer, |_| ());
        race(
            &program,
            |thread| thread.wait(1),
            || {
                assert!(checker.is_idle_within(program.device, Duration::ZERO));
                assert!(checker.wait_for_users(&program.call(), buffer));
            },
        );
    });
}

#[test]
fn a_deferred_free_asks_only_about_the_streams_that_it_still_waits_for() {
    for was_awaited in [false, true] {
        let program = Program::with(Gpu::new(1 << 20), Heap::Main, |config| {
            config.limits.quarantine = 0
        });
        let buffer = program.allocate();
        program.gpu.busy.store(true, SeqCst);
        (1..=2).for_each(|lane| program.launch(lane, "slow", buffer, |_| ()));
        program.free_with(buffer, Timing::Deferred);
        if was_awaited {
            program.wait(1);
        }
        program.destroy(Marker::Idle(program.lane(1)));
        program.gpu.busy.store(false, SeqCst);
        program.checker.poll_work_in_turn();
        // A stream that was destroyed with no wait may still be using the block.
        assert_eq!(program.gpu.block_count(), usize::from(!was_awaited));
    }
}

#[test]
fn a_loan_that_cannot_end_does_not_hang_the_program() {
    let program = Program::new();
    let (lane, stream) = (program.lane(1), Marker::Idle(program.lane(1)));
    program.launch(1, "slow", 0, |_| ());
    (program.checker).borrow_default(lane, || program.destroy(stream));
    assert!(!program.checker.state().shadow.is_pending(stream));
}
