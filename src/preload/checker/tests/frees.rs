//! Frees that do not take effect at once.

use std::sync::atomic::Ordering::SeqCst;

use super::streams::{Command, FakeStream};
use super::*;

pub fn with_a_stream(quarantine: u64) -> (Program, FakeStream) {
    let program = Program::with(Gpu::new(1 << 20), Heap::Ordered, |config| {
        config.limits.quarantine = quarantine
    });
    let stream = FakeStream::new(&program.gpu, program.lane(1));
    (program, stream)
}

#[test]
fn a_deferred_free_is_verified_by_the_wait_that_covers_it() {
    let program = Program::new();
    let buffer = program.allocate();
    program.gpu.busy.store(true, SeqCst);
    program.launch(1, "slow", buffer, |_| ());
    program.free_with(buffer, Timing::Deferred);
    program.gpu.write(buffer, SIZE + 1);
    program.wait(2);
    assert_eq!(program.kinds(), []);
    program.wait(1);
    assert_eq!(program.kinds(), [Kind::BufferOverflow]);
    program.checker.exiting(true);
    assert_eq!(
        program.kinds(),
        [],
        "what the kernel wrote in bounds is no late write"
    );
}

#[test]
fn work_that_is_freed_in_flight_finishes_in_memory_that_nothing_else_has() {
    let program = Program::with(Gpu::new(1 << 20), Heap::Main, |config| {
        config.limits.quarantine = 0
    });
    let buffer = program.allocate();
    program.gpu.busy.store(true, SeqCst);
    program.launch(1, "slow", buffer, |_| ());
    program.free(buffer);
    assert_eq!(
        (program.kinds(), program.gpu.block_count()),
        (vec![Kind::FreeInFlight], 1)
    );
    program.wait(1);
    assert_eq!((program.kinds(), program.gpu.block_count()), (vec![], 0));
}

#[test]
fn the_exit_gives_a_block_back_unless_its_work_is_still_running() {
    for is_running in [false, true] {
        let program = Program::new();
        let buffer = program.allocate();
        program.gpu.busy.store(true, SeqCst);
        program.launch(1, "slow", buffer, |_| ());
        program.free(buffer);
        program.gpu.busy.store(is_running, SeqCst);
        program.checker.exiting(true);
        assert_eq!(program.gpu.block_count(), usize::from(is_running));
    }
}

#[test]
fn a_free_in_stream_order_is_verified_by_its_wait_whether_or_not_the_block_is_held() {
    for (quarantine, len) in [
        (0, SIZE),
        (0, SIZE + 1),
        (1 << 20, SIZE),
        (1 << 20, SIZE + 1),
    ] {
        let (program, stream) = with_a_stream(quarantine);
        let buffer = program.try_allocate(SIZE, Some(&stream)).unwrap();
        program.launch(1, "fill", buffer, |_| {
            stream.push(Command::Kernel { buffer, len })
        });
        let request = Free {
            timing: Timing::InOrder(&stream),
            ..Free::new(buffer, &[FAMILY])
        };
        program.checker.free(&program.call(), request, |base| {
            stream.free(base);
            Status::Success
        });
        assert_eq!(program.kinds(), []);
        stream.finish();
        program.wait(1);
        assert_eq!(
            program.kinds(),
            [Kind::BufferOverflow][..(len - SIZE) as usize]
        );
        assert_eq!(program.gpu.block_count(), usize::from(quarantine > 0));
    }
}

#[test]
fn a_block_is_poisoned_in_stream_order() {
    let (program, stream) = with_a_stream(1 << 20);
    let buffer = program.try_allocate(SIZE, Some(&stream)).unwrap();
    program.free_with(buffer, Timing::InOrder(&stream));
    program.launch(1, "late", 0, |_| {
        stream.push(Command::Kernel { buffer, len: 1 })
    });
    program.checker.verify_all(&program.call());
    assert_eq!(
        program.kinds(),
        [],
        "nothing is read before the stream has got there"
    );
    stream.finish();
    program.checker.exiting(true);
    assert_eq!(program.kinds(), [Kind::UseAfterFree]);
}
