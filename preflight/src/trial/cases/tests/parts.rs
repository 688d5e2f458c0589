//! The parts from which these tests put their plugins together, in WebAssembly's text format.

use larder_testkit::cases::{call, complete, on};

use crate::{
    trial::tests::preflight_with_memory,
    types::{Plugin, Report, Target, Verdict},
};

/// Every plugin here has these texts, and counts its requests in `$n`.
const PRELUDE: &str = r#"(data (i32.const 100) "authorization") (data (i32.const 120) "cookie")
    (data (i32.const 140) "x-api-key") (data (i32.const 160) ":path") (data (i32.const 180) "x-request-id")
    (data (i32.const 200) "\03\00\00\00\07\00\00\00\03\00\00\00\05\00\00\00\01\00\00\00\0a\00\00\00\01\00\00\00:method\00GET\00:path\00/\00:authority\00a\00")
    (global $n (mut i32) (i32.const 0)) (global $i (mut i32) (i32.const 0))
    (global $stream (mut i32) (i32.const 0))"#;
pub(super) const COUNT: &str = "(global.set $n (i32.add (global.get $n) (i32.const 1)))";
pub(super) const PAUSE: &str = "(return (i32.const 1))";
pub(super) const GROW: &str = "(drop (memory.grow (i32.const 1)))";

#[track_caller]
pub(super) fn trial(parts: &str) -> Report {
    trial_of(Plugin::default(), parts)
}

#[track_caller]
pub(super) fn trial_of(plugin: Plugin, parts: &str) -> Report {
    let module = complete(&format!("{PRELUDE} {parts}"));
    let report = preflight_with_memory(&module, Target::default(), plugin, 256 << 20);
    assert_eq!(report.verdict, Verdict::Pass, "{parts}: {report}");
    // A comparison is usually made with a stored report.
    serde_json::from_str(&serde_json::to_string(&report).unwrap()).unwrap()
}

pub(super) fn request(body: &str) -> String {
    on("request_headers", &format!("{COUNT} (global.set $stream (local.get 0)) {body}"))
}

pub(super) fn run(text: &str) -> String {
    format!("(drop {})", call(text))
}

pub(super) fn when(condition: &str, then: &str) -> String {
    format!("(if {condition} (then {then}))")
}

pub(super) fn count_is(comparison: &str, number: u32) -> String {
    format!("(i32.{comparison} (global.get $n) (i32.const {number}))")
}

pub(super) fn every(number: u32) -> String {
    format!("(i32.eqz (i32.rem_u (global.get $n) (i32.const {number})))")
}

pub(super) fn lacks_token() -> String {
    call("proxy_get_header_map_value 0 100 13 8 12")
}

pub(super) fn has_cookie() -> String {
    format!("(i32.eqz {})", call("proxy_get_header_map_value 0 120 6 8 12"))
}

pub(super) fn refuse(status: u32) -> String {
    run(&format!("proxy_send_local_response {status} 0 0 0 0 0 0 -1"))
}

pub(super) fn work(turns: u32) -> String {
    format!(
        "(global.set $i (i32.const {turns})) (loop $again
           (global.set $i (i32.sub (global.get $i) (i32.const 1))) (br_if $again (global.get $i)))"
    )
}

/// Pauses each request for an outbound call, and runs `then` on the answer, in the stream's context.
pub(super) fn asks(then: &str) -> String {
    let enter = "(drop (call $proxy_set_effective_context (global.get $stream)))";
    request(&(run("proxy_http_call 100 4 200 61 0 0 0 0 900 8") + PAUSE))
        + &on("http_call_response", &format!("{enter} {then}"))
}

pub(super) fn resume() -> String {
    run("proxy_continue_stream 0")
}

pub(super) fn timer(milliseconds: u32) -> String {
    on("configure", &run(&format!("proxy_set_tick_period_milliseconds {milliseconds}")))
}
