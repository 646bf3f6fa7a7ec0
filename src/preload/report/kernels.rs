//! The kernels that a finding names.

use devsan_shadow::{Finding, Operation, Problem};

/// Their symbols, most recent first.
pub(super) fn of(finding: &Finding) -> Vec<&str> {
    let operations: &[Operation] = match &finding.problem {
        Problem::StaleUse { kernel, .. } | Problem::WrongContext { kernel, .. } => {
            return kernel.as_deref().into_iter().collect();
        }
        Problem::StaleReplay { recorded: one, .. } | Problem::FreeInFlight { pending: one, .. } => {
            std::slice::from_ref(one)
        }
        Problem::Written {
            kernels,
            certain: true,
            ..
        } => kernels.get(..1).unwrap_or_default(),
        Problem::Written { kernels: all, .. } | Problem::DeviceFault { pending: all, .. } => all,
        _ => &[],
    };
    operations
        .iter()
        .filter_map(|work| work.kernel.as_deref())
        .collect()
}

/// The launch to lead with: the last to have a buffer with a stray write, or the only work that
/// was unfinished at a fault.
pub(super) fn suspect(finding: &Finding) -> Option<&Operation> {
    let work = match &finding.problem {
        Problem::Written { kernels, .. } => kernels.first(),
        Problem::DeviceFault { pending, .. } if pending.len() == 1 => pending.first(),
        _ => None,
    };
    work.filter(|work| work.kernel.is_some())
}

pub(super) fn demangled(symbol: &str) -> String {
    // Without the prefix a short name such as `f` would be read as a type.
    let mangled = symbol
        .starts_with("_Z")
        .then(|| cpp_demangle::Symbol::new(symbol).ok());
    let name = mangled.flatten().and_then(|symbol| symbol.demangle().ok());
    name.unwrap_or_else(|| symbol.into())
}
