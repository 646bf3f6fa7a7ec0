//! The ABI against the installed headers, as assertions for the C compiler. Calls that are newer
//! than the headers are passed over; `CPATH` can name newer ones.

use std::io::Write;
use std::process::{Command, Stdio};

use regex_lite::Regex;

use super::{CORE, abi, tables};

const HEADERS: &str = "
#include <stddef.h>
#include <level_zero/ze_ddi.h>
#include <level_zero/layers/zel_tracing_api.h>
#include <level_zero/layers/zel_tracing_register_cb.h>
";

fn cc(flag: &str, source: &str) -> String {
    let mut cc = Command::new("cc");
    cc.args([flag, "-P", "-xc", "-"])
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped());
    let mut cc = cc.spawn().expect("a C compiler");
    cc.stdin
        .take()
        .unwrap()
        .write_all(format!("{HEADERS}{source}").as_bytes())
        .unwrap();
    let output = cc.wait_with_output().unwrap();
    let errors = String::from_utf8_lossy(&output.stderr);
    assert!(
        output.status.success(),
        "{errors}\n(fixtures/setup installs the headers)"
    );
    String::from_utf8(output.stdout).unwrap()
}

fn assert_in_c(at_least: usize, conditions: impl IntoIterator<Item = String>) {
    let lines: Vec<_> = conditions
        .into_iter()
        .map(|it| format!("_Static_assert({it}, \"{it}\");\n"))
        .collect();
    assert!(
        lines.len() >= at_least,
        "only {} things were compared",
        lines.len()
    );
    cc("-fsyntax-only", &lines.concat());
}

#[test]
fn constants_match() {
    let timestamp = format!(
        "sizeof(ze_kernel_timestamp_result_t) == {}",
        abi::KERNEL_TIMESTAMP
    );
    let constants = abi::CONSTANTS
        .iter()
        .map(|(name, value)| format!("{name} == {value}"));
    assert_in_c(30, constants.chain([timestamp]));
}

#[test]
fn structures_match() {
    let members = abi::MEMBERS
        .iter()
        .copied()
        .flatten()
        .map(|(of, member, offset, size)| {
            format!(
                "offsetof({of}, {member}) == {offset} && sizeof((({of} *)0)->{member}) == {size}"
            )
        });
    let image_box = format!("sizeof(ze_image_region_t) == {}", size_of::<abi::Box3>());
    assert_in_c(40, members.chain([image_box]));
}

#[test]
fn arguments_match() {
    let declarations = cc("-E", "");
    let mut conditions = Vec::new();
    for call in CORE.iter().flat_map(|calls| calls.traced).map(|it| it()) {
        let Some((_, rest)) = declarations.split_once(&format!("\n{}(", call.name)) else {
            continue;
        };
        let parameters: Vec<_> = rest
            .split_once(')')
            .unwrap()
            .0
            .split(',')
            .map(str::trim)
            .collect();
        assert_eq!(parameters.len(), call.arguments.len(), "{}", call.name);
        for (parameter, (_, size)) in parameters.iter().zip(call.arguments) {
            let kind = parameter.trim_end_matches(|c: char| c.is_alphanumeric() || c == '_');
            conditions.push(format!("sizeof({kind}) == {size} /* {} */", call.name));
        }
    }
    assert_in_c(250, conditions);
}

#[test]
fn table_slots_match() {
    let declarations = cc("-E", "");
    let table = Regex::new(r"struct _(ze_\w+_dditable_t)\s*\{([^}]*)\}").unwrap();
    let slot = Regex::new(r"ze_pfn(\w+)_t\s+(pfn\w+)").unwrap();
    let mut conditions = Vec::new();
    for table in table.captures_iter(&declarations) {
        let getter = format!(
            "zeget{}procaddrtable",
            table[1][3..].replace("_dditable_t", "").replace('_', "")
        );
        let ours = tables::TABLES
            .iter()
            .filter(|(name, _)| name.to_lowercase() == getter);
        for (index, hook) in ours.flat_map(|(_, slots)| *slots) {
            let name = hook.name().to_str().unwrap().trim_end_matches("ByTable");
            let member = slot
                .captures_iter(&table[2])
                .find(|slot| slot[1] == name[2..]);
            conditions.extend(member.map(|it| {
                format!(
                    "offsetof({}, {}) == {index} * sizeof(void *)",
                    &table[1], &it[2]
                )
            }));
        }
    }
    assert_in_c(70, conditions);
}

#[test]
fn every_hook_has_a_slot() {
    let slots = || tables::TABLES.iter().flat_map(|(_, slots)| *slots);
    let hooks = CORE.iter().flat_map(|calls| calls.hooks);
    let missing = hooks.filter(|&&hook| !slots().any(|&(_, in_slot)| std::ptr::eq(in_slot, hook)));
    // These two have hooks of their own for the tables.
    assert_eq!(
        missing.map(|hook| hook.name()).collect::<Vec<_>>(),
        [c"zeInit", c"zeInitDrivers"]
    );
}
