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
        Problem::UnwrittenInput { kernel, .. } => return vec![kernel],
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

/// What its author calls a kernel. That of SYCL has the symbol of a type, which the compiler may have wrapped in another.
pub fn name(symbol: &str) -> String {
    const WRAPPERS: [&str; 2] = [
        "sycl::_V1::detail::RoundedRangeKernel<",
        "sycl::_V1::detail::__pf_kernel_wrapper<",
    ];
    let full = demangled(symbol);
    let Some(mut name) = full.strip_prefix("typeinfo name for ") else {
        return full;
    };
    if let Some(arguments) = WRAPPERS
        .iter()
        .find_map(|wrapper| name.strip_prefix(wrapper)?.strip_suffix('>'))
    {
        name = outermost_parts(arguments.trim_end(), ", ")
            .last()
            .unwrap_or(name);
    }
    let scopes: Vec<_> = outermost_parts(name, "::").collect();
    let is_function =
        |scope: &&str| scope.contains('(') && !scope.starts_with("(anonymous") || *scope == "main";
    match scopes.iter().rposition(|scope| {
        is_function(&scope.split('<').next().unwrap_or(scope))
            || scope.ends_with(')') && scope.contains(">(")
    }) {
        Some(last) if last + 1 < scopes.len() => scopes[last + 1..].join("::"),
        // A lambda has no name, so it goes by the function that has it.
        _ if scopes
            .last()
            .is_some_and(|last| last.starts_with("{lambda")) =>
        {
            let lambdas = scopes
                .iter()
                .filter(|scope| !scope.starts_with("operator()"));
            let lambdas = lambdas.map(|scope| {
                scope
                    .strip_prefix("{lambda")
                    .and_then(|rest| rest.rsplit_once('#'))
                    .map_or(scope.to_string(), |(_, number)| {
                        format!("{{lambda#{number}")
                    })
            });
            Vec::from_iter(lambdas).join("::")
        }
        _ => name.into(),
    }
}

/// Splits `text` at each separator that is in no brackets.
fn outermost_parts<'a>(mut text: &'a str, separator: &str) -> impl Iterator<Item = &'a str> {
    std::iter::from_fn(move || {
        let mut depth = 0;
        let end = text.char_indices().find(|&(at, c)| {
            depth += i32::from("<({".contains(c)) - i32::from(">)}".contains(c));
            depth == 0 && text[at..].starts_with(separator)
        });
        let (part, rest) = text.split_at(end.map_or(text.len(), |(at, _)| at));
        text = rest.strip_prefix(separator).unwrap_or(rest);
        (!part.is_empty()).then_some(part)
    })
}

#[cfg(test)]
mod tests {
    use super::name;

    #[test]
    fn a_sycl_kernel_has_the_name_that_its_author_gave_it() {
        for (symbol, expected) in [
            ("_ZTSZZ4mainENKUlRN4sycl3_V17handlerEE5_clES2_E2K7", "K7"),
            (
                "_ZTSN4sycl3_V16detail19__pf_kernel_wrapperIZ4mainE5ScaleEE",
                "Scale",
            ),
            ("_ZTSN4math3AddIfEE", "math::Add<float>"),
            ("_ZTSZL4stepvEUlvE0_", "step()::{lambda#2}"),
            ("_Z10InitializeiPi", "Initialize(int, int*)"),
            ("scale", "scale"),
        ] {
            assert_eq!(name(symbol), expected);
        }
    }
}
