//! The first request or connection of a trial, which decides its verdict.

use super::{Connection, Ending, Exchange, Side};
use crate::trial::{abort::Abort, message::Message, vm::Vm};

#[derive(Clone, Copy)]
pub(crate) struct SampleTraffic {
    /// The body of both the request and the response.
    pub(crate) body: Option<&'static str>,
    pub(crate) is_http1: bool,
    pub(crate) ticks_first: bool,
}

impl SampleTraffic {
    pub(crate) const DEFAULT: Self =
        Self { body: Some(r#"{"trial":true}"#), is_http1: true, ticks_first: true };
    pub(crate) const WITHOUT_BODY: Self = Self { body: None, ..Self::DEFAULT };

    /// Other traffic that reaches the failed callback with different arguments. A hang is retried
    /// only with bodies: hanging on every body is a failure, even if requests without one pass.
    pub(crate) fn for_retry(abort: &Abort) -> impl Iterator<Item = Self> + use<> {
        const LONGER: &str =
            r#"{"trial":true,"note":"another body, which is longer than the first"}"#;
        let needs_body =
            abort.is_hang() || ["_body", "_data"].iter().any(|end| abort.callback.ends_with(end));
        let bodies: &[_] = if needs_body { &[Some("1"), Some(LONGER)] } else { &[None] };
        bodies.iter().map(|&body| Self { body, is_http1: false, ticks_first: false })
    }

    /// Returns a summary of what happened.
    pub(crate) fn send_request(self, vm: &mut Vm) -> Result<String, Abort> {
        let with_body = |message: Message| match self.body {
            Some(body) => message.with_body("application/json", body),
            None => message,
        };
        let method = if self.body.is_some() { "POST" } else { "GET" };
        let exchange = Exchange {
            request: with_body(request(method, "/")),
            response: Some(with_body(response(200))),
            is_http1: self.is_http1,
        };
        let ending = vm.send_exchange(&exchange, None)?.ending;
        Ok(summarize(ending, "request", "a request and its response went through"))
    }

    /// Returns a summary of what happened.
    pub(crate) fn send_connection(self, vm: &mut Vm) -> Result<String, Abort> {
        let turns = |body: &str| [Side::Client, Side::Upstream].map(|side| (side, body.into()));
        let data = self.body.into_iter().flat_map(turns).collect();
        let ending = vm.send_connection(&Connection { data, client_leaves: false }, None)?.ending;
        Ok(summarize(ending, "connection", "a connection went through"))
    }
}

/// A request with the headers that clients and Envoy usually give it.
pub(crate) fn request(method: &str, path: &str) -> Message {
    Message::new(&[
        (":authority", "example.com"),
        (":path", path),
        (":method", method),
        (":scheme", "http"),
        ("user-agent", "larder-trial"),
        ("accept", "*/*"),
        ("x-forwarded-for", "192.0.2.1"),
        ("x-forwarded-proto", "http"),
        ("x-request-id", &request_id(0)),
    ])
}

/// Envoy gives each request a UUID of its own.
pub(crate) fn request_id(number: u64) -> String {
    format!("00000000-0000-4000-8000-{number:012}")
}

pub(crate) fn response(status: u32) -> Message {
    Message::response(status).with("date", "Thu, 01 Jan 2026 00:00:00 GMT").with("server", "envoy")
}

fn summarize(ending: Ending, noun: &str, passed: &str) -> String {
    match ending {
        Ending::Passed | Ending::ClientLeft => passed.to_owned(),
        Ending::Replied(status) => format!("it answered the {noun} itself, with {status}"),
        Ending::Closed => format!("it closed the {noun}"),
        Ending::Stuck(callback) | Ending::Waiting(callback) => {
            format!("it paused the {noun} in {callback}")
        }
    }
}
