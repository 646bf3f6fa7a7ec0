//! The rewriter of SPIR-V on what real compilers write, and Khronos's validator and Intel's compiler on what it writes.

#[path = "../../../fixtures/fuzz/spirv/properties.rs"]
mod properties;

use std::fs;
use std::path::Path;
use std::process::Command;

use devsan_instrument::spirv::{Binary, Module};
use devsan_instrument::{Checked, Coverage};
use devsan_shadow::Pattern;
use devsan_spirv::names::MAGIC_NUMBER;
use object::{Object, ObjectSection};

use self::properties::rewrite;
use crate::support::{self, Run};

fn compiled(names: &[&str], optimization: &str) -> Option<Vec<u8>> {
    let modules = names
        .iter()
        .map(|name| support::compile_spirv(&format!("fixtures/spirv/{name}.cl"), optimization));
    Some(modules.collect::<Option<Vec<_>>>()?.concat())
}

fn seeds() -> Option<Vec<Vec<u8>>> {
    let all = [&["kernels"][..], &["caller", "library"]]
        .into_iter()
        .flat_map(|names| ["-O0", "-O1"].map(|level| compiled(names, level)));
    all.collect()
}

fn read(code: &[u8]) -> Module {
    Module::new(Binary::read_all(code).unwrap()).unwrap()
}

/// Runs `tool` in a folder that has the code in `twin.spv`.
fn assert_accepts(tool: &mut Command, code: &[u8]) {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("twin.spv"), code).unwrap();
    tool.current_dir(&folder)
        .arg("twin.spv")
        .run()
        .assert_exit(0);
}

#[test]
fn the_checks_are_as_in_their_snapshot_and_the_code_is_valid() {
    let Some((seeds, validator)) = seeds().zip(support::dependency("pocl/bin/spirv-val")) else {
        return;
    };
    let mut listing = String::new();
    for module in seeds.iter().map(|seed| read(seed)) {
        for entry in module.entries() {
            let [twin, _] = [None, Some(Pattern::UNWRITTEN.0)].map(|unwritten| {
                let twin = rewrite(&module, &entry.name, unwritten).unwrap();
                assert_accepts(&mut Command::new(&validator), &twin.code);
                twin
            });
            let Checked {
                checks, coverage, ..
            } = twin.checked;
            listing += &format!("{}: {coverage:?}\n", entry.name);
            for (object, site) in checks
                .iter()
                .flat_map(|check| check.sites.iter().map(|site| (&check.object, site)))
            {
                let lines = Vec::from_iter(
                    site.place
                        .source
                        .iter()
                        .map(|line| format!("{}:{}", line.function, line.line)),
                );
                listing += &format!(
                    "    {:?} of {} in {object:?} at {}\n",
                    site.kind,
                    site.width,
                    lines.join(" < ")
                );
            }
        }
    }
    let mut settings = insta::Settings::clone_current();
    settings.set_prepend_module_to_snapshot(false);
    settings.bind(|| insta::assert_snapshot!("spirv", listing, ""));
}

#[test]
fn a_damaged_module_is_refused_or_rewritten() {
    let Some(seeds) = seeds() else { return };
    let (mut random, mut rewritten) = (fastrand::Rng::with_seed(support::number("SEED", 1)), 0);
    for _ in 0..if support::flag("LONG") { 5000 } else { 400 } {
        let mut parts = Binary::read_all(&seeds[random.usize(..seeds.len())]).unwrap();
        let Binary {
            header,
            instructions,
        } = &mut parts[0];
        for _ in 0..random.usize(1..12) {
            let [at, other] = [(); 2].map(|()| random.usize(..instructions.len()));
            let (opcode, place) = (instructions[other].opcode, random.usize(..6));
            match (random.usize(..8), instructions[at].operands.get_mut(place)) {
                (0, _) => instructions.swap(at, other),
                (1, _) => instructions[at].opcode = opcode,
                (2, _) => instructions[at].operands.truncate(place),
                (3, Some(word)) => *word = u32::MAX - random.u32(..2) * (1 << 31),
                (_, word) => word
                    .into_iter()
                    .for_each(|word| *word = random.u32(..header[3])),
            }
        }
        rewritten += properties::check(&Vec::from_iter(parts.iter().flat_map(Binary::bytes)));
    }
    assert!(rewritten > 400, "the damage leaves too little to test");
}

/// DPC++ puts each module into a section of the library that has it.
fn modules_in(library: &Path) -> Vec<Vec<u8>> {
    let bytes = fs::read(library).unwrap();
    let file = object::File::parse(&*bytes).unwrap();
    let sections = file.sections().filter(|section| {
        section
            .name()
            .is_ok_and(|name| name.contains("sycl-spir64"))
    });
    let words = Vec::from_iter(
        sections
            .flat_map(|section| section.data().unwrap().as_chunks().0)
            .map(|&word| u32::from_le_bytes(word)),
    );
    let (mut modules, mut at) = (Vec::<Vec<u8>>::new(), 0);
    while let Some(&word) = words.get(at) {
        let length = if word == MAGIC_NUMBER {
            5
        } else {
            word as usize >> 16
        };
        modules.extend((word == MAGIC_NUMBER).then(Vec::new));
        modules.last_mut().unwrap().extend(
            words[at..at + length]
                .iter()
                .flat_map(|word| word.to_le_bytes()),
        );
        // Zeroes pad a module.
        at += length.max(1);
    }
    modules
}

#[test]
fn dpnps_kernels_are_checked_and_intels_compiler_builds_them() {
    let Some((sycl, ocloc)) = support::dependency("sycl/lib").zip(support::dependency("ocloc/usr"))
    else {
        return;
    };
    let libraries = Command::new("find")
        .arg(sycl)
        .args(["-path", "*/dpnp/*.so"])
        .run()
        .stdout;
    let mut libraries = Vec::from_iter(libraries.lines());
    libraries.sort();
    let mut modules = Vec::from_iter(
        libraries
            .into_iter()
            .flat_map(|library| modules_in(library.as_ref())),
    );
    assert!(modules.len() > 17_000, "{}", modules.len());
    fastrand::Rng::with_seed(support::number("SEED", 1)).shuffle(&mut modules);
    let (rewritten, built) = if support::flag("LONG") {
        (modules.len(), 100)
    } else {
        (300, 4)
    };

    let (mut all, folder) = (Coverage::default(), ocloc.join("lib/x86_64-linux-gnu"));
    let compiler = fs::read_dir(ocloc.join("bin"))
        .unwrap()
        .next()
        .unwrap()
        .unwrap()
        .path();
    for (index, module) in modules[..rewritten]
        .iter()
        .map(|code| read(code))
        .enumerate()
    {
        for entry in module.entries() {
            let twin = rewrite(&module, &entry.name, None)
                .unwrap_or_else(|error| panic!("{}: {error}", entry.name));
            all.checked += twin.checked.coverage.checked;
            all.unchecked += twin.checked.coverage.unchecked;
            for gpu in ["bmg", "pvc"].into_iter().filter(|_| index < built) {
                let mut command = Command::new(folder.join("ld-linux-x86-64.so.2"));
                command
                    .arg("--library-path")
                    .args([&folder, &compiler])
                    .args(["compile", "-spirv_input", "-device", gpu, "-file"]);
                assert_accepts(&mut command, &twin.code);
            }
        }
    }
    println!("{rewritten} modules: {all:?}");
    assert!(
        all.checked * 100 >= (all.checked + all.unchecked) * 95,
        "{all:?}"
    );
}
