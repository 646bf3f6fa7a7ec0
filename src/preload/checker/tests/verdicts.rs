//! A bug has one verdict and one culprit, whatever came before it.

use std::sync::atomic::Ordering::SeqCst;

use devsan_shadow::{Origin, PAGE, Problem, Reach, Span, Step};

use super::*;

#[test]
fn a_free_has_verified_its_buffer_however_many_came_before() {
    let program = Program::with(Gpu::new(64 << 20), Heap::Main, |config| {
        config.limits.quarantine = 1 << 20
    });
    for _ in 0..300 {
        let buffer = program.allocate();
        program.fill(1, buffer, SIZE + 1);
        program.free(buffer);
        assert_eq!(program.kinds(), [Kind::BufferOverflow]);
    }
}

#[test]
fn a_device_is_left_alone_while_no_kernel_runs() {
    let program = Program::new();
    let kept = program.allocate();
    program.fill(1, kept, SIZE);
    program.checker.verify_all(&program.call());
    let calls = program.gpu.calls.load(SeqCst);
    (0..10).for_each(|_| program.free(program.allocate()));
    program.free(kept);
    assert_eq!(program.gpu.calls.load(SeqCst), calls);

    program.launch(1, "late", 0, |gpu| gpu.write(kept, 1));
    program.checker.exiting(true);
    assert_eq!(program.kinds(), [Kind::UseAfterFree]);
}

#[test]
fn a_buffer_is_armed_at_once_while_a_kernel_may_be_running() {
    let program = Program::new();
    program.launch(1, "slow", 0, |_| ());
    let buffer = program.allocate();
    program.gpu.write(buffer, SIZE + 1);
    program.free(buffer);
    assert_eq!(program.kinds(), [Kind::BufferOverflow]);
}

#[test]
fn a_kernel_whose_event_was_destroyed_is_still_a_suspect() {
    let program = Program::with(Gpu::new(1 << 20), Heap::Main, |config| {
        config.check_at = CheckAt::Sync
    });
    let (buffer, event) = (program.allocate(), Marker::Event(CONTEXT));
    program.launch(1, "guilty", buffer, |gpu| gpu.write(buffer, SIZE + 1));
    let record = smallvec![Step::Signal(event)];
    (program.checker).submit(&program.call(), Some(program.lane(1)), record, || {
        Status::Success
    });
    program.checker.forget(event);
    program.launch(1, "innocent", buffer, |_| ());
    program.wait(1);
    let Problem::Written {
        kernels, certain, ..
    } = program.findings().remove(0).0.problem
    else {
        panic!("no write")
    };
    let names: Vec<_> = kernels
        .into_iter()
        .filter_map(|operation| operation.kernel)
        .collect();
    assert_eq!(names, ["innocent", "guilty"]);
    assert!(!certain);
}

fn reach_of_a_write(len: u64) -> (Reach, [u64; 4]) {
    let program = Program::new();
    let buffers = [(); 4].map(|()| program.allocate());
    program.fill(1, buffers[0], len);
    // The victims go first.
    buffers
        .iter()
        .rev()
        .for_each(|&buffer| program.free(buffer));
    match &program.findings()[..] {
        [
            (
                Finding {
                    problem: Problem::Written { reach, .. },
                    address,
                    ..
                },
                _,
            ),
        ] => {
            assert_eq!(*address, buffers[0] + SIZE);
            (*reach, buffers)
        }
        findings => panic!("{findings:#?}"),
    }
}

#[test]
fn one_long_overflow_is_one_finding_that_names_its_neighbour() {
    assert_eq!(reach_of_a_write(PAGE).0, Reach::Contained);
    assert_eq!(reach_of_a_write(2 * PAGE).0, Reach::Beyond);
    for (len, expected) in [
        (2 * PAGE + 9, (false, 0)),
        (3 * PAGE + 9, (true, 0)),
        (7 * PAGE, (true, 1)),
    ] {
        let (
            Reach::Neighbour {
                buffer,
                entered,
                more,
            },
            buffers,
        ) = reach_of_a_write(len)
        else {
            panic!("{len} bytes reached no neighbour")
        };
        assert_eq!((buffer.span.start, (entered, more)), (buffers[1], expected));
    }
}

#[test]
fn two_short_writes_on_either_side_of_a_gap_are_two_findings() {
    let program = Program::new();
    let [lower, upper] = [(); 2].map(|()| program.allocate());
    program.fill(1, lower, SIZE + 1);
    program.fill(1, upper - 1, 1);
    program.checker.verify_all(&program.call());
    assert_eq!(
        program.kinds(),
        [Kind::BufferOverflow, Kind::BufferUnderflow]
    );
}

#[test]
fn damage_is_charged_to_the_scope_that_launched_and_not_to_the_one_that_looked() {
    let outside = Program::new();
    let enter = |number: u32| {
        let scope = ScopeId(number.try_into().unwrap());
        outside.checker.before_scope();
        outside.checker.begin_scope(scope);
        Program {
            scope: Some(scope),
            ..outside.clone()
        }
    };
    let [first, second] = [(); 2].map(|()| outside.allocate());
    outside.fill(1, first, SIZE + 1);
    let (guilty, bystander) = (enter(1), enter(2));
    guilty.fill(1, first, SIZE);
    guilty.fill(1, second, SIZE + 1);
    bystander.free(first);
    bystander.free(second);
    let scopes: Vec<_> = outside.findings().iter().map(|finding| finding.1).collect();
    assert_eq!(scopes, [None, guilty.scope]);
}

#[test]
fn an_unmap_that_fails_changes_nothing() {
    let (program, span) = (Program::new(), Span::new(0xfe00 << 48, PAGE));
    for origin in [Origin::Reserved, Origin::Mapped] {
        program
            .checker
            .adopt(&program.call(), program.device, origin, FAMILY, span);
    }
    let fill = Sides::writing(devsan_shadow::Region::linear(span.start, 8));
    for status in [Status::Invalid, Status::Success] {
        program.checker.unmap(&program.call(), span, || status);
        assert_eq!(
            program.checker.transfer(&program.call(), fill).is_ok(),
            !status.is_ok()
        );
    }
}
