//! Runs every program of `fixtures/{pass,fail,missed}` on every stack that suits it, linked
//! and by dlsym, the failing ones after a warm-up too, the correct ones with guard pages, and the
//! portable ones across two GPUs.
//! `fixtures/README.md` says how to write one.

mod peer;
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
    // Many programs sleep for seconds behind a held queue, which would leave a core idle.
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    arguments.test_threads.get_or_insert(cores + 2);
    let programs: Vec<_> = Program::all().into_iter().map(Arc::new).collect();
    for program in &programs {
        let has_stack = stacks().iter().any(|stack| program.runs_on(stack));
        assert!(has_stack, "{} suits no stack", program.name);
    }
    let mut trials = Vec::new();
    let only = std::env::var("STACK").ok();
    for stack in stacks()
        .iter()
        .filter(|stack| only.as_ref().is_none_or(|name| *name == stack.name))
    {
        let missing = if arguments.list {
            None
        } else {
            stack.missing()
        };
        // In CI the tests of a missing simulated stack stay, and fail.
        let optional = !flag("CI") || stack.is_hardware();
        let skipped = missing.is_some() && optional && support::stack(&stack.name).is_none();
        for program in programs.iter().filter(|program| program.runs_on(stack)) {
            for (binding, mode) in program.modes_on(stack) {
                let suffix = match mode {
                    Mode::Cold => binding.name(),
                    Mode::Warm => "warm",
                    Mode::Guarded => "guarded",
                    Mode::Unchecked => "unchecked",
                    Mode::Across => "across",
                    Mode::Peer => "peer",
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
