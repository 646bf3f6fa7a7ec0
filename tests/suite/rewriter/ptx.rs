//! The rewriter of PTX.

#[path = "../../../fixtures/fuzz/ptx/properties.rs"]
pub mod properties;

use devsan_instrument::ptx::Module;
use devsan_instrument::{
    AccessKind, Argument, Checked, Doubts, Object, Record, Rewritten, UNBOUNDED, Word,
};

use crate::support::{self, repo};

const SEEDS: [&str; 3] = ["chosen", "counted", "called"];

fn seed(name: &str) -> String {
    std::fs::read_to_string(repo(format!("fixtures/fuzz/ptx/seeds/{name}.ptx"))).unwrap()
}

fn rewritten(code: &str) -> Rewritten<String> {
    Module::parse(code)
        .unwrap()
        .instrument("kernel", None)
        .unwrap()
}

fn checked(code: &str) -> Checked {
    rewritten(code).checked
}

fn kernel(body: &str) -> Checked {
    rewritten_kernel(body).checked
}

/// A kernel that has its three arguments in `%a`, `%b` and `%c`, and then runs `body`.
fn rewritten_kernel(body: &str) -> Rewritten<String> {
    rewritten(&format!(
        ".entry kernel(.param .u64 a, .param .u64 b, .param .u64 c) {{
            .reg .pred %p; .reg .b32 %r, %i; .reg .b64 %a, %b, %c, %x, %y, %z; .shared .b8 tile[64];
            ld.param.u64 %a, [a]; ld.param.u64 %b, [b]; ld.param.u64 %c, [c]; {body} }}"
    ))
}

fn doubts_of_last(body: &str) -> Doubts {
    kernel(body).checks.last().unwrap().sites[0].doubts
}

#[test]
fn the_code_is_as_in_its_snapshot() {
    for name in SEEDS {
        let Rewritten {
            code,
            checked: Checked { table, .. },
        } = rewritten(&seed(name));
        let mut settings = insta::Settings::clone_current();
        settings.set_prepend_module_to_snapshot(false);
        settings.bind(|| insta::assert_snapshot!(name, format!("// {table:?}\n{code}"), ""));
    }
}

#[test]
fn an_unknown_instruction_passes_through_and_a_site_has_its_lines() {
    let Rewritten { code, checked } = rewritten(&seed("chosen"));
    assert!(
        code.contains("levitate.aligned::high.b32 {%r0, _}, [%rd0, {%r1}], 0f3F800000, -1.5e-3;")
    );
    let site = &checked.checks[0].sites[0].place;
    let lines = site.source.iter().map(|place| (&*place.file, place.line));
    assert_eq!(
        Vec::from_iter(lines),
        [("/src/header.h", 3), ("/src/kernel.cu", 10)]
    );
    assert_eq!(site.code_line, 20);
}

#[test]
fn a_record_names_those_accesses_of_its_check_that_are_bad() {
    let checked = checked(&seed("counted"));
    let offsets = |address, size| {
        let violations = checked.violations(Record {
            address,
            start: 1000,
            size,
            check: 1,
            ..Record::default()
        });
        Vec::from_iter(violations.map(|violation| violation.offset))
    };
    assert_eq!(offsets(1056, 64), [0; 0]);
    assert_eq!(offsets(1056, 63), [60]);
    assert_eq!(offsets(996, 64), [-4]);
    assert_eq!(offsets(1000, 0), [0, 4]);
    assert_eq!(offsets(5000, UNBOUNDED), [0; 0]);
    assert_eq!(checked.violations(Record::default()).count(), 0);

    let record = Record {
        thread: (2 + 3 * 4) << 10 | (5 + 8 * (1 + 2 * 3)),
        ..Record::default()
    };
    assert_eq!(
        record.position([3, 5, 1], [8, 2, 4]),
        [[2, 4, 0], [5, 1, 3]]
    );
}

#[test]
fn the_host_is_asked_which_of_the_arguments_in_an_address_is_its_pointer() {
    let checked = kernel("add.s64 %x, %a, %b; sub.s64 %y, %x, %c; ld.global.u8 %r, [%y];");
    let [a, b, c] = [0, 1, 2].map(|index| Argument { index, offset: 0 });
    let Object::Buffer(pointer) = checked.checks[0].object else {
        panic!()
    };
    assert_eq!(
        (
            &checked.pointers[pointer].added,
            &checked.pointers[pointer].subtracted
        ),
        (&[a, b].into(), &[c].into())
    );
    assert!(checked.table.contains(&Word::Limit { pointer, width: 1 }));
}

#[test]
fn a_pointer_of_unknown_origin_is_never_held_to_another_s_bounds() {
    for unknown in [
        "ld.param.u32 %r, [a]; cvt.u64.u32 %x, %r;",
        "xor.b64 %x, %a, %b;",
        "mov.b64 {%r, %i}, %a; mov.b64 %x, {%i, %r};",
        "mov.u64 %y, tile; mapa.u64 %x, %y, 1;",
        "{ .reg .b64 %x; mov.u64 %x, %a; }",
    ] {
        let coverage = kernel(&format!("{unknown} ld.u8 %r, [%x];")).coverage;
        assert_eq!((coverage.checked, coverage.unchecked), (0, 1), "{unknown}");
    }
    let either = kernel("mov.u64 %x, %a; @%p ld.global.u64 %x, [%b]; st.u8 [%x], 0;");
    assert_eq!(either.checks[1].object, Object::Varying);
}

#[test]
fn an_offset_that_may_lead_to_another_buffer_is_told_from_an_index() {
    let through = |offset: &str| {
        doubts_of_last(&format!(
            "{offset} add.s64 %z, %a, %y; st.global.u8 [%z], 0;"
        ))
        .may_be_distance
    };
    assert!(through("sub.s64 %x, %b, %a; shr.s64 %y, %x, 2;"));
    assert!(through("ld.global.u64 %x, [%b]; shl.b64 %y, %x, 2;"));
    assert!(!through("ld.global.u64 %x, [%b]; shl.b64 %y, %x, 9;"));
    assert!(!through("ld.global.u32 %r, [%b]; mul.wide.s32 %y, %r, 4;"));

    assert!(doubts_of_last("and.b64 %x, %a, -4; atom.add.u32 %r, [%x], 1;").is_realigned);
    assert!(
        doubts_of_last("and.b64 %y, %a, 2; sub.s64 %x, %a, %y; atom.add.u32 %r, [%x], 1;")
            .is_realigned
    );
    assert!(!doubts_of_last("atom.add.u32 %r, [%a], 1;").is_realigned);
}

#[test]
fn a_pointer_from_memory_may_be_realigned_too() {
    let body = "ld.global.u64 %x, [%a]; and.b64 %y, %x, -4; atom.add.u32 %r, [%y], 1;";
    assert!(doubts_of_last(body).is_realigned);
}

#[test]
fn a_function_has_the_doubts_of_what_its_callers_pass() {
    let function = |name: &str, body: &str| {
        format!("{name}(.param .b64 a) {{ .reg .b64 %a; ld.param.u64 %a, [a]; {body} ret; }}")
    };
    let call =
        |name| format!("{{ .param .b64 given; st.param.b64 [given], %a; call {name}, (given); }}");
    let is_realigned = |change: &str| {
        let functions = [
            function(".func inner", "st.u32 [%a], 0;"),
            function(".func outer", &call("inner")),
            function(".entry kernel", &format!("{change} {}", call("outer"))),
        ];
        checked(&functions.concat()).checks[0].sites[0]
            .doubts
            .is_realigned
    };
    assert!(is_realigned("and.b64 %a, %a, -4;") && !is_realigned(""));
}

#[test]
fn an_address_that_leads_from_one_array_to_another_has_no_bounds() {
    let unchecked = |other: &str| {
        let code = format!(
            ".entry kernel() {{ .reg .b32 %a, %b, %d, %i, %at; .shared .b8 first[64]; .shared .b8 second[64];
            mov.u32 %a, first; mov.u32 %b, {other}; sub.s32 %d, %b, %a; add.s32 %at, %a, %d; st.shared.u8 [%at], 0; }}"
        );
        checked(&code).coverage.unchecked
    };
    assert_eq!((unchecked("second"), unchecked("first")), (1, 0));
}

#[test]
fn only_a_compilers_literal_is_copied() {
    let is_copied = |name: &str| {
        let code =
            format!(".global .u32 {name} = 1; .entry kernel() {{ st.global.u32 [{name}], 7; }}");
        !checked(&code).table.contains(&Word::Variable(name.into()))
    };
    assert!(is_copied("assertMessage_0") && !is_copied("assert_line"));
}

#[test]
fn a_check_leaves_its_loop_only_if_both_ends_are_sure_to_be_reached() {
    let is_before_loop = |access: &str, condition: &str| {
        let code = rewritten_kernel(&format!(
            "mov.u32 %i, 0; top: {access} add.s64 %a, %a, 4; add.s32 %i, %i, 1; {condition} @%p bra top;"
        ))
        .code;
        code.rfind("membar").unwrap() < code.find("top:").unwrap()
    };
    let (load, counted) = ("ld.global.u32 %r, [%a];", "setp.lt.s32 %p, %i, 100;");
    assert!(is_before_loop(load, counted));
    assert!(is_before_loop(
        "ld.global.u32 %r, [%b];",
        "setp.ne.s32 %p, %r, 0;"
    ));
    assert!(!is_before_loop(load, "setp.ne.s32 %p, %r, 0;"));
    assert!(!is_before_loop(load, "setp.gt.s32 %p, %i, 100;"));
    assert!(!is_before_loop(
        &format!("setp.lt.s32 %p, %i, 7; @%p {load}"),
        counted
    ));
    assert!(!is_before_loop(
        &format!("setp.eq.s32 %p, %i, 7; @%p ret; {load}"),
        counted
    ));
    assert!(!is_before_loop(
        "mul.wide.s32 %x, %i, %i; add.s64 %y, %b, %x; ld.global.u8 %r, [%y];",
        counted
    ));
}

#[test]
fn an_index_is_loaded_early_unless_it_could_change_or_be_out_of_bounds() {
    let branches = |between: &str, second: &str| {
        let gather = |from| {
            format!(
                "ld.global.u32 %r, [{from}]; mad.wide.s32 %x, %r, 4, %b; ld.global.u32 %i, [%x];"
            )
        };
        let code = rewritten_kernel(&format!("{} {between} {}", gather("%a"), gather(second))).code;
        assert_eq!(code.matches("ld.global").count(), 4);
        code.matches("membar").count()
    };
    assert_eq!(branches("", "%a+4"), 2);
    assert_eq!(branches("st.global.u32 [%c], 0;", "%a+4"), 3);
    assert_eq!(branches("bar.sync 0;", "%a+4"), 3);
    assert_eq!(branches("", "%x+4"), 3);
}

#[test]
fn a_copy_that_reads_nothing_is_checked_only_where_it_writes() {
    let checks = |rest: &str| {
        kernel(&format!(
            "mov.u32 %r, %tid.x; mov.u32 %i, tile; add.s32 %i, %i, %r; cp.async.ca.shared.global [%i], [%a], 16{rest};"
        ))
        .checks
    };
    let widths = |rest| Vec::from_iter(checks(rest).iter().map(|check| check.sites[0].width));
    assert_eq!(widths(""), [16, 16]);
    assert_eq!(widths(", 4"), [16, 4]);
    assert_eq!(widths(", 0"), [16]);
}

#[test]
fn an_access_that_is_repeated_is_checked_once() {
    let sites = |between| {
        let checked = kernel(&format!(
            "ld.global.u32 %r, [%a+4]; bar.sync 0; {between} ld.global.u32 %r, [%a+4];"
        ));
        checked
            .checks
            .iter()
            .map(|check| check.sites.len())
            .sum::<usize>()
    };
    assert_eq!([sites(""), sites("add.s64 %a, %a, %b;")], [1, 2]);
}

#[test]
fn a_descriptor_among_the_arguments_is_left_to_the_host() {
    let checked = kernel(
        "mov.b64 %x, b; cvta.param.u64 %y, %x; mov.b64 %z, c;
        cp.async.bulk.tensor.1d.global.shared::cta.bulk_group [%y, {%i}], [%r];
        cp.async.bulk.tensor.1d.shared::cluster.global.mbarrier::complete_tx::bytes [%r], [%z, {%i}], [%r];",
    );
    let described = checked
        .described
        .iter()
        .map(|(argument, site)| (argument.index, site.kind));
    assert_eq!(
        Vec::from_iter(described),
        [(1, AccessKind::Write), (2, AccessKind::Read)]
    );
}

#[test]
fn damaged_code_is_refused_or_rewritten() {
    let mut random = fastrand::Rng::with_seed(support::number("SEED", 1));
    let seeds = SEEDS.map(seed);
    let is_break = |character: char| " ,;[]{}()\n".contains(character);
    let extremes = [
        "9223372036854775807",
        "-9223372036854775808",
        "0",
        "é",
        "\"",
        "/*",
        "@",
        ":",
    ];
    let words = Vec::from_iter(
        seeds
            .iter()
            .flat_map(|seed| seed.split_inclusive(is_break))
            .chain(extremes),
    );
    let mut rewritten = 0;
    for _ in 0..if support::flag("LONG") { 300_000 } else { 6000 } {
        let mut damaged =
            Vec::from_iter(seeds[random.usize(..seeds.len())].split_inclusive(is_break));
        for _ in 0..random.usize(1..5) {
            let at = random.usize(..damaged.len() - 1);
            let new = random.bool().then(|| words[random.usize(..words.len())]);
            damaged.splice(at..at + random.usize(..3), new);
        }
        rewritten += properties::check(damaged.concat().as_bytes());
    }
    assert!(rewritten > 1000, "the damage leaves too little to test");
}
