//! Options that a program sets in its code.

use crate::checker::Config;
use crate::options::{self, Options};
use crate::process::started_checker;
use crate::report::sink;
use devsan_common::report::suppressions::Suppressions;

/// The first of the named options in which `$old` and `$new` differ.
macro_rules! changed {
    ($old:ident, $new:ident: $($name:ident),*) => {
        None$(.or(($old.$name != $new.$name).then_some(stringify!($name))))*
    };
}

/// All of `text` takes effect, or none. Giving an option the value that it has is never too late.
pub fn set(text: &str) -> Result<(), String> {
    let environment = std::env::var(options::VARIABLE).unwrap_or_default();
    let mut rules = None;
    options::change(|old| {
        let mut new = old.clone();
        new.apply_beneath(text, &environment)
            .map_err(|error| error.to_string())?;
        check_in_time(old, &new)?;
        if old.suppressions != new.suppressions {
            let loaded = new.suppressions.as_deref().map(Suppressions::load);
            rules = Some(loaded.transpose()?.unwrap_or_default());
        }
        Ok::<_, String>(new)
    })?;
    if let Some(rules) = rules {
        sink::set_suppressions(rules);
    }
    if let Some(checker) = started_checker() {
        checker.reconfigure(&Config::from(options::get()));
    }
    Ok(())
}

fn check_in_time(old: &Options, new: &Options) -> Result<(), String> {
    let fixed = changed!(old, new: strict, pools, track_arrays, host_heap, leaks, ze_route, require_device, help);
    if let Some(name) = fixed {
        let variable = options::VARIABLE;
        return Err(format!(
            "option '{name}' acts from the start of the process; set it in {variable}"
        ));
    }
    let early = changed!(old, new: redzone, front_redzone, padding_mb, quarantine_mb, poison_kb, check_at,
        guard_pages, guard_align, guard_mb, trace_faults, stack_depth, suppressions, report_dir,
        fail_alloc, memory, kernel_checks, skip_kernels, detect_uninitialized);
    match early.filter(|_| started_checker().is_some()) {
        Some(name) => Err(format!(
            "option '{name}' must be set before the first GPU call, scope or pool"
        )),
        None => Ok(()),
    }
}
