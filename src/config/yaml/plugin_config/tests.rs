//! Tests which bytes a plugin gets for each way of writing its configuration.

use larder_testkit::fuzz;

use super::*;
use crate::config::yaml;

fn read(document: &str) -> Result<String, String> {
    yaml::parse::<Option<PluginConfig>>(document).map(|config| config.unwrap().0)
}

/// Puts a comment first, so that the document is not JSON, and its byte offsets differ from its
/// character offsets.
fn read_yaml(value: &str) -> Result<String, String> {
    read(&format!("# é\n{value}"))
}

/// The right-hand sides are what release 0.1.0 gave. Saved versions and rollbacks are identified by
/// their hashes, so they must never change.
#[test]
fn golden_texts_stay_byte_for_byte() {
    for (typed, passed) in [
        ("{b: 1, é: 4, a: {z: [], y: {}}, B: 3}", r#"{"B":3,"a":{"y":{},"z":[]},"b":1,"é":4}"#),
        ("[0, -0, -7, 0o17, 18446744073709551615]", "[0,0,-7,15,18446744073709551615]"),
        ("[-9223372036854775808]", "[-9223372036854775808]"),
        ("[1.0, 1.00, 0.50, 1.5, 100.0, .5, 5., -0.0]", "[1.0,1.0,0.5,1.5,100.0,0.5,5.0,-0.0]"),
        ("[0.00001, 0.000001, 1e-07, 1e+06, 1.0e+3]", "[0.00001,1e-6,1e-7,1000000.0,1000.0]"),
        ("[1.5e300, 10000000000000000.0]", "[1.5e+300,1e+16]"),
        ("[1:30, 2024-01-01, 1.2.3, 1_000.5]", r#"["1:30","2024-01-01","1.2.3","1_000.5"]"#),
        ("[2024-01-01T00:00:00Z, inf, NaN]", r#"["2024-01-01T00:00:00Z","inf","NaN"]"#),
        ("[yes, NO, on, True, tRue, ~, Null]", r#"["yes","NO","on",true,"tRue",null,null]"#),
        ("['007', \"1.10\"]", r#"["007","1.10"]"#),
        ("{007: a, 7: b, 1.10: c, 0x1F: d}", r#"{"007":"a","0x1F":"d","1.10":"c","7":"b"}"#),
        ("{true: a, 1e3: b, .inf: c}", r#"{".inf":"c","1e3":"b","true":"a"}"#),
        ("{<<: [{a: 1, b: 2}, {a: 2, c: &c 0.5}], b: *c}", r#"{"a":1,"b":0.5,"c":0.5}"#),
        (r#"{"<<": {a: 1}}"#, r#"{"<<":{"a":1}}"#),
        ("[!!str 007, ! 5, !!binary aGk=, !!bool 'true']", r#"["007","5","hi",true]"#),
        ("[!!float 1, !!float '1.10', !!int \"5\", !!int 0x1F]", "[1.0,1.1,5,31]"),
        (r#"["\u0001\t\"\\/\u007f\ud83d\ude00"]"#, "[\"\\u0001\\t\\\"\\\\/\u{7f}😀\"]"),
        ("|\n  a: 007\n", "a: 007\n"),
        ("12", "12"),
        ("True", "true"),
    ] {
        assert_eq!(read_yaml(typed).as_deref(), Ok(passed), "{typed}");
    }
    assert_eq!(read(r#"{"b": 1.10, "a": 1e3}"#).unwrap(), r#"{"a":1000.0,"b":1.1}"#);
}

/// serde_json's features `preserve_order` and `arbitrary_precision` would change other hashed JSON
/// too.
#[test]
fn golden_serde_json_sorts_keys_and_writes_floats_in_one_form() {
    let value: Value = serde_json::from_str(r#"{"b": 1.10, "a": 1}"#).unwrap();
    assert_eq!(value.to_string(), r#"{"a":1,"b":1.1}"#);
}

#[test]
fn what_no_float_can_hold_arrives_as_it_was_typed() {
    for (typed, passed) in [
        ("12345e6789", r#""12345e6789""#),
        ("01234e6789", r#""01234e6789""#),
        ("1.5e999", r#""1.5e999""#),
        ("0xdeadbeefdeadbeefdeadbeef", r#""0xdeadbeefdeadbeefdeadbeef""#),
        ("3.14159265358979323846", "3.14159265358979323846"),
        ("1e-400", "1e-400"),
        ("!!int 18446744073709551616", "18446744073709551616"),
    ] {
        assert_eq!(read_yaml(&format!("[{typed}]")), Ok(format!("[{passed}]")));
    }
    let json = format!("[18446744073709551616,-{},12345e6789,0.10000000000000001]", "7".repeat(50));
    assert_eq!(read(&json).as_ref(), Ok(&json));
    assert_eq!(read(&format!("\u{feff}{json}\r\n")), Ok(json));
}

#[test]
fn an_ambiguous_number_is_refused_by_its_line_and_passes_alone_or_in_quotes() {
    let long = "1234567890".repeat(5);
    let spellings = "007 012345678901 -08 00.5 1.10 24.100 1e3 1234e56 0x1F 0b11 1_000 +1 \
                     +14155550123 .inf -.inf .nan 18446744073709551616 -9223372036854775809";
    for typed in spellings.split(' ').chain([&*long]) {
        for document in [
            format!("a: é\nb:\n  c: {typed} # note\n"),
            format!("\u{feff}a:\r\n  - 1\r\n  - {typed}\r\n"),
            format!("z:\n\n  - &x {typed}\na: *x\nb: 007"),
            format!("a:\n  <<:\n    b: {typed}\n"),
        ] {
            let error = read(&document).unwrap_err();
            assert!(error.starts_with("line 3: ") && error.contains("quote it"), "{error}");
            assert!(!error.contains(typed), "{error}");
        }
        assert_eq!(read_yaml(typed).as_deref(), Ok(typed));
        assert_eq!(read_yaml(&format!("['{typed}']")), Ok(format!("[\"{typed}\"]")));
    }
}

#[test]
fn what_json_would_lose_is_refused_by_its_line_and_not_shown() {
    for (typed, cause) in [
        ("a: !secret hunter2", "tag"),
        ("a: !hunter2", "tag"),
        ("a: !hunter2 {b: 1}", "tag"),
        ("!include hunter2", "tag"),
        ("a: !!timestamp 2024-01-01", "tag"),
        ("a: *hunter2", "quote"),
        ("{null: hunter2}", "quote"),
        ("{hunter2: a, hunter2: b}", "twice"),
        ("{1: a, '1': hunter2}", "twice"),
    ] {
        let error = read_yaml(typed).unwrap_err();
        assert!(error.starts_with("line 2: ") && error.contains(cause), "{typed}: {error}");
        assert!(!error.contains("hunter2"), "{error}");
    }
}

#[test]
fn the_deepest_document_does_not_overflow_the_stack() {
    let deepest = format!("{}1{}", r#"{"a":"#.repeat(64), "}".repeat(64));
    assert_eq!(read(&deepest), Ok(deepest));
}

/// Compares the result with a plain conversion through `serde_json::Value`, which release 0.1.0
/// used.
#[test]
fn fuzz_a_scalar_is_refused_or_as_typed_or_the_same_number_in_the_same_bytes() {
    for mut case in fuzz::cases(3000) {
        let parts = ["0", "0", "1", "7", "10", "123456789", ".", "e", "-", "+", "_", "0x", "0o"];
        let typed: String = (0..case.usize(1..6)).map(|_| case.pick(&parts)).collect();
        let document = format!("a: [{typed}]");
        let Ok(passed) = read(&document) else { continue };
        let before = serde_saphyr::from_str::<Value>(&document).map(|value| value.to_string());
        let is_as_typed = [typed.clone(), quoted(&*typed)]
            .iter()
            .any(|item| passed == format!(r#"{{"a":[{item}]}}"#));
        let digits = typed.bytes().filter(u8::is_ascii_digit).count();
        match before {
            Ok(before) if before == passed => {
                let is_ambiguous = typed.starts_with('+') || typed.starts_with("00");
                assert!(is_as_typed || !is_ambiguous, "{typed} gave {passed}");
            }
            // Only rounding, to 15 digits or more or else to zero, may differ.
            Ok(before) => {
                assert!(is_as_typed && (digits > 15 || before.contains("0.0]")), "{typed}");
            }
            Err(_) => assert!(is_as_typed, "{typed} gave {passed}"),
        }
    }
}
