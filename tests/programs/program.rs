//! A test program, and what its comments ask for.

use std::fs;
use std::path::{Path, PathBuf};

use crate::support::{Binding, Stack, flag, repo, stacks};
use crate::verdict::Mode;

/// How a program gets the library that is built from its own source.
#[derive(Clone, Copy, PartialEq)]
pub enum Library {
    Opened,
    Linked,
}

#[derive(Default)]
pub struct Program {
    /// Such as `fail/ze/other-context`.
    pub name: String,
    pub source: PathBuf,
    /// The API whose folder it is in. Without one it is portable.
    pub api: Option<String>,
    /// The kind and number of each line marked `//~ kind`.
    pub guilty: Vec<(String, usize)>,
    pub options: Vec<String>,
    pub env: Vec<(String, String)>,
    pub cflags: Vec<String>,
    pub warnings: Vec<String>,
    exit: Option<i32>,
    /// The stacks or APIs that `exit` is for, if not all.
    exit_on: Vec<String>,
    pub library: Option<Library>,
    pub vram_mb: Option<String>,
    warm: bool,
    stays_cold: bool,
    needs_kernel_checks: bool,
    needs_one_gpu: bool,
    is_unguardable: bool,
    /// It has no buffer that could have guard pages.
    pub has_nothing_to_guard: bool,
    /// The stacks on which a documented limit makes it fail with guard pages.
    pub fails_guarded_on: Vec<String>,
    binding: Option<Binding>,
    stacks: Vec<String>,
    needs: Vec<String>,
}

impl Program {
    pub fn all() -> Vec<Self> {
        let mut sources = Vec::new();
        for folder in ["fixtures/fail", "fixtures/missed", "fixtures/pass"] {
            collect_sources(&repo(folder), &mut sources);
        }
        sources.sort();
        sources.into_iter().map(Self::read).collect()
    }

    fn read(source: PathBuf) -> Self {
        let name = source
            .strip_prefix(repo("fixtures"))
            .unwrap()
            .with_extension("");
        let name = name.to_str().unwrap().to_owned();
        let text = fs::read_to_string(&source).unwrap();
        let parts: Vec<_> = name.split('/').collect();
        let api = (parts.len() > 2).then(|| parts[1].to_owned());
        let mut program = Self {
            name,
            source,
            api,
            ..Self::default()
        };
        for (line, number) in text.lines().zip(1..) {
            if let Some(directive) = line.strip_prefix("//@") {
                let (key, value) = directive.split_once(':').unwrap_or((directive, ""));
                let known = program.apply(key.trim(), value.trim());
                known.unwrap_or_else(|| panic!("{}:{number}: bad directive", program.name));
            } else if let Some((_, kinds)) = line.split_once("//~") {
                program
                    .guilty
                    .extend(words(kinds).map(|kind| (kind, number)));
            }
        }
        let Self { name, guilty, .. } = &program;
        assert!(
            guilty.is_empty() == program.is_correct(),
            "{name}: `//~` belongs in every program with a bug, and in no other"
        );
        let is_known = |name: &String| {
            stacks()
                .iter()
                .any(|stack| [&stack.name, &stack.api].contains(&name))
        };
        let mut named = program
            .stacks
            .iter()
            .chain(&program.exit_on)
            .chain(&program.fails_guarded_on);
        assert!(
            named.all(is_known),
            "{name} names a stack that does not exist"
        );
        program
    }

    fn apply(&mut self, key: &str, value: &str) -> Option<()> {
        match (key, value) {
            ("options", _) => self.options.push(value.into()),
            ("stacks", _) => self.stacks.extend(words(value)),
            ("needs", _) => self.needs.extend(words(value)),
            ("cflags", _) => self.cflags.extend(words(value)),
            ("warns", _) => self.warnings.push(value.into()),
            ("exit", _) => {
                let (code, stacks) = value.split_once(" on ").unwrap_or((value, ""));
                (self.exit, self.exit_on) = (Some(code.parse().ok()?), words(stacks).collect());
            }
            ("env", _) => self
                .env
                .push(value.split_once('=').map(|(k, v)| (k.into(), v.into()))?),
            ("binding", "linked") => self.binding = Some(Binding::Linked),
            ("binding", "dlsym") => self.binding = Some(Binding::Dlsym),
            ("warm", "") => self.warm = true,
            ("only-checked", "") => self.needs_kernel_checks = true,
            ("cold", reason) if !reason.is_empty() => self.stays_cold = true,
            ("one-gpu", reason) if !reason.is_empty() => self.needs_one_gpu = true,
            ("unguarded", reason) if !reason.is_empty() => self.is_unguardable = true,
            ("nothing-to-guard", "") => self.has_nothing_to_guard = true,
            ("fails-guarded-on", _) => self.fails_guarded_on.extend(words(value)),
            ("library", "") => self.library = Some(Library::Opened),
            ("library", "linked") => self.library = Some(Library::Linked),
            ("vram-mb", _) => {
                self.vram_mb = Some(value.into());
                self.needs.push("vram_limit".into());
            }
            _ => return None,
        }
        Some(())
    }

    pub fn has_guard_pages(&self) -> bool {
        self.options
            .iter()
            .any(|options| options.contains("guard_pages"))
    }

    pub fn fails(&self) -> bool {
        self.name.starts_with("fail/")
    }

    fn is_correct(&self) -> bool {
        self.name.starts_with("pass/")
    }

    /// On a real GPU, every other process changes how much memory is free.
    pub fn needs_whole_gpu(&self) -> bool {
        self.needs.iter().any(|feature| feature == "memory_info")
    }

    pub fn exit(&self, stack: &Stack) -> Option<i32> {
        let is_named = self
            .exit_on
            .iter()
            .any(|name| [&stack.name, &stack.api].contains(&name));
        self.exit.filter(|_| self.exit_on.is_empty() || is_named)
    }

    pub fn runs_on(&self, stack: &Stack) -> bool {
        let named = |name: &String| *name == stack.name || *name == stack.api;
        let sets_up_simulator = self.env.iter().any(|(name, _)| name.starts_with("SIM_"));
        self.api.as_ref().is_none_or(named)
            && !(sets_up_simulator && stack.is_hardware())
            && (self.stacks.is_empty() || self.stacks.iter().any(named))
            && self.needs.iter().all(|feature| stack.has(feature))
    }

    /// A stack that is slow to start may name the one binding that portable programs use on it.
    fn bindings_on(&self, stack: &Stack) -> impl Iterator<Item = Binding> {
        let only = stack.variable("GPU_BINDINGS");
        let everywhere = only.is_empty() || self.api.is_some() || flag("LONG");
        [Binding::Linked, Binding::Dlsym]
            .into_iter()
            .filter(move |&binding| {
                self.binding.is_none_or(|ours| ours == binding)
                    && (everywhere || only == binding.name())
            })
    }

    /// Each way in which the program runs on this stack.
    pub fn modes_on(&self, stack: &Stack) -> Vec<(Binding, Mode)> {
        let others = [
            (Mode::Warm, self.runs_warm_on(stack)),
            (Mode::Guarded, self.runs_guarded_on(stack)),
            (
                Mode::Unchecked,
                stack.api == "cuda"
                    && !self.needs_kernel_checks
                    && self.checked_snapshot().exists(),
            ),
            (Mode::Across, self.runs_across_on(stack)),
            (
                Mode::Peer,
                flag("PEER") && stack.is_hardware() && !self.is_correct(),
            ),
        ];
        let others = others.into_iter().filter(|&(_, is_wanted)| is_wanted);
        let others = others.filter_map(|(mode, _)| Some((self.bindings_on(stack).next()?, mode)));
        self.bindings_on(stack)
            .map(|binding| (binding, Mode::Cold))
            .chain(others)
            .collect()
    }

    /// A warm-up takes seconds on a simulator, and most of a minute with no execution. So unless the run
    /// is long, the other simulators share the programs out.
    fn runs_warm_on(&self, stack: &Stack) -> bool {
        let suits =
            |other: &&Stack| !other.is_hardware() && other.has("execution") && self.runs_on(other);
        let turn = stacks().iter().filter(suits).cycle().nth(self.name.len());
        let has_turn = turn.is_some_and(|turn| turn.name == stack.name);
        self.fails()
            && !self.stays_cold
            && (has_turn && (self.warm || flag("WARM")) || stack.is_hardware() || flag("LONG"))
    }

    fn runs_across_on(&self, stack: &Stack) -> bool {
        self.api.is_none() && !self.needs_one_gpu && !stack.variable("GPU_SECOND").is_empty()
    }

    /// A correct program has guard pages on the newest stack of each API.
    fn runs_guarded_on(&self, stack: &Stack) -> bool {
        const STACKS: [&str; 5] = ["cuda", "nvidia", "ze-1.33", "rocr-6", "hip-6"];
        let is_chosen =
            STACKS.contains(&&*stack.name) || self.fails_guarded_on.contains(&stack.name);
        self.is_correct() && !self.is_unguardable && !self.has_guard_pages() && is_chosen
    }

    /// The API whose reports the program's shared snapshot holds.
    pub fn first_api(&self) -> &str {
        &stacks()
            .iter()
            .find(|stack| self.runs_on(stack))
            .unwrap()
            .api
    }

    pub fn checked_snapshot(&self) -> PathBuf {
        self.source.with_extension("checked.stderr")
    }

    pub fn file_name(&self) -> &str {
        self.source.file_name().unwrap().to_str().unwrap()
    }
}

fn words(text: &str) -> impl Iterator<Item = String> {
    text.split_whitespace().map(String::from)
}

fn collect_sources(folder: &Path, sources: &mut Vec<PathBuf>) {
    for path in fs::read_dir(folder)
        .unwrap()
        .map(|entry| entry.unwrap().path())
    {
        if path.is_dir() {
            collect_sources(&path, sources);
        } else if path
            .extension()
            .is_some_and(|extension| extension == "c" || extension == "cpp")
        {
            sources.push(path);
        }
    }
}
