use super::*;

fn parse(text: &str) -> Result<Options, String> {
    let mut options = Options::default();
    options
        .apply(text)
        .map(|()| options)
        .map_err(|error| error.to_string())
}

#[test]
fn separators_case_quotes_and_empty_pairs_do_not_matter() {
    let options = parse(":Halt_On_Error=YES,, redzone=1\n\tREDZONE=64:log_path='/a b:c' ").unwrap();
    let log_path = Some("/a b:c".into());
    assert_eq!(
        options,
        Options {
            halt_on_error: true,
            redzone: 64,
            log_path,
            given: ["halt_on_error", "redzone", "log_path"].into(),
            ..parse("").unwrap()
        }
    );
}

#[test]
fn errors_name_the_cause_and_the_nearest_spelling() {
    for (text, expected) in [
        (
            "halt_on_eror=1",
            "unknown option 'halt_on_eror'; the nearest is 'halt_on_error'",
        ),
        ("detect_leaks=flase", "the nearest is 'false'"),
        (
            "check_at=lunch",
            "expected one of free, sync, launch; the nearest is 'launch'",
        ),
        ("exitcode=256", "from 0 to 255"),
        ("redzone=4k", "bad value '4k' for 'redzone'"),
        ("redzone=18446744073709551615", "from 0 to 1073741824"),
        ("detect_leaks", "needs a value: detect_leaks=BOOL"),
        ("log_path=\"a", "no closing \""),
    ] {
        let error = parse(text).unwrap_err();
        assert!(error.contains(expected), "{text}: {error}");
    }
}

#[test]
fn a_quoted_value_reads_back() {
    for value in ["plain", "a b", "it's: here", "\"x\"", "a'b\"c", ""] {
        let text = format!("strip_path_prefix={}:verbosity=1", quote(value).unwrap());
        assert_eq!(parse(&text).unwrap().strip_path_prefix, value);
    }
    assert_eq!(quote("a 'b' \"c\""), None);
}

#[test]
fn the_manual_lists_every_option_with_its_default() {
    let manual = concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/options.md");
    let manual = std::fs::read_to_string(manual).unwrap();
    for Declared { name, default, .. } in DECLARED {
        let row = format!("| `{name}` | `{default}` |").replace(" `` ", " ");
        assert!(manual.contains(&row), "no row {row}");
    }
}

#[test]
fn strict_yields_to_an_option_that_is_given_before_it_or_after() {
    let of = |text| {
        let mut options = Options::default();
        options.apply(text).unwrap();
        (options.pools, options.guard_pages, options.host_heap)
    };
    assert_eq!(of("strict=1"), (Pools::Off, GuardPages::Back, true));
    assert_eq!(
        of("guard_pages=front strict=1 host_heap=0"),
        (Pools::Off, GuardPages::Front, false)
    );
    assert_eq!(of("strict=1 strict=0"), of(""));
}
