//! Threads that meet in the checker: in every order, under loom, and in one order, by a paused call.

use std::thread::{scope, sleep};
use std::time::Duration;

use super::gpu::Operation;
use super::*;
use crate::sys::lock::model;

/// Long enough for a thread that is not held up to finish. If it is slow, a test only proves less.
const A_WHILE: Duration = Duration::from_millis(50);

/// Runs `other` beside `own`, as threads of the model.
pub fn race(program: &Program, other: impl FnOnce(Program) + Send + 'static, own: impl FnOnce()) {
    let copy = program.clone();
    let thread = model::spawn(move || other(copy));
    own();
    thread.join().unwrap();
}

#[test]
fn no_launch_passes_a_canary_that_is_being_written() {
    model::check(|| {
        let program = Program::new();
        let [first, second] = [(); 2].map(|()| program.allocate());
        race(
            &program,
            move |thread| thread.fill(1, first, SIZE + 1),
            || program.fill(2, second, SIZE + 1),
        );
        program.free(first);
        program.free(second);
        assert_eq!(program.kinds(), [Kind::BufferOverflow; 2]);
    });
}

#[test]
fn a_buffer_that_is_allocated_during_a_launch_has_its_canaries_for_the_next() {
    model::check(|| {
        let program = Program::new();
        let other = program.allocate();
        race(
            &program,
            move |thread| thread.fill(1, other, SIZE),
            || {
                let buffer = program.allocate();
                program.fill(2, buffer, SIZE + 1);
                program.free(buffer);
                assert_eq!(program.kinds(), [Kind::BufferOverflow]);
            },
        );
    });
}

#[test]
fn no_launch_passes_poison_that_is_being_written() {
    model::check(|| {
        let program = Program::new();
        let [freed, other] = [(); 2].map(|()| program.allocate());
        race(
            &program,
            move |thread| thread.fill(1, other, SIZE),
            || {
                program.free(freed);
                program.launch(2, "late", 0, |gpu| gpu.write(freed, 1));
            },
        );
        program.checker.exiting(true);
        assert_eq!(program.kinds(), [Kind::UseAfterFree]);
    });
}

#[test]
fn a_free_returns_after_its_report_whichever_thread_makes_that() {
    model::check(|| {
        let program = Program::new();
        let buffer = program.allocate();
        program.fill(1, buffer, SIZE + 1);
        race(
            &program,
            |thread| _ = thread.checker.verify_all(&thread.call()),
            || {
                program.free(buffer);
                assert_eq!(program.kinds(), [Kind::BufferOverflow]);
            },
        );
        assert_eq!(program.kinds(), []);
    });
}

#[test]
fn allocations_that_fit_without_the_quarantine_succeed() {
    model::check(|| {
        // Room for one padded block for each thread.
        let program = Program::with(Gpu::new(2 * 3 * 4096), Heap::Main, |_| ());
        program.free(program.allocate());
        let churn = |thread: Program| (0..2).for_each(|_| thread.free(thread.allocate()));
        race(&program, churn, || churn(program.clone()));
    });
}

#[test]
fn a_launch_waits_while_another_thread_writes_its_canaries() {
    let program = Program::new();
    let [first, second] = [(); 2].map(|()| program.allocate());
    let pause = program.gpu.pause_next(Operation::Fill);
    scope(|threads| {
        threads.spawn(|| program.fill(1, first, SIZE));
        pause.wait_for_the_call();
        let overflow = threads.spawn(|| program.fill(2, second, SIZE + 1));
        sleep(A_WHILE);
        assert!(!overflow.is_finished());
        drop(pause);
    });
    program.free(second);
    assert_eq!(program.kinds(), [Kind::BufferOverflow]);
}

#[test]
fn an_allocation_waits_for_a_block_that_is_on_its_way_back_to_the_driver() {
    let program = Program::with(Gpu::new(3 * 4096), Heap::Main, |_| ());
    program.free(program.allocate());
    let pause = program.gpu.pause_next(Operation::Release);
    scope(|threads| {
        threads.spawn(|| program.checker.with_memory(|| Status::Full));
        pause.wait_for_the_call();
        threads.spawn(|| program.allocate());
        sleep(A_WHILE);
        drop(pause);
    });
    assert_eq!(program.said.lock().unwrap().warnings, [""; 0]);
}

#[test]
fn a_context_does_not_end_under_a_read_of_its_memory() {
    let program = Program::new();
    let buffer = program.allocate();
    program.fill(1, buffer, SIZE);
    let pause = program.gpu.pause_next(Operation::Read);
    scope(|threads| {
        threads.spawn(|| program.checker.verify_all(&program.call()));
        pause.wait_for_the_call();
        let end = threads.spawn(|| program.checker.shut_down(&program.call(), CONTEXT));
        sleep(A_WHILE);
        assert!(!end.is_finished());
        drop(pause);
    });
    assert_eq!(program.said.lock().unwrap().leaks[0].bytes, SIZE);
}
