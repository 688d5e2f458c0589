//! `larder check --tests`.

use serde_json::json;

use super::*;

const CHECK: &str = "check --tests tests.yaml plugin.wasm";

#[track_caller]
fn tests_section(ran: &CommandOutput) -> &str {
    &ran.stdout[ran.stdout.find("request ").unwrap()..]
}

#[test]
fn each_test_has_a_line_and_a_failure_shows_what_was_expected_and_what_came() {
    let home = home_with_guard();
    let passed = "\
request    pass
exchanges  24 of 24 tried, and no trap, hang, spin or leak was seen
tests      pass  no token is refused
           pass  a token passes
           2 passed, 0 failed
verdict    pass
";
    assert_eq!(tests_section(&home.run(&format!("{CHECK} --plugin-config v1")).exits(0)), passed);

    home.write("tests.yaml", GUARD_TESTS.replace("401", "403"));
    let failed = "\
request    pass
exchanges  24 of 24 tried, and no trap, hang, spin or leak was seen
tests      FAIL  no token is refused
                   status
                     expected  403
                     actual    401
                   log
                     warn: v1
           pass  a token passes
           1 passed, 1 failed
verdict    fail
";
    assert_eq!(tests_section(&home.run(&format!("{CHECK} --plugin-config v1")).exits(1)), failed);

    let answer = verdict(&home, "--tests tests.yaml plugin.wasm --plugin-config v1");
    assert_eq!((text(&answer, "stage"), &answer["stored"]), ("tests", &json!(true)));
    assert_eq!(
        answer["tests"][0],
        json!({
            "name": "no token is refused",
            "result": "fail",
            "mismatches": [{"what": "status", "expected": "403", "actual": "401"}],
            "logs": ["warn: v1"],
        })
    );
    assert_eq!(test_results(&answer), ["fail", "pass"]);
}

#[test]
fn a_file_from_windows_with_a_quoted_status_gives_the_same_results() {
    let home = home_with_guard();
    home.write(
        "tests.yaml",
        format!("\u{feff}{}", GUARD_TESTS.replace("401", "'401'").replace('\n', "\r\n")),
    );
    let answer = verdict(&home, "--tests tests.yaml plugin.wasm --plugin-config v2");
    assert_eq!(test_results(&answer), ["pass", "fail"]);
}

#[test]
fn tests_that_did_not_run_never_count_as_passed() {
    let home = home_with_guard();
    home.run(&format!("{CHECK} --host none")).exits(1).stderr_contains(&["tests need a trial"]);

    home.write("plugin.wasm", complete(&on("configure", "unreachable")));
    assert!(home.run(CHECK).exits(1).stdout.contains("\ntests      not tried\n"));
    let answer = verdict(&home, "--tests tests.yaml plugin.wasm");
    assert_eq!(test_results(&answer), ["skipped", "skipped"]);
}

#[test]
fn a_file_that_would_test_nothing_is_wrong_usage() {
    let home = home_with_guard();
    for (contents, words) in [
        ("", "no tests"),
        ("# later\n[]", "no tests"),
        ("- {name: idle}", "idle"),
        ("- {name: typo, expect: {staus: 200}}", "staus"),
    ] {
        home.write("tests.yaml", contents);
        home.run(CHECK).exits(2).stderr_contains(&["tests.yaml", words]);
    }
    home.run("check --tests absent.yaml plugin.wasm").exits(2).stderr_contains(&["absent.yaml"]);
}
