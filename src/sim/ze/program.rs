//! The SPIR-V of a module, with its variables in the GPU's memory, as the executor gets it.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock, PoisonError, Weak};

use crate::api::device::SUB_GROUPS;
use crate::remote::Executor;
use crate::wire::Request;
use devsan_spirv::{Binary, Divergence, Entry, Linkage, Variable};

/// One SPIR-V module.
pub struct Part {
    pub binary: Binary,
    linkage: Linkage,
    /// Each with its address, unless it is another module's.
    variables: Vec<(Variable, Option<usize>)>,
    divergence: OnceLock<HashMap<String, Divergence>>,
}

impl Part {
    pub fn new(binary: Binary, variables: Vec<(Variable, Option<usize>)>) -> Self {
        Self {
            linkage: binary.linkage(),
            binary,
            variables,
            divergence: OnceLock::new(),
        }
    }

    fn divergence(&self, kernel: &str) -> Option<Divergence> {
        self.divergence
            .get_or_init(|| self.binary.divergence())
            .get(kernel)
            .copied()
    }

    fn address_of(&self, symbol: &str) -> Option<usize> {
        self.variables
            .iter()
            .find_map(|(variable, address)| address.filter(|_| variable.names[0] == symbol))
    }

    /// `all` are the parts of its program.
    fn for_engine(&self, all: &[Arc<Part>], executor: &Executor) -> Vec<u8> {
        let placed = self.variables.iter().filter_map(|(variable, address)| {
            // As with any linker, the first definition of a name serves all.
            let shared = all
                .iter()
                .find_map(|part| part.address_of(&variable.names[0]));
            Some((variable.id, shared.or(*address)?))
        });
        let mut binary = self.binary.clone();
        binary.strip_debug_information();
        binary.allow_optimization();
        binary.place(&Vec::from_iter(placed));
        // Left to itself, PoCL makes one sub-group of each row of a work-group.
        binary.fix_sub_group_size(SUB_GROUPS[0], |kernel| {
            self.divergence(kernel) != Some(Divergence::BySubGroup)
                || executor.forbids_divergence().is_none()
        });
        binary.bytes()
    }
}

pub struct Program {
    id: u64,
    pub parts: Vec<Arc<Part>>,
    /// Those of the modules that it has been linked with.
    libraries: Mutex<Vec<Arc<Part>>>,
    /// Set once that has been sent the program.
    executor: OnceLock<Weak<Executor>>,
}

impl Program {
    pub fn new(parts: Vec<Arc<Part>>) -> Self {
        static COUNT: AtomicU64 = AtomicU64::new(0);
        Self {
            id: COUNT.fetch_add(1, Relaxed),
            parts,
            libraries: Mutex::default(),
            executor: OnceLock::new(),
        }
    }

    pub fn link(&self, other: &Self) {
        self.libraries
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .extend(other.parts.iter().cloned());
    }

    pub fn divergence(&self, entry: &Entry) -> Option<Divergence> {
        self.parts
            .iter()
            .find_map(|part| part.divergence(&entry.name))
    }

    /// Returns the number by which the executor knows it.
    pub fn load(&self, executor: &Arc<Executor>) -> u64 {
        self.executor.get_or_init(|| {
            let parts = self.needed_parts();
            executor.send(&Request::Load {
                program: self.id,
                modules: parts
                    .iter()
                    .map(|part| part.for_engine(&parts, executor))
                    .collect(),
            });
            Arc::downgrade(executor)
        });
        self.id
    }

    /// Its own, and those of its libraries that define something which it lacks.
    fn needed_parts(&self) -> Vec<Arc<Part>> {
        let libraries = self
            .libraries
            .lock()
            .unwrap_or_else(PoisonError::into_inner);
        let [own, offered] = [&self.parts, &libraries]
            .map(|parts| Vec::from_iter(parts.iter().map(|part| &part.linkage)));
        let needed = Linkage::needed(&own, &offered)
            .into_iter()
            .map(|index| &libraries[index]);
        self.parts.iter().chain(needed).cloned().collect()
    }
}

impl Drop for Program {
    fn drop(&mut self) {
        if let Some(executor) = self
            .executor
            .get()
            .and_then(Weak::upgrade)
            .filter(|executor| executor.is_ours())
        {
            executor.send(&Request::Unload { program: self.id });
        }
    }
}
