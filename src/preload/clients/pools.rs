//! The `pools` option. A pool hands out parts of its slabs, and devsan sees only the slabs.

use devsan_shadow::{Memory, StackId};
use hashbrown::HashSet;

use super::table::CLIENTS;
use super::{Pool, Switch, client_at, python, pytorch};
use crate::options::{self, Pools};
use crate::stack::{self, Module};
use crate::sys::{self, Lock, Map, map};

/// Sets the variables that `pools` asks for, but for those that the user has set. Clients read
/// them when they start, so this comes before any GPU call.
pub fn turn_pools_off() {
    for pool in CLIENTS.iter().filter_map(|client| client.pool.as_ref()) {
        let asked = match options::get().pools {
            Pools::Auto => matches!(pool.switch, Switch::Harmless(..)),
            Pools::Off => true,
            Pools::Keep => false,
        };
        let Some((name, off)) = pool.variable() else {
            continue;
        };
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
        pytorch::set_backend(true);
        python::await_interpreter();
    }
}

/// The names of the pools whose arrays devsan sees.
static WATCHED: Lock<Vec<&str>> = Lock::new(Vec::new());

/// Whether the client with the module at `path` has a pool, and that is on.
pub fn is_pool_on(path: &str) -> bool {
    client_at(path)
        .and_then(|client| client.pool.as_ref())
        .is_some_and(Pool::is_on)
}

/// Whether devsan sees, from now on, the arrays in the pool of the client with the module at `path`.
pub fn note_watched(path: &str, is_watched: bool) {
    if let Some(pool) = client_at(path).and_then(|client| client.pool.as_ref()) {
        let mut watched = WATCHED.lock();
        watched.retain(|&name| name != pool.name);
        watched.extend(is_watched.then_some(pool.name));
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
    let modules = modules.filter(move |&module| seen.insert(std::ptr::from_ref(module)));
    modules.filter_map(|module| client_at(&module.path.to_string_lossy())?.pool.as_ref())
}

impl Pool {
    /// The variable and the value that turn it off, if it has such a pair.
    fn variable(&self) -> Option<(&'static str, &'static str)> {
        match self.switch {
            Switch::Harmless(name, off) | Switch::Costly(name, off) => Some((name, off)),
            Switch::CostlyByGpu {
                name,
                nvidia,
                other,
            } => {
                let has_nvidia = std::path::Path::new("/dev/nvidiactl").exists();
                Some((name, if has_nvidia { nvidia } else { other }))
            }
            Switch::InPython(name) => Some((name, "off")),
            Switch::PyTorch | Switch::Missing => None,
        }
    }

    pub(super) fn is_on(&self) -> bool {
        if matches!(self.switch, Switch::PyTorch) {
            return pytorch::is_cache_on();
        }
        let rivals = self
            .rivals
            .iter()
            .filter_map(|&(name, off)| Some((name, off?)));
        let mut switches = self.variable().into_iter().chain(rivals);
        !switches.any(|(name, off)| std::env::var_os(name).is_some_and(|value| value == off))
    }

    fn hides(&self) -> String {
        let is_demanded = options::get().pools == Pools::Off;
        let rival = self
            .rivals
            .iter()
            .find(|&&(name, _)| std::env::var_os(name).is_some());
        let cure = match (&self.switch, self.variable()) {
            (Switch::Missing, _) => "nothing turns it off".into(),
            (Switch::InPython(_), _) if is_demanded => {
                "the program or its environment asks for it".into()
            }
            (Switch::InPython(_), _) => {
                "unless the program turned it off, as pools=off does".into()
            }
            (Switch::PyTorch, _) if is_demanded => {
                format!(
                    "its settings name another backend than {}, or this build has none",
                    pytorch::BACKEND
                )
            }
            (_, Some((name, off))) if std::env::var_os(name).is_some() => {
                format!("{name}={off} turns it off")
            }
            _ => rival.map_or("pools=off turns it off".into(), |(name, _)| {
                format!("{name} keeps it on")
            }),
        };
        let can_be_watched = matches!(
            self.switch,
            Switch::PyTorch | Switch::Missing | Switch::InPython(_)
        );
        let (name, is_watched) = (self.name, WATCHED.lock().contains(&self.name));
        if is_watched {
            format!(
                "{name} has no redzones, and so hides an overflow by a kernel that is not checked ({cure})"
            )
        } else if can_be_watched && options::get().track_arrays {
            format!(
                "{name} hides leaks, overflows and stale uses of the buffers in it, as devsan has seen none, or does not recognize this version ({cure})"
            )
        } else {
            format!("{name} hides leaks, overflows and stale uses of the buffers in it ({cure})")
        }
    }
}
