//! What tells one finding from another, before any symbol is looked up.

use std::collections::BTreeSet;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};

use devsan_common::report::fingerprint::blames_kernels;
use devsan_shadow::{Kind, SourceLine, StackId};

/// One bug: a kind, a stack, and a digest of the suspect kernels.
pub(super) type Key = (Kind, StackId, u64);

/// One occurrence of a bug, as far as a suppression rule can see it.
#[derive(Clone, Copy)]
pub(super) struct Case {
    pub key: Key,
    /// A digest of its other stacks. A rule may match one occurrence by these, and not the next.
    pub history: u64,
    /// Where the misused buffer was allocated. A baseline has a rule for each such place.
    pub allocation: Option<StackId>,
    pub leaked_bytes: Option<u64>,
}

impl Case {
    pub fn new(kind: Kind, stack: StackId, kernels: &[&str]) -> Self {
        let suspects = kernels.iter().filter(|_| blames_kernels(kind.name()));
        Self {
            key: (kind, stack, digest(suspects.collect::<BTreeSet<_>>())),
            history: 0,
            allocation: None,
            leaked_bytes: None,
        }
    }

    pub fn in_kernel(kind: Kind, kernel: &str, source: &[SourceLine]) -> Self {
        Self {
            key: (kind, StackId::NONE, digest((kernel, source))),
            ..Self::new(kind, StackId::NONE, &[])
        }
    }

    pub fn leak(stack: StackId, bytes: u64) -> Self {
        Self {
            leaked_bytes: Some(bytes),
            ..Self::new(Kind::Leak, stack, &[])
        }
    }

    pub fn with_allocation(self, allocation: Option<StackId>) -> Self {
        Self { allocation, ..self }.with_history(allocation)
    }

    pub fn with_history(self, history: impl Hash) -> Self {
        Self {
            history: digest(history),
            ..self
        }
    }
}

fn digest(value: impl Hash) -> u64 {
    BuildHasherDefault::<DefaultHasher>::new().hash_one(value)
}
