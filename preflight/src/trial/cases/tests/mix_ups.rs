//! Tests the search for a mix-up of concurrent requests, and the state that plugins rightly share.

use larder_testkit::cases::{call, on};

use super::parts::*;
use crate::types::{Plugin, Report, behaviour::Overlap, find_regression};

const TESTS: &str = "
- {name: ann, request: {headers: {authorization: a}}, calls: CALLS, expect: {status: 200}}
- {name: bob, request: {headers: {authorization: b}}, calls: CALLS, expect: {status: 200}}
- {name: cy, request: {headers: {authorization: c}}, calls: CALLS, expect: {status: 200}}";
const REQUEST: u32 = 0;
const RESPONSE: u32 = 2;
/// The address of one byte for all requests.
const GLOBAL: &str = "(i32.const 1000)";
/// The address of one byte for the stream of the callback.
const OWN: &str = "(i32.add (i32.const 2000) (i32.and (local.get 0) (i32.const 1023)))";

fn tested(parts: &str) -> Report {
    let calls = if parts.contains("http_call_response") { "[{status: 200}]" } else { "[]" };
    let tests = serde_saphyr::from_str(&TESTS.replace("CALLS", calls)).unwrap();
    trial_of(Plugin { tests, ..Plugin::default() }, parts)
}

/// Stores the first byte of the request's `authorization`.
fn keep_user(place: &str) -> String {
    let user = "(i32.load8_u (i32.const 4096))";
    run("proxy_get_header_map_value 0 100 13 8 12") + &format!("(i32.store8 {place} {user})")
}

/// Adds the header `x-api-key` with this byte.
fn add_header(map: u32, byte: &str) -> String {
    let add = call(&format!("proxy_add_header_map_value {map} 140 9 1001 1"));
    format!("(i32.store8 (i32.const 1001) {byte}) (drop {add})")
}

fn byte_at(place: &str) -> String {
    format!("(i32.load8_u {place})")
}

fn names_the_user_in_the_response(place: &str) -> String {
    request(&keep_user(place)) + &on("response_headers", &add_header(RESPONSE, &byte_at(place)))
}

/// Has each request wait for a call, and finds its stream again by the call's token.
fn names_the_user_after_a_call(place: &str) -> String {
    let ask = run("proxy_http_call 100 4 200 61 0 0 0 0 900 8");
    let slot = |token| {
        format!(
            "(i32.add (i32.const 3200) (i32.shl (i32.and {token} (i32.const 63)) (i32.const 2)))"
        )
    };
    let remember = format!("(i32.store {} (local.get 0))", slot("(i32.load (i32.const 8))"));
    let enter = format!(
        "(local.set 0 (i32.load {})) (drop (call $proxy_set_effective_context (local.get 0)))",
        slot("(local.get 1)")
    );
    request(&format!("{} {ask} {remember} {PAUSE}", keep_user(place)))
        + &on("http_call_response", &(enter + &add_header(REQUEST, &byte_at(place)) + &resume()))
}

#[test]
fn a_user_that_is_kept_in_a_global_is_a_regression() {
    for plugin in [names_the_user_in_the_response, names_the_user_after_a_call] {
        let [good, bad] = [OWN, GLOBAL].map(|place| tested(&plugin(place)));
        let found = find_regression(&good, &bad, false).unwrap().to_string();
        assert_eq!(
            found,
            "on the request of the test \"ann\", this release used a header or a body of the request \
             of the test \"bob\", which came at the same time, where the version before it kept \
             requests apart"
        );
        assert!(bad.exchanges().unwrap().problem.unwrap().contains("at the same time"));
        assert_eq!(good.exchanges().unwrap().problem, None);
        assert_eq!(find_regression(&bad, &bad, false), None);
        assert_eq!(find_regression(&trial(&plugin(OWN)), &bad, false), None);
    }
}

#[test]
fn counters_gauges_and_the_user_before_are_no_mix_up() {
    let digit = |number: &str| format!("(i32.add (i32.const 48) {number})");
    let reports = |byte: &str| on("response_headers", &add_header(RESPONSE, byte));
    let counter = |period| {
        request("") + &reports(&digit(&format!("(i32.rem_u (global.get $n) (i32.const {period}))")))
    };
    let gauge = request("")
        + &reports(&digit("(global.get $n)"))
        + &on("log", "(global.set $n (i32.sub (global.get $n) (i32.const 1)))");
    let user_before = request(&keep_user(OWN))
        + &reports(&byte_at(GLOBAL))
        + &on("log", &format!("(i32.store8 {GLOBAL} {})", byte_at(OWN)));
    for parts in (2..=9).map(counter).chain([gauge, user_before]) {
        assert_kept_apart(&tested(&format!("(data {GLOBAL} \"-\") {parts}")));
    }
}

#[track_caller]
fn assert_kept_apart(report: &Report) {
    let records = &report.behaviour_in_tests.exchanges[1..];
    let expected = Overlap::KeptApart { turns: records.len() - 1 };
    assert!(records.iter().all(|it| it.overlap == expected), "{records:?}");
}

#[test]
fn the_time_that_another_request_took_is_no_mix_up() {
    let now = run("proxy_get_current_time_nanoseconds 1008") + "(i64.load (i32.const 1008))";
    let start =
        "(i32.add (i32.const 2000) (i32.shl (i32.and (local.get 0) (i32.const 63)) (i32.const 3)))";
    let ask = run("proxy_http_call 100 4 200 61 0 0 0 0 900 8");
    let tenths = format!(
        "(i32.add (i32.const 48) (i32.wrap_i64 (i64.div_u (i64.sub {now} (i64.load {start})) (i64.const 100000000))))"
    );
    let has_token = format!("(i32.eqz {})", lacks_token());
    let parts = request(&format!("(i64.store {start} {now}) {}", when(&has_token, &ask)))
        + &on("response_headers", &add_header(RESPONSE, &tenths));
    let tests = "
- {name: public, expect: {status: 200}}
- {name: slow, request: {headers: {authorization: b}}, calls: [{error: timeout}], expect: {status: 200}}";
    let plugin = Plugin { tests: serde_saphyr::from_str(tests).unwrap(), ..Plugin::default() };
    assert_kept_apart(&trial_of(plugin, &parts));
}

#[test]
fn a_mix_up_in_a_pair_that_the_running_version_was_not_sent_is_no_regression() {
    let [mut good, bad] = [OWN, GLOBAL].map(|place| tested(&names_the_user_in_the_response(place)));
    good.behaviour_in_tests.exchanges[1].overlap = Overlap::KeptApart { turns: 0 };
    assert_eq!(find_regression(&good, &bad, false), None);
}
