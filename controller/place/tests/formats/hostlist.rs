use lockstep_place::hostlist::{HostlistError, compress, expand, natural_order};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

#[test]
fn expansions_are_slurms() {
    for (expression, names) in [
        ("a,,b", "a b"),
        ("n[1,1,2]", "n1 n1 n2"),
        ("n[08-11]", "n08 n09 n10 n11"),
        ("n[8-011]", "n8 n9 n10 n11"),
        ("n[1,01]", "n1 n01"),
        ("a[1-2]b[3-4]", "a1b3 a1b4 a2b3 a2b4"),
        ("a[1-2]b[3]c[4,5]", "a1b3c4 a1b3c5 a2b3c4 a2b3c5"),
        ("a[1]b[02]c[3-4]d[5]e", "a1b02c3d5e a1b02c4d5e"),
        ("a[1-2]-ib", "a1-ib a2-ib"),
        ("a[1, 2] b", "a1 a2 b"),
        ("", ""),
    ] {
        assert_eq!(expand(expression).unwrap().join(" "), names, "{expression}");
    }
}

#[test]
fn bad_expressions_are_refused_for_the_right_reason() {
    for bad in ["n[3-1]", "n[a-c]", "n[1-4/2]", "n[]", "n[+1]", "n[99999999999999999999]"] {
        assert!(matches!(expand(bad), Err(HostlistError::Range(_))), "{bad}");
    }
    for bad in ["n[1-3", "n1]", "n[[1]]", "n]1["] {
        assert!(matches!(expand(bad), Err(HostlistError::Brackets(_))), "{bad}");
    }
    for bad in ["a\u{1b}[1]m", "caf\u{fffd}", &"n".repeat(256), &"n[1]".repeat(200)] {
        assert!(matches!(expand(bad), Err(HostlistError::Name(_))), "{bad}");
    }
    assert_eq!(expand("n[1-65536]").unwrap().len(), 65_536);
    assert!(matches!(expand("n[0-65536]"), Err(HostlistError::LongRange(_))));
    assert_eq!(expand(&"n[1-60000]".repeat(9)), Err(HostlistError::TooMany));
}

#[test]
fn compressing_keeps_order_and_padding() {
    let names = ["n08", "n09", "n10", "n3", "login", "r1-ib", "r2-ib", "x9"];
    assert_eq!(compress(names), "n[08-10,3],login,r[1-2]-ib,x9");
}

#[test]
fn numbers_in_names_are_ordered_by_value() {
    let mut names = ["n10", "n2", "m1", "n", "n02", "r1n10", "r10n1", "r1n9"];
    names.sort_by(|a, b| natural_order(a, b));
    assert_eq!(names, ["m1", "n", "n02", "n2", "n10", "r1n9", "r1n10", "r10n1"]);
}

fn strings_of(pieces: &'static [&str], most: usize) -> impl Strategy<Value = String> {
    prop::collection::vec(prop::sample::select(pieces), 1..most).prop_map(|pieces| pieces.concat())
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn expanding_undoes_compressing(
        names in prop::collection::vec(strings_of(&["n", "0", "1", "9", "10", "-"], 4), 0..30),
    ) {
        prop_assert_eq!(expand(&compress(&names)).unwrap(), names);
    }

    #[test]
    fn whatever_expands_can_be_compressed(
        text in strings_of(&["n", "é", "[", "]", "1", "09", "-", ",", " ", "[1-2]"], 10),
    ) {
        if let Ok(names) = expand(&text) {
            prop_assert_eq!(expand(&compress(&names)).unwrap(), names);
        }
    }
}
