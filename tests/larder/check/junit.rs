//! `larder check --junit`.

use serde_json::json;

use super::*;

/// Runs `check`, and returns the report that it wrote.
#[track_caller]
pub(super) fn report(home: &Home, flags: &str, status: i32) -> String {
    home.run(&format!("check --junit out/report.xml {flags}")).exits(status);
    fs::read_to_string(home.path("out/report.xml")).unwrap()
}

#[test]
fn each_module_is_a_suite_and_each_test_a_case() {
    let home = home_with_guard();
    home.write("tests.yaml", GUARD_TESTS.replace("401", "403"));
    let expected = r#"<?xml version="1.0" encoding="UTF-8"?>
<testsuites name="larder check" tests="3" failures="1" errors="0">
<testsuite name="plugin.wasm" tests="3" failures="1" errors="0" skipped="0">
<testcase classname="plugin.wasm" name="preflight"></testcase>
<testcase classname="plugin.wasm" name="no token is refused"><failure message="status: expected 403, got 401">status: expected 403, got 401

status
  expected  403
  actual    401
log
  warn: v1</failure></testcase>
<testcase classname="plugin.wasm" name="a token passes"></testcase>
</testsuite>
</testsuites>
"#;
    assert_eq!(report(&home, "--tests tests.yaml plugin.wasm --plugin-config v1", 1), expected);
}

#[test]
fn the_report_agrees_with_the_exit_status_when_no_test_runs() {
    let home = home_with_guard();
    home.write("trap.wasm", complete(&on("configure", "unreachable")));
    for (flags, status, counts) in [
        ("plugin.wasm", 0, [1, 0, 0, 0]),
        ("absent.wasm", 1, [1, 0, 1, 0]),
        ("trap.wasm --tests tests.yaml", 1, [3, 1, 0, 2]),
        ("plugin.wasm --trial-memory 1Mi", 0, [1, 0, 0, 1]),
        ("plugin.wasm --trial-memory 1Mi --strict", 1, [1, 1, 0, 0]),
    ] {
        let [tests, failures, errors, skipped] = counts;
        let counts = format!(
            r#"tests="{tests}" failures="{failures}" errors="{errors}" skipped="{skipped}""#
        );
        let xml = report(&home, flags, status);
        assert!(xml.contains(&counts), "{flags}: {xml}");
    }
    home.run("check plugin.wasm --junit out").exits(2).stderr_contains(&["--junit out"]);
}

#[test]
fn text_from_the_user_or_the_plugin_stays_text() {
    let home = home_with_guard();
    let tests = json!([{"name": "<b> & \"c\" ]]>", "expect": {"status": 200}}]);
    home.write("tests.yaml", tests.to_string());
    home.write("config", b"</failure>&\x1b\x00\xff\xef\xbf\xbf");
    let xml = report(&home, "--tests tests.yaml plugin.wasm --plugin-config-file config", 1);
    assert!(xml.contains(r#"name="&lt;b&gt; &amp; &quot;c&quot; ]]&gt;""#), "{xml}");
    assert!(xml.contains("warn: &lt;/failure&gt;&amp;"), "{xml}");

    home.write("bad.yaml", r#"{"kind": "WasmPlugin", "spec": {"url": "ftp://a/\u0001\uffff"}}"#);
    for xml in [xml, report(&home, "-f bad.yaml", 1)] {
        assert!(!xml.contains(|c: char| c.is_control() && c != '\n' || c == '\u{ffff}'), "{xml:?}");
    }
}
