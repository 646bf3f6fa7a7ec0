//! Running one program on one stack, and deciding whether devsan got it right.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::process::Command;
use std::sync::{Arc, RwLock};

use crate::program::{Library, Program};
use crate::support::{Binding, Outcome, Run, Stack, flag, number};
use crate::{peer, snapshot};

/// Starts each of devsan's warnings.
pub const WARNING: &str = "WARNING: DevSanitizer: ";

/// The exit code of `CHECK` in `gpu.h`.
const CHECK_FAILED: i32 = 99;

/// How many allocations, copies and launches come before a warm program.
const WARM_UP: u64 = 2000;

#[derive(Clone, Copy, PartialEq)]
pub enum Mode {
    Cold,
    Warm,
    Guarded,
    /// With `kernel_checks=off`, so that the other checks have to find what a kernel does.
    Unchecked,
    /// With its buffers on one GPU and its work on another.
    Across,
    /// Under Compute Sanitizer, which is described and not judged.
    Peer,
}

pub struct Case {
    pub program: Arc<Program>,
    pub stack: &'static Stack,
    pub binding: Binding,
    pub mode: Mode,
}

impl Case {
    pub fn judge(&self) -> Result<(), String> {
        static GPU: RwLock<()> = RwLock::new(());
        let is_alone = self.stack.is_hardware() && self.program.needs_whole_gpu();
        let _turn = if is_alone {
            (None, Some(GPU.write()))
        } else {
            (Some(GPU.read()), None)
        };
        match self.mode {
            Mode::Cold | Mode::Across if self.program.fails() => {
                self.repeat(&[], Self::expect_findings)?;
                self.repeat(&["-DTWIN"], Self::expect_none)
                    .map_err(|why| format!("the twin: {why}"))
            }
            Mode::Cold | Mode::Across => self.repeat(&[], Self::expect_none),
            Mode::Unchecked => self.repeat(&[], Self::expect_findings),
            Mode::Warm => self.repeat(&[], |case, outcome| {
                ensure(outcome.stderr.contains("warmed up"), || {
                    "no gpu_init".into()
                })?;
                case.expect_findings(outcome)
            }),
            Mode::Guarded if self.program.fails_guarded_on.contains(&self.stack.name) => {
                let outcome = self.command(&[]).run();
                let is_explained =
                    outcome.code == CHECK_FAILED && outcome.stderr.contains("guard_pages=off");
                ensure(is_explained, || {
                    format!("expected a failure that a warning explains\n{outcome}")
                })
            }
            Mode::Guarded => self.repeat(&[], Self::expect_guard_pages),
            Mode::Peer => {
                println!("{}", peer::row(self));
                Ok(())
            }
        }
    }

    fn repeat(
        &self,
        flags: &[&str],
        expect: fn(&Self, &Outcome) -> Result<(), String>,
    ) -> Result<(), String> {
        let mut command = self.command(flags);
        (1..=number("REPEAT", 1)).try_for_each(|round| {
            let outcome = command.run();
            let verdict = expect(self, &outcome).and_then(|()| self.expect_warnings(&outcome));
            verdict.map_err(|why| format!("{why}\nrun {round} of {outcome}"))
        })
    }

    fn compile(&self, flags: &[&str]) -> PathBuf {
        let Program {
            source,
            api,
            cflags,
            ..
        } = &*self.program;
        let flags: Vec<_> = cflags
            .iter()
            .map(String::as_str)
            .chain(flags.to_vec())
            .collect();
        match api {
            Some(_) => self
                .stack
                .compile(source, &[&flags, self.binding.flags()].concat()),
            None => self.stack.compile_portable(source, &flags),
        }
    }

    /// The program without devsan, after the words of a `wrapper`.
    pub fn unchecked(&self, wrapper: &[&str], flags: &[&str]) -> Command {
        let Self {
            program,
            stack,
            binding,
            ..
        } = self;
        let library_flags = [flags, &["-DLIBRARY", "-shared", "-fPIC"]].concat();
        let library = program.library.map(|_| self.compile(&library_flags));
        let linked = library
            .as_ref()
            .filter(|_| program.library == Some(Library::Linked));
        let binary =
            self.compile(&[flags, linked.and_then(|path| path.to_str()).as_slice()].concat());

        let mut words = wrapper.iter().map(PathBuf::from).chain([binary]);
        let first = words.next().unwrap();
        let mut command = match program.api {
            Some(_) => stack.command(first),
            None => stack.with_libgpu(first, *binding),
        };
        command.args(words);
        command
            .envs(library.map(|path| ("LIBRARY", path)))
            .envs(program.env.clone());
        command.envs(
            program
                .vram_mb
                .iter()
                .map(|mb| (stack.variable("GPU_VRAM_VARIABLE"), mb)),
        );
        command
    }

    fn command(&self, flags: &[&str]) -> Command {
        const VALGRIND: [&str; 5] = [
            "valgrind",
            "--quiet",
            "--leak-check=no",
            "--fair-sched=yes",
            "--error-exitcode=98",
        ];
        let Self { program, mode, .. } = self;
        let mut command = self.unchecked(if flag("VALGRIND") { &VALGRIND } else { &[] }, flags);
        // A clean run proves nothing if devsan saw none of it.
        command
            .checked("require_device=1")
            .checked(&std::env::var("OPTIONS").unwrap_or_default())
            .checked(&program.options.join(" "));
        if *mode == Mode::Guarded {
            command.checked("guard_pages=back verbosity=1");
        }
        if *mode == Mode::Unchecked {
            command.checked("kernel_checks=off");
        }
        if *mode == Mode::Across {
            let setting = |name| self.stack.variable(name).split_once('=');
            let if_guarded = setting("GPU_SECOND_GUARDED").filter(|_| program.has_guard_pages());
            command
                .env("GPU_ACROSS", "1")
                .envs(if_guarded.or(setting("GPU_SECOND")));
        }
        if *mode == Mode::Warm {
            command.env("GPU_WARM_UP", WARM_UP.to_string());
            // On HSA each launch allocates its arguments too.
            let allocations = WARM_UP * if self.stack.api == "hsa" { 2 } else { 1 };
            for nth in program
                .options
                .iter()
                .filter_map(|option| option.strip_prefix("fail_alloc="))
            {
                command.checked(&format!(
                    "fail_alloc={}",
                    allocations + nth.parse::<u64>().unwrap()
                ));
            }
        }
        command
    }

    fn expect_none(&self, outcome: &Outcome) -> Result<(), String> {
        let code = self
            .program
            .exit(self.stack)
            .filter(|_| !self.program.fails())
            .unwrap_or(0);
        ensure(outcome.kinds().is_empty(), || "a false alarm".into())?;
        ensure(outcome.code == code, || {
            format!("expected exit code {code}")
        })
    }

    fn expect_guard_pages(&self, outcome: &Outcome) -> Result<(), String> {
        self.expect_none(outcome)?;
        let has_any = outcome.stderr.contains("the first buffer has guard pages");
        ensure(has_any != self.program.has_nothing_to_guard, || {
            "a program has no guard page if it is marked `nothing-to-guard`, and only then".into()
        })
    }

    fn expect_findings(&self, outcome: &Outcome) -> Result<(), String> {
        let program = &self.program;
        let kinds: BTreeSet<_> = program
            .guilty
            .iter()
            .map(|(kind, _)| kind.as_str())
            .collect();
        ensure(outcome.kinds() == kinds, || {
            format!("expected findings of the kinds {kinds:?}")
        })?;
        for (kind, line) in &program.guilty {
            let place = format!("{}:{line}", program.file_name());
            let blames = |text: &str| {
                let mut after = text.split(&place).skip(1);
                after.any(|rest| !rest.starts_with(|c: char| c.is_ascii_digit()))
            };
            let blamed = outcome
                .reports()
                .any(|(found, text)| found == kind && blames(text));
            ensure(blamed, || format!("no {kind} report names {place}"))?;
        }
        let code = program.exit(self.stack).unwrap_or(23);
        ensure(outcome.code == code, || {
            format!("expected exit code {code}")
        })?;
        // A buffer's place and the number of its contexts show in reports.
        if self.mode == Mode::Across {
            return Ok(());
        }
        snapshot::compare(
            program,
            &self.stack.api,
            &outcome.stderr,
            flag("BLESS") && (self.mode != Mode::Warm || outcome.stderr.contains("\na grid of ")),
        )
    }

    fn expect_warnings(&self, outcome: &Outcome) -> Result<(), String> {
        let expected = &self.program.warnings;
        for text in expected {
            ensure(outcome.stderr.contains(text), || {
                format!("expected the warning {text:?}")
            })?;
        }
        let excused = |line: &str| {
            // Canaries cannot be written where no command runs, and devsan says so.
            let no_canaries = !self.stack.has("execution") && line.contains("did not read back");
            let no_guard = self.mode == Mode::Guarded && line.contains("and no guard pages");
            no_canaries || no_guard || expected.iter().any(|text| line.contains(text))
        };
        let mut warnings = outcome.stderr.lines().filter(|line| line.contains(WARNING));
        ensure(warnings.all(excused), || "an unexpected warning".into())
    }
}

fn ensure(holds: bool, otherwise: impl FnOnce() -> String) -> Result<(), String> {
    if holds { Ok(()) } else { Err(otherwise()) }
}
