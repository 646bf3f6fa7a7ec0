//! The ABI against the headers, as assertions for the C compiler.

use regex_lite::Regex;

use super::{API, CORE, abi, tables};
use crate::runtime::headers::Headers;

fn assert_in_c(at_least: usize, conditions: impl IntoIterator<Item = String>) {
    if let Some(headers) = Headers::of(API) {
        headers.assert(at_least, conditions);
    }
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
fn table_slots_match() {
    let Some(headers) = Headers::of(API) else {
        return;
    };
    let declarations = headers.compile(&["-E", "-P"], "");
    let table = Regex::new(r"struct _((ze[rt]?)_(\w+)_dditable_t)\s*\{([^}]*)\}").unwrap();
    let slot = Regex::new(r"_pfn(\w+)_t\s+(pfn\w+)").unwrap();
    let mut conditions = Vec::new();
    for table in table.captures_iter(&declarations) {
        let [kind, prefix, subject, members] = table.extract().1;
        let getter = format!("{prefix}get{}procaddrtable", subject.replace('_', ""));
        let ours = tables::TABLES
            .iter()
            .filter(|(name, _)| name.to_lowercase() == getter);
        for (index, hook) in ours.flat_map(|(_, slots)| *slots) {
            let name = &hook.symbol.name.trim_end_matches("ByTable")[prefix.len()..];
            let member = slot
                .captures_iter(members)
                .find(|slot| slot[1] == *name)
                .expect(name);
            conditions.push(format!(
                "offsetof({kind}, {}) == {index} * sizeof(void *)",
                &member[2]
            ));
        }
    }
    headers.assert(
        tables::TABLES.iter().map(|table| table.1.len()).sum(),
        conditions,
    );
}

#[test]
fn every_hook_has_a_slot() {
    let slots = || tables::TABLES.iter().flat_map(|(_, slots)| *slots);
    let hooks = CORE.iter().flat_map(|calls| calls.hooks);
    let missing = hooks.filter(|&&hook| !slots().any(|&(_, in_slot)| std::ptr::eq(in_slot, hook)));
    // Two have hooks of their own for the tables. The others are newer than the headers, and a client
    // that has them takes each function by name too.
    assert_eq!(
        missing.map(|hook| hook.name()).collect::<Vec<_>>(),
        [
            c"zeInit",
            c"zeInitDrivers",
            c"zeCommandListAppendSignalEventWithParameters",
            c"zeCommandListAppendWaitOnEventsWithParameters"
        ]
    );
}
