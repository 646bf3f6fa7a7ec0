//! PyTorch's cache, whose switch is one key among the user's own settings of its allocator.

use std::env;
use std::sync::OnceLock;

use crate::options::{self, Pools};
use crate::sys;

pub(super) const BACKEND: &str = "backend:cudaMallocAsync";
/// PyTorch reads the first of these that is set. Older versions know only the first or the second.
const VARIABLES: [&str; 3] = [
    "PYTORCH_CUDA_ALLOC_CONF",
    "PYTORCH_HIP_ALLOC_CONF",
    "PYTORCH_ALLOC_CONF",
];
const NO_CACHING: [&str; 2] = [
    "PYTORCH_NO_CUDA_MEMORY_CACHING",
    "PYTORCH_NO_HIP_MEMORY_CACHING",
];

/// What PyTorch found when it was loaded. A later change of the variables has no effect on its backend.
static IS_CACHE_ON: OnceLock<bool> = OnceLock::new();

/// Adds the backend to the user's settings, unless they name one. With `false`, it takes it out again.
pub(super) fn set_backend(is_wanted: bool) {
    let without_ours = |value: String| {
        let own = value
            .strip_suffix(BACKEND)
            .map(|own| own.trim_end_matches(','));
        Some(own.unwrap_or(&value).to_owned()).filter(|own| !own.is_empty())
    };
    let settings = VARIABLES
        .iter()
        .find_map(|name| without_ours(env::var(name).ok()?));
    let adds = is_wanted
        && !has_no_caching()
        && settings.as_ref().is_none_or(|own| !own.contains("backend"));
    let value: Vec<_> = settings
        .as_deref()
        .into_iter()
        .chain(adds.then_some(BACKEND))
        .collect();
    for name in &VARIABLES[..2] {
        if env::var_os(name).is_some() || (adds && *name == VARIABLES[0]) {
            sys::set_variable(name, value.join(","));
        }
    }
}

/// The library with the cache is about to read the variables, which the program may have set since it
/// started. Builds for ROCm before 2.8 have no other backend, and abort if they are asked for it.
pub(super) fn is_loading(has_backend: bool) {
    if options::get().pools == Pools::Off {
        set_backend(has_backend);
    }
    IS_CACHE_ON.get_or_init(is_cache_on);
}

pub(super) fn is_cache_on() -> bool {
    let by_variables = || {
        let settings = VARIABLES.iter().find_map(|name| env::var(name).ok());
        !has_no_caching() && !settings.is_some_and(|settings| settings.contains("MallocAsync"))
    };
    IS_CACHE_ON.get().copied().unwrap_or_else(by_variables)
}

fn has_no_caching() -> bool {
    NO_CACHING
        .iter()
        .any(|name| env::var(name).is_ok_and(|value| value == "1"))
}
