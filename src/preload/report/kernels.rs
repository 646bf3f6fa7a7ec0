//! The kernels that a finding names.

use devsan_shadow::{Finding, Operation, Problem};

use crate::clients;

/// Their symbols, most recent first.
pub(super) fn of(finding: &Finding) -> Vec<&str> {
    let operations: &[Operation] = match &finding.problem {
        Problem::StaleUse { kernel, .. } | Problem::WrongContext { kernel, .. } => {
            return kernel.as_deref().into_iter().collect();
        }
        Problem::BadAccess(access) => return vec![&access.kernel],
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

/// The likelier of the launches that had a buffer with a stray write, most recent first. A framework's
/// own kernels fill and read nearly every array, and are suspected only if no other kernel had it.
pub(super) fn writers(problem: &Problem) -> Vec<&Operation> {
    let Problem::Written {
        kernels,
        first,
        certain,
        ..
    } = problem
    else {
        return Vec::new();
    };
    let all = kernels.iter().chain(first.as_deref());
    let is_users = |work: &&Operation| {
        !clients::is_stock_kernel(work.kernel.as_deref().unwrap_or_default(), work.site.stack)
    };
    match all.clone().filter(is_users).collect::<Vec<_>>() {
        _ if *certain => all.take(1).collect(),
        users if users.is_empty() => all.collect(),
        users => users,
    }
}

/// The launch to lead with: that of the only kernel which may have made a stray write, or the only work that was
/// unfinished at a fault.
pub(super) fn suspect(finding: &Finding) -> Option<&Operation> {
    let work = match &finding.problem {
        Problem::DeviceFault { pending, .. } if pending.len() == 1 => pending.first(),
        problem => {
            let writers = writers(problem);
            writers
                .first()
                .copied()
                .filter(|first| writers.iter().all(|other| other.kernel == first.kernel))
        }
    };
    work.filter(|work| work.kernel.is_some())
}

pub fn demangled(symbol: &str) -> String {
    // Without the prefix a short name such as `f` would be read as a type.
    let mangled = symbol
        .starts_with("_Z")
        .then(|| cpp_demangle::Symbol::new(symbol).ok());
    let name = mangled.flatten().and_then(|symbol| symbol.demangle().ok());
    name.unwrap_or_else(|| symbol.into())
}
