//! Each census and each signature, against the headers.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;

use regex_lite::Regex;

use super::words;
use crate::runtime::headers::Headers;
use crate::runtime::{ALL, Api, Runtime, ze};

/// The section of each name.
fn sections(runtime: &Runtime) -> BTreeMap<&'static str, &'static str> {
    let known = [
        "[checked]",
        "[pointer]",
        "[work]",
        "[context]",
        "[irrelevant]",
    ];
    let (mut sections, mut section) = (BTreeMap::new(), None);
    for word in words(runtime.census) {
        if known.contains(&word) {
            section = Some(word);
        } else {
            assert!(
                word.starts_with(runtime.prefix),
                "{word} is in the wrong census"
            );
            assert_eq!(
                sections.insert(word, section.unwrap()),
                None,
                "{word} is listed twice"
            );
        }
    }
    sections
}

/// The name and the sizes of each hook for a function of `runtime`, whichever folder it is in.
fn hooks(runtime: &Runtime) -> impl Iterator<Item = (&'static str, &'static [usize])> {
    let all = ALL
        .iter()
        .flat_map(|runtime| runtime.hooks())
        .chain(ze::hooks_by_name());
    all.map(|hook| (hook.symbol.name, hook.sizes))
        .filter(|hook| hook.0.starts_with(runtime.prefix))
}

/// The names and sizes of the functions that devsan only calls.
fn imports(runtime: &Runtime) -> Vec<(String, Vec<usize>)> {
    let folder = ["ze", "hsa", "hip", "cuda"][runtime.api as usize];
    let files = fs::read_dir(format!("{}/runtime/{folder}", env!("CARGO_MANIFEST_DIR"))).unwrap();
    let source: String = files
        .map(|file| file.unwrap().path())
        .filter(|path| path.is_file())
        .map(|path| fs::read_to_string(path).unwrap())
        .collect();
    let declaration = Regex::new(r"\bfn (\w+)\(([^{}=]*?)\) -> ([^{}=;]+);").unwrap();
    let size_of = |name: &str| match name.trim() {
        "u16" => 2,
        "u32" | "i32" | "Ordinal" | "Status" => 4,
        _ => 8,
    };
    let import = |found: regex_lite::Captures| {
        let parameters = found[2]
            .split(',')
            .filter_map(|parameter| Some(parameter.split_once(": ")?.1));
        (
            found[1].to_owned(),
            [&found[3]]
                .into_iter()
                .chain(parameters)
                .map(size_of)
                .collect(),
        )
    };
    declaration.captures_iter(&source).map(import).collect()
}

#[test]
fn every_function_of_the_headers_is_in_its_census() {
    for runtime in ALL {
        let Some(headers) = Headers::of(runtime.api) else {
            return;
        };
        let (functions, sections) = (headers.functions(runtime.prefix), sections(runtime));
        assert!(functions.len() > 200, "only {} functions", functions.len());
        let is_listed =
            |name: &&String| sections.contains_key(&***name) || is_loaders(runtime, name);
        let missing: Vec<_> = functions.keys().filter(|name| !is_listed(name)).collect();
        assert!(missing.is_empty(), "add these to census.txt: {missing:?}");
    }
}

/// Level Zero's headers also declare the ways into the loader's tables and its tracing layer.
fn is_loaders(runtime: &Runtime, name: &str) -> bool {
    matches!(runtime.api, Api::Ze) && (name.ends_with("ProcAddrTable") || name.starts_with("zel"))
}

#[test]
fn what_a_census_calls_checked_is_what_has_a_hook() {
    for runtime in ALL {
        let hooked = hooks(runtime)
            .map(|hook| hook.0)
            .filter(|name| !is_loaders(runtime, name));
        let checked = sections(runtime)
            .into_iter()
            .filter(|entry| entry.1 == "[checked]");
        let [hooked, checked]: [BTreeSet<_>; 2] =
            [hooked.collect(), checked.map(|entry| entry.0).collect()];
        let differing: Vec<_> = hooked.symmetric_difference(&checked).collect();
        assert!(differing.is_empty(), "{differing:?}");
    }
}

/// Each parameter must take as many registers or stack slots as the header's, and lose no bit.
#[test]
fn signatures_are_those_of_the_headers() {
    for runtime in ALL {
        let Some(headers) = Headers::of(runtime.api) else {
            return;
        };
        let functions = headers.functions(runtime.prefix);
        let hooks = hooks(runtime).map(|(name, sizes)| (name.to_owned(), sizes.to_vec()));
        let mut conditions = Vec::new();
        for (name, ours) in hooks.chain(imports(runtime)) {
            // The others are newer than any header that can be installed, or a driver's own.
            let Some(theirs) = functions.get(&name) else {
                continue;
            };
            assert_eq!(ours.len(), theirs.len(), "the parameters of {name}");
            conditions.extend(ours.iter().zip(theirs).map(|(ours, theirs)| match theirs.as_str() {
                "void" => format!("/* {name} */ {ours} == 0"),
                c => format!("/* {name} */ sizeof({c}) <= {ours} && (sizeof({c}) + 7) / 8 == ({ours} + 7) / 8"),
            }));
        }
        headers.assert(400, conditions);
    }
}

#[test]
fn only_a_name_that_may_matter_and_is_not_listed_is_unknown() {
    let [ze, hsa, hip, cuda] = ALL;
    assert!(ze.is_unknown(c"zeCommandListAppendTeleport") && cuda.is_unknown(c"cuMemcpy4D"));
    assert!(hsa.is_unknown(c"hsa_amd_sdma_queue_create") && hip.is_unknown(c"hipMallocLater"));
    assert!(!ze.is_unknown(c"zeMemPutIpcHandle") && !ze.is_unknown(c"zesMemoryGetState"));
    assert!(!cuda.is_unknown(c"cuDeviceGetColour"));
}
