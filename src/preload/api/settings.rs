//! Options that a program sets in its code.

use crate::options::{self, Options};
use crate::report::sink;
use crate::{checker, process};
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
    process::change_options(|old| {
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
    rules.into_iter().for_each(sink::set_suppressions);
    Ok(())
}

fn check_in_time(old: &Options, new: &Options) -> Result<(), String> {
    if let Some(name) = changed!(old, new: pools, ze_route, require_device, help) {
        let variable = options::VARIABLE;
        return Err(format!(
            "option '{name}' acts from the start of the process; set it in {variable}"
        ));
    }
    let early = changed!(old, new: redzone, front_redzone, quarantine_mb, poison_kb, check_at,
        stack_depth, suppressions, report_dir, fail_alloc);
    match early.filter(|_| checker::has_started()) {
        Some(name) => Err(format!(
            "option '{name}' must be set before the first GPU call, scope or pool"
        )),
        None => Ok(()),
    }
}
