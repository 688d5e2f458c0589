//! Plugins that pause a request or its response.

use super::{Case, PASS, Setup, call, expect, on};

pub(super) fn pauses() -> Vec<Case> {
    [hangs(), pauses_that_can_end(), with_stop_iteration_allowed()].concat()
}

fn hangs() -> Vec<Case> {
    let hang =
        |name, parts: &str, words| Case::new(name, parts, "fail request", words).with(paused());
    let inconclusive = |name, parts: &str, words| Case {
        expected: "inconclusive request",
        ..hang(name, parts, words)
    };
    let reply = |size| expect(0, &format!("proxy_send_local_response 403 0 0 0 {size} 0 0 -1"));
    let reads_a_header = format!("(drop {})", call("proxy_get_header_map_value 0 0 1 8 12"));
    vec![
        hang("pause", &(on("request_headers", PAUSE) + &on("request_body", "unreachable")), ADVICE),
        hang("wait for the request's body", &waits_for("request"), ADVICE),
        hang("wait for the response's body", &waits_for("response"), ADVICE),
        hang("resume, then pause", &on("request_headers", &(resume(0) + PAUSE)), ADVICE),
        hang("pause at the end of a request", &on("request_body", PAUSE), "end of the body"),
        hang("pause at the end of a response", &on("response_body", PAUSE), "end of the body"),
        hang(
            "pause on its own reply",
            &(on("request_headers", &reply(1)) + &on("response_headers", PAUSE)),
            "proxy_on_response_headers paused",
        ),
        hang(
            "pause on its own empty reply",
            &(on("request_headers", &reply(0)) + &on("response_headers", PAUSE)),
            "proxy_on_response_headers paused",
        ),
        inconclusive(
            "pause after a header",
            &on("request_headers", &(reads_a_header + PAUSE)),
            ADVICE,
        ),
        inconclusive(
            "wait for the body beside a timer",
            &(timer() + &waits_for("request")),
            ADVICE,
        ),
    ]
}

fn pauses_that_can_end() -> Vec<Case> {
    let waits = |name, parts: &str| Case::new(name, parts, PASS, "paused").with(paused());
    let passes = |name, parts: &str| Case::new(name, parts, PASS, "went through");
    let queue = on("configure", &expect(0, "proxy_register_shared_queue 0 1 8"));
    vec![
        waits("pause for an outbound call", &outbound_call_then(PAUSE)),
        waits(
            "pause for an outbound call, if there is a body",
            &outbound_call_then(PAUSE_UNTIL_END),
        ),
        waits("pause for a timer", &(timer() + &on("request_headers", PAUSE))),
        waits("pause for a queue", &(queue + &on("request_headers", PAUSE))),
        passes("the action that Envoy ignores", &on("request_headers", "(return (i32.const 2))")),
        passes("resume a request's body", &on("request_body", &(resume(0) + PAUSE))),
        passes("resume a response's body", &on("response_body", &(resume(1) + PAUSE))),
    ]
}

fn with_stop_iteration_allowed() -> Vec<Case> {
    let allowed = Setup { allows_stop_iteration: true, ..Setup::default() };
    let passes =
        |name, parts: &str, words| Case::new(name, parts, PASS, words).with(allowed.clone());
    let hang = |name, parts: &str, words| {
        Case::new(name, parts, "fail request", words)
            .with(Setup { pauses: true, ..allowed.clone() })
    };
    let pause = on("request_headers", PAUSE);
    let edits_headers = expect(0, "proxy_remove_header_map_value 0 0 1");
    vec![
        passes("allowed to wait for the request's body", &waits_for("request"), "went through"),
        passes("allowed to wait for the response's body", &waits_for("response"), "went through"),
        passes(
            "allowed to edit headers from the body",
            &(pause.clone() + &on("request_body", &edits_headers)),
            "would hang on a message without a body",
        ),
        passes(
            "allowed to overtake an outbound call",
            &outbound_call_then(PAUSE),
            "before its outbound call",
        ),
        Case::new(
            "trap in the allowed body",
            &(pause.clone() + &on("request_body", "unreachable")),
            "fail request",
            "proxy_on_request_body trapped",
        )
        .with(allowed.clone()),
        hang(
            "allowed, and pauses for good",
            &(pause + &on("request_body", PAUSE)),
            "end of the body",
        ),
        hang(
            "allowed, but stops all",
            &on("request_headers", "(return (i32.const 4))"),
            "Even under",
        ),
    ]
}

/// Holds the headers back until the whole body has come.
fn waits_for(direction: &str) -> String {
    on(&format!("{direction}_headers"), PAUSE_UNTIL_END)
        + &on(&format!("{direction}_body"), PAUSE_UNTIL_END)
}

/// Calls the cluster `back` from `proxy_on_request_headers`, runs `then`, and ignores the answer.
fn outbound_call_then(then: &str) -> String {
    const HEADERS: &str = r"\03\00\00\00\07\00\00\00\03\00\00\00\05\00\00\00\01\00\00\00\0a\00\00\00\01\00\00\00:method\00GET\00:path\00/\00:authority\00a\00";
    let ask = expect(0, "proxy_http_call 0 4 16 61 0 0 0 0 9000 8");
    format!(r#"(data (i32.const 0) "back") (data (i32.const 16) "{HEADERS}")"#)
        + &on("request_headers", &(ask + then))
}

fn timer() -> String {
    on("configure", &expect(0, "proxy_set_tick_period_milliseconds 60000"))
}

fn resume(stream_type: u32) -> String {
    expect(0, &format!("proxy_continue_stream {stream_type}"))
}

fn paused() -> Setup {
    Setup { pauses: true, ..Setup::default() }
}

const PAUSE: &str = "(return (i32.const 1))";
const PAUSE_UNTIL_END: &str = "(return (i32.eqz (local.get 2)))";
const ADVICE: &str = "set allowOnHeadersStopIteration";
