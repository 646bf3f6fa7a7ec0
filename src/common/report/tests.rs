use super::fingerprint;
use super::merge::{Merged, Merger};
use super::record::{Event, Finding, Frame, Process, Record, VERSION};
use super::suppressions::Suppressions;

fn leak(function: &str, line: u32, build: &str) -> Finding {
    let runtime = Frame {
        module: Some("/opt/lib/libsycl.so.8".into()),
        vendor: true,
        ..Frame::default()
    };
    let user = Frame {
        function: Some(function.into()),
        file: Some("/src/model.c".into()),
        line: Some(line),
        ..Frame::default()
    };
    let finding = Finding {
        kind: "leak".into(),
        stack: vec![runtime, user],
        build: build.into(),
        ..Finding::default()
    };
    Finding {
        fingerprint: fingerprint::of(&finding),
        ..finding
    }
}

/// Each finding comes from a process of its own.
fn merge(findings: impl IntoIterator<Item = Finding>) -> Merged {
    let mut merger = Merger::default();
    for (index, finding) in findings.into_iter().enumerate() {
        let process = Process {
            token: index.to_string(),
            ..Process::default()
        };
        let event = Event::Finding {
            id: 0,
            finding: finding.into(),
        };
        let line = serde_json::to_vec(&Record {
            devsan: VERSION,
            process,
            event,
        })
        .unwrap();
        merger.read("test", &*line).unwrap();
    }
    merger.finish()
}

#[test]
fn a_fingerprint_follows_the_users_functions_alone() {
    let original = leak("load", 10, "a");
    assert_eq!(original.fingerprint, "27c46af351fb3004");
    assert_eq!(
        leak("load.constprop.0", 99, "b").fingerprint,
        original.fingerprint
    );
    assert_ne!(leak("store", 10, "a").fingerprint, original.fingerprint);

    let mut elsewhere = original.clone();
    elsewhere.stack[0].module = Some("libsycl.so.9".into());
    elsewhere.stack[1].file = Some("/another/checkout/model.c".into());
    assert_eq!(fingerprint::of(&elsewhere), original.fingerprint);
}

#[test]
fn a_library_that_has_become_a_vendors_keeps_its_place_in_version_1() {
    let through_mpi = |vendor| {
        let mut finding = leak("load", 10, "a");
        finding.stack[0].module = Some("/usr/lib/libmpi.so.40".into());
        finding.stack[0].vendor = vendor;
        fingerprint::of(&finding)
    };
    assert_eq!(through_mpi(true), through_mpi(false));
}

#[test]
fn a_cache_has_one_name_in_the_tests_of_every_runner() {
    let name = |callers: &str, bytes| {
        let frame = |function: &str| Frame {
            function: Some(function.into()),
            address: Some(1).filter(|_| !function.starts_with("python")),
            ..Frame::default()
        };
        fingerprint::any_test(&Finding {
            stack: callers.split(' ').map(frame).collect(),
            leaked_bytes: Some(bytes),
            ..Finding::default()
        })
    };
    let known = name("cache main", 8);
    for callers in [
        "cache test_load main",
        "cache python_fixture",
        "cache Load::TestBody() testing::Test::Run() main",
        "cache CATCH2_INTERNAL_TEST_0() Catch::Session::run() main",
        "cache tests::load tests::load::{{closure}} test::__rust_begin_short_backtrace",
    ] {
        assert_eq!(name(callers, 8), known, "{callers}");
    }
    for (callers, bytes) in [
        ("cache main", 9),
        ("cache load main", 8),
        ("cache worker", 8),
    ] {
        assert_ne!(name(callers, bytes), known, "{callers}");
    }
    assert_eq!(name("test_load main", 8), None);
}

#[test]
fn lines_tell_bugs_apart_within_a_build_but_not_between_builds() {
    for (sites, expected) in [
        (&[(10, "a"), (20, "a")][..], &[(10, 1), (20, 1)][..]),
        (&[(10, "a"), (15, "b")], &[(10, 2)]),
        (
            &[(10, "a"), (20, "a"), (25, "b"), (15, "b"), (25, "b")],
            &[(10, 2), (20, 3)],
        ),
        (&[(20, "b"), (10, "a"), (20, "a")], &[(10, 1), (20, 2)]),
    ] {
        let merged = merge(sites.iter().map(|&(line, build)| leak("load", line, build)));
        let bugs = merged
            .bugs
            .iter()
            .map(|bug| (bug.finding.site().unwrap().line.unwrap(), bug.count));
        assert_eq!(bugs.collect::<Vec<_>>(), expected, "{sites:?}");
    }
}

#[test]
fn patterns_match_as_in_leak_sanitizer() {
    let finding = leak("net::{lambda()#1}::load", 10, "a");
    let hides = |rule: &str| {
        Suppressions::parse(rule.as_bytes())
            .unwrap()
            .claim(&finding)
            .is_some()
    };
    for rule in [
        "leak:load",
        "*:^net::*load$",
        "leak:model.c$",
        "leak:lib*.so",
        "leak:*",
        "leak:()#1}",
        "leak:^/src/model.c$",
    ] {
        assert!(hides(rule), "{rule}");
    }
    for rule in [
        "bad-free:load",
        "leak:^load",
        "leak:net$",
        "leak:LOAD",
        "leak:load*net",
        "leak:^/src/m*model.c$",
        "#leak:load",
    ] {
        assert!(!hides(rule), "{rule}");
    }
}

#[test]
fn an_untidy_suppression_file_reads_like_a_clean_one() {
    let rules = |bytes: &[u8]| {
        Suppressions::parse(bytes)
            .unwrap()
            .rules()
            .iter()
            .map(ToString::to_string)
            .collect::<Vec<_>>()
    };
    let untidy = "\u{feff}# known\r\n\r\n  LEAK :\tns::f  # why\r\nDouble_Free:g\u{a0}\r*: Fingerprint = 0123456789ABCDEF-2";
    let clean = [
        "leak:ns::f",
        "double-free:g",
        "*:fingerprint=0123456789abcdef-2",
    ];
    assert_eq!(rules(untidy.as_bytes()), clean);
    for unit in [u16::to_le_bytes, u16::to_be_bytes] {
        assert_eq!(
            rules(&untidy.encode_utf16().flat_map(unit).collect::<Vec<_>>()),
            clean
        );
    }
}

#[test]
fn a_bad_rule_is_named_by_its_line() {
    for (text, error) in [
        ("\r\n\r\nmake_weights", "3: expected kind:pattern"),
        (
            "leak:a\nuse-after-fre:b",
            "2: unknown kind 'use-after-fre'; the nearest is 'use-after-free'",
        ),
        ("leak: # later", "1: no pattern"),
        ("leak:fingerprint=12", "1: '12' is no fingerprint"),
    ] {
        let actual = Suppressions::parse(text.as_bytes()).unwrap_err();
        assert!(actual.starts_with(error), "{actual}");
    }
}
