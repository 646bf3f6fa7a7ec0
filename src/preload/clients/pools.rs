//! The `pools` option. A pool hands out parts of its slabs, and devsan sees only the slabs.

use devsan_shadow::{Memory, StackId};
use hashbrown::HashSet;

use super::table::CLIENTS;
use super::{Pool, Switch, client_of, python};
use crate::options::{self, Pools};
use crate::stack::{self, Module};
use crate::sys::{self, Lock, Map, map};
use devsan_common::report::record::Frame;

/// Sets the variables that `pools` asks for, but for those that the user has set. Clients read
/// them when they start, so this comes before any GPU call.
pub fn turn_pools_off() {
    for pool in CLIENTS.iter().filter_map(|client| client.pool.as_ref()) {
        let asked = match options::get().pools {
            Pools::Auto => matches!(pool.switch, Switch::Harmless(..)),
            Pools::Off => true,
            Pools::Keep => false,
        };
        let (name, off) = pool.variable();
        let is_unset = |name| std::env::var_os(name).is_none();
        if asked && is_unset(name) && pool.rivals.iter().all(|&(name, _)| is_unset(name)) {
            let companion = pool.companion.filter(|&(name, _)| is_unset(name));
            let own = (!matches!(pool.switch, Switch::InPython(_))).then_some((name, off));
            for (name, value) in own.into_iter().chain(companion) {
                sys::set_variable(name, value);
            }
        }
    }
    if options::get().pools == Pools::Off {
        python::await_interpreter();
    }
}

/// For each client that used the GPU with its pool on, a sentence on what that hides.
pub fn pools_left_on() -> Vec<String> {
    // By the stacks, as clients unload their plugins and many are loaded but never used.
    let stacks = (1..).map_while(|number| stack::get(StackId(number)));
    let pools =
        pools_of(stacks.flat_map(|stack| stack.frames.iter().filter_map(|call| call.module)));
    let mut sentences: Vec<_> = pools.filter(|pool| pool.is_on()).map(Pool::hides).collect();
    sentences.sort();
    sentences.dedup();
    sentences
}

/// Whether a free from `stack` comes through a client whose pool is off, and would have taken the buffer.
/// That is given by its kind and size, if it is known.
pub fn would_have_pooled(stack: StackId, buffer: Option<(Memory, u64)>) -> bool {
    static KNOWN: Lock<Map<StackId, Option<&Pool>>> = Lock::new(map());
    let known = KNOWN.lock().get(&stack).copied();
    let bypassed = known.unwrap_or_else(|| {
        let frames = stack::get(stack)
            .into_iter()
            .flat_map(|stack| &stack.frames);
        let pool = pools_of(frames.filter_map(|call| call.module))
            .next()
            .filter(|pool| !pool.is_on());
        KNOWN.lock().insert(stack, pool);
        pool
    });
    bypassed.is_some_and(|pool| {
        pool.takes
            .is_none_or(|takes| buffer.is_some_and(|(memory, size)| takes(memory, size)))
    })
}

fn pools_of(modules: impl Iterator<Item = &'static Module>) -> impl Iterator<Item = &'static Pool> {
    let mut seen = HashSet::new();
    let frames = modules
        .filter(move |&module| seen.insert(std::ptr::from_ref(module)))
        .map(|module| Frame {
            module: Some(module.path.to_string_lossy().into_owned()),
            ..Frame::default()
        });
    frames.filter_map(|frame| client_of(&frame)?.pool.as_ref())
}

impl Pool {
    /// The variable and the value that turn it off.
    fn variable(&self) -> (&'static str, &'static str) {
        match self.switch {
            Switch::Harmless(name, off) | Switch::Costly(name, off) => (name, off),
            Switch::CostlyByGpu {
                name,
                nvidia,
                other,
            } => {
                let has_nvidia = std::path::Path::new("/dev/nvidiactl").exists();
                (name, if has_nvidia { nvidia } else { other })
            }
            Switch::InPython(name) => (name, "off"),
        }
    }

    pub(super) fn is_on(&self) -> bool {
        let (name, off) = self.variable();
        let says_off =
            |&(name, part): &(_, &str)| std::env::var(name).is_ok_and(|value| value.contains(part));
        std::env::var_os(name).is_none_or(|value| value != off) && !self.rivals.iter().any(says_off)
    }

    fn hides(&self) -> String {
        let (name, off) = self.variable();
        let cure = match (&self.switch, options::get().pools) {
            (Switch::InPython(_), Pools::Off) => {
                "the program or its environment asks for it".into()
            }
            (Switch::InPython(_), _) => {
                "unless the program turned it off, as pools=off does".into()
            }
            (_, pools) if pools == Pools::Off || std::env::var_os(name).is_some() => {
                format!("{name}={off} turns it off")
            }
            _ => "pools=off turns it off".into(),
        };
        format!(
            "{} hides leaks, overflows and stale uses of the buffers in it ({cure})",
            self.name
        )
    }
}
