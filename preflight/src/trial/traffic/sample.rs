//! The headers and bodies that the trial sends through a plugin.

use crate::trial::{abort::Abort, state::Pairs};

#[derive(Clone, Copy)]
pub(crate) struct SampleTraffic {
    /// The body of both the request and the response.
    pub(crate) body: Option<&'static str>,
    /// HTTP/1 marks the end of a body with an empty chunk, and HTTP/2 on the last one.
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

    pub(crate) fn request_headers(self) -> Pairs {
        self.headers(&[
            (":authority", "example.com"),
            (":path", "/"),
            (":method", if self.body.is_some() { "POST" } else { "GET" }),
            (":scheme", "http"),
            ("user-agent", "larder-trial"),
            ("accept", "*/*"),
            ("x-forwarded-for", "192.0.2.1"),
            ("x-forwarded-proto", "http"),
            ("x-request-id", "00000000-0000-4000-8000-000000000000"),
        ])
    }

    pub(crate) fn response_headers(self) -> Pairs {
        self.headers(&[
            (":status", "200"),
            ("date", "Thu, 01 Jan 2026 00:00:00 GMT"),
            ("server", "envoy"),
        ])
    }

    /// Each chunk, and whether it ends the stream.
    pub(crate) fn chunks(self) -> Vec<(Vec<u8>, bool)> {
        let first = self.body.map(|body| (body.into(), !self.is_http1));
        let end = self.body.filter(|_| self.is_http1).map(|_| (Vec::new(), true));
        first.into_iter().chain(end).collect()
    }

    fn headers(self, fixed: &[(&str, &str)]) -> Pairs {
        let mut headers: Pairs =
            fixed.iter().map(|&(name, value)| (name.into(), value.into())).collect();
        if let Some(body) = self.body {
            headers.push(("content-type".into(), "application/json".into()));
            headers.push(("content-length".into(), body.len().to_string().into()));
        }
        headers
    }
}
