//! Which options decide whether a bug is found. A run proves a bug fixed only if it has looked in the
//! same way as the run that found it.

use std::collections::BTreeMap;

use devsan_shadow::Kind;

use super::{DECLARED, Options};

const FOR_ALL: &[&str] = &[
    "pools",
    "track_arrays",
    "ze_route",
    "fail_alloc",
    "stack_depth",
];
const FOR_LEAKS: &[&str] = &["detect_leaks", "leaks", "defer_leaks", "array_leaks"];
#[rustfmt::skip]
const FOR_THE_REST: &[&str] = &[
    "redzone", "front_redzone", "padding_mb", "guard_pages", "guard_align", "guard_mb", "host_heap",
    "quarantine_mb", "poison_kb", "check_at", "require_wait", "kernel_checks", "skip_kernels",
    "detect_uninitialized",
];

/// Those of such options that differ from their defaults, by name.
pub type Sensitivity = BTreeMap<String, String>;

pub fn of(options: &Options) -> Sensitivity {
    let matters = |name| {
        [FOR_ALL, FOR_LEAKS, FOR_THE_REST]
            .iter()
            .any(|names| names.contains(&name))
    };
    let declared = DECLARED.iter().filter(|option| matters(option.name));
    let changed = declared.filter(|option| (option.show)(options) != option.default);
    changed
        .map(|option| (option.name.into(), (option.show)(options)))
        .collect()
}

/// The part that bears on findings of one kind, as a rule spells it. `None` stands for the defaults.
pub fn for_kind(sensitivity: &Sensitivity, kind: &str) -> Option<String> {
    let unrelated = if kind == Kind::Leak.name() {
        FOR_THE_REST
    } else {
        FOR_LEAKS
    };
    let related = sensitivity
        .iter()
        .filter(|(name, _)| !unrelated.contains(&name.as_str()));
    related
        .map(|(name, value)| format!("{name}:{value}"))
        .reduce(|all, next| all + "," + &next)
}
