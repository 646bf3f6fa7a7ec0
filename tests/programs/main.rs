//! Runs every program of `fixtures/pass` and `fixtures/fail` on every stack that suits it, linked
//! and by dlsym, the failing ones after a warm-up too, and the correct ones with guard pages.
//! `docs/testing.md` says how to write one.

mod program;
mod snapshot;
#[path = "../support/mod.rs"]
mod support;
mod verdict;

use std::process::ExitCode;
use std::sync::Arc;

use libtest_mimic::{Arguments, Trial};

use program::Program;
use support::{flag, stacks};
use verdict::{Case, Mode};

fn main() -> ExitCode {
    let mut arguments = Arguments::from_args();
    if flag("BLESS") {
        // A shared snapshot must be written before another API's is compared with it.
        arguments.test_threads = Some(1);
    }
    let programs: Vec<_> = Program::all().into_iter().map(Arc::new).collect();
    let mut trials = Vec::new();
    for stack in stacks() {
        let missing = if arguments.list {
            None
        } else {
            stack.missing()
        };
        // In CI the tests of a missing simulated stack stay, and fail.
        let optional = !flag("CI") || stack.is_hardware();
        let skipped = missing.is_some() && optional && support::stack(&stack.name).is_none();
        for program in programs.iter().filter(|program| program.runs_on(stack)) {
            let cold = program.bindings_on(stack).map(|it| (it, Mode::Cold));
            let warm = program.warm_binding_on(stack).map(|it| (it, Mode::Warm));
            let guarded = program
                .guarded_binding_on(stack)
                .map(|it| (it, Mode::Guarded));
            for (binding, mode) in cold.chain(warm).chain(guarded) {
                let suffix = match mode {
                    Mode::Cold => binding.name(),
                    Mode::Warm => "warm",
                    Mode::Guarded => "guarded",
                };
                let name = format!("{}::{}::{suffix}", program.name, stack.name);
                let case = Case {
                    program: program.clone(),
                    stack,
                    binding,
                    mode,
                };
                let trial = Trial::test(name, move || match missing {
                    Some(path) => Err(format!("no {path}; run fixtures/setup").into()),
                    None => Ok(case.judge()?),
                });
                trials.push(trial.with_ignored_flag(skipped));
            }
        }
    }
    // The runner shows the message of a panic with the failure.
    std::panic::set_hook(Box::new(|_| {}));
    libtest_mimic::run(&arguments, trials).exit_code()
}
