//! Tests declared tests with generated modules. `tests/larder/real/envoy/exchanges.rs` compares
//! many more exchanges with real Envoy.

use larder_testkit::cases::{call, complete, on};

use crate::{
    trial::tests::preflight,
    types::{Plugin, Report, Stage, Target, Verdict},
};

fn run_tests(parts: &str, tests: &str) -> Report {
    let plugin = Plugin { tests: serde_saphyr::from_str(tests).unwrap(), ..Plugin::default() };
    preflight(&complete(parts), Target::default(), plugin)
}

fn mismatches(report: &Report) -> Vec<String> {
    let lines =
        |test: &crate::types::TestResult| test.mismatches.iter().map(|it| it.to_string()).collect();
    report.tests.iter().map(lines).map(|lines: Vec<_>| lines.join("; ")).collect()
}

/// Runs `then` on a request that has the header `x`.
fn if_header(then: &str) -> String {
    let body =
        format!("(if (i32.eqz {}) (then {then}))", call("proxy_get_header_map_value 0 0 1 8 12"));
    r#"(data (i32.const 0) "x")"#.to_owned() + &on("request_headers", &body)
}

const WITH_HEADER_THEN_WITHOUT: &str = "
    [{name: a, request: {headers: {x: 1}}, expect: {status: 200}}, {name: b, expect: {status: 200}}]";

#[test]
fn a_report_that_passed_holds_no_text_from_the_plugin() {
    let logs = if_header(&format!("(drop {})", call("proxy_log 2 0 1")));
    let report = run_tests(&logs, WITH_HEADER_THEN_WITHOUT);
    assert_eq!((report.verdict, report.stage), (Verdict::Pass, Stage::Tests));
    assert!(report.reason.starts_with("2 tests passed"), "{report}");
    assert!(report.logs.is_empty() && report.tests.iter().all(|test| test.logs.is_empty()));
}

#[test]
fn a_failure_shows_what_was_expected_and_what_came() {
    let long = "a".repeat(300);
    let report = run_tests(
        &if_header(&format!("(drop {})", call("proxy_log 2 0 1"))),
        &format!(
            r#"
- {{name: one, request: {{headers: {{x: 1}}}}, expect: {{status: 404, requestHeaders: {{x: null}}}}}}
- {{name: two, upstream: {{body: "\e[2J\n"}}, expect: {{body: {{contains: b}}}}}}
- {{name: three, upstream: {{body: {long}b}}, expect: {{body: {long}c}}}}"#
        ),
    );
    assert_eq!((report.verdict, report.stage), (Verdict::Fail, Stage::Tests));
    assert_eq!(
        report.reason,
        r#"the test "one" failed: status: expected 404, got 200 (3 of 3 tests failed)"#
    );
    assert_eq!(
        mismatches(&report),
        [
            r#"status: expected 404, got 200; request header x: expected none, got "1""#,
            r#"response body: expected text that contains "b", got "\u{1b}[2J\n""#,
            &format!(r#"response body: expected …"{0}c", got …"{0}b""#, &long[..40]),
        ]
    );
    assert_eq!(
        (&report.tests[0].logs[..], report.tests[1].logs.len()),
        (&["info: x".into()][..], 0)
    );
}

#[test]
fn a_trap_or_a_hang_fails_only_its_own_test() {
    for (then, words) in [
        ("unreachable", "proxy_on_request_headers trapped"),
        ("(return (i32.const 1))", "a pause in proxy_on_request_headers that nothing ends"),
    ] {
        let found = mismatches(&run_tests(&if_header(then), WITH_HEADER_THEN_WITHOUT));
        assert!(found[0].contains(words) && found[1].is_empty(), "{found:?}");
    }
}

#[test]
fn a_spin_fails_its_test_and_ends_the_run() {
    let spin = format!(
        "(loop $again (drop {}) (br $again))",
        call("proxy_set_header_map_pairs 9 16 65000")
    );
    let found = mismatches(&run_tests(&if_header(&spin), WITH_HEADER_THEN_WITHOUT));
    assert!(found[0].contains("did not return") && found[1].contains("no run"), "{found:?}");
}

#[test]
fn tests_run_after_an_inconclusive_request_and_can_only_make_it_worse() {
    let needs_header = if_header("(return (i32.const 0))")
        .replace("(then (return (i32.const 0)))", "(then) (else unreachable)");
    let verdict = |status| {
        let test =
            format!("[{{name: a, request: {{headers: {{x: 1}}}}, expect: {{status: {status}}}}}]");
        run_tests(&needs_header, &test).verdict
    };
    assert_eq!([200, 404].map(verdict), [Verdict::Inconclusive, Verdict::Fail]);
}

#[test]
fn properties_have_envoys_encoding_and_last_for_one_test() {
    let echo = format!(
        "(if (i32.eqz {}) (then (drop (call $proxy_add_header_map_value (i32.const 0) (i32.const 0)
           (i32.const 1) (i32.const 4096) (i32.load (i32.const 12))))))",
        call("proxy_get_property 0 3 8 12")
    );
    let report = run_tests(
        &(r#"(data (i32.const 0) "a\00b")"#.to_owned() + &on("request_headers", &echo)),
        r#"
- {name: text, properties: {a.b: c}, expect: {requestHeaders: {a: c}}}
- {name: none, expect: {requestHeaders: {a: null}}}
- {name: number, properties: {a: {b: 65}}, expect: {requestHeaders: {a: "A\0\0\0\0\0\0\0"}}}
- {name: boolean, properties: {a.b: true}, expect: {requestHeaders: {a: "\x01"}}}"#,
    );
    assert_eq!(mismatches(&report), [""; 4]);
}

#[test]
fn a_network_filter_fails_tests_since_they_send_requests() {
    let report = run_tests(&on("new_connection", ""), "[{name: a, expect: {status: 200}}]");
    assert!(report.verdict == Verdict::Fail && report.reason.contains("NETWORK"), "{report}");
}

#[test]
fn a_test_need_not_list_a_call_that_the_request_does_not_wait_for() {
    use super::parts::{request, run, trial_of};
    let tests = serde_saphyr::from_str("[{name: a user, expect: {status: 200}}]").unwrap();
    let reports = request(&run("proxy_http_call 100 4 200 61 0 0 0 0 900 8"));
    let report = trial_of(Plugin { tests, ..Plugin::default() }, &reports);
    assert!(report.reason.starts_with("1 test passed"), "{report}");
}
