//! The traffic that the trial makes up.

use super::{halt::Halt, state::Pairs};

#[derive(Clone, Copy)]
pub(super) struct Sample {
    /// Of the request and the response alike.
    pub(super) body: Option<&'static str>,
    /// HTTP/1 marks the end of a body with an empty chunk, and HTTP/2 on the last one.
    pub(super) is_http1: bool,
    pub(super) ticks_first: bool,
}

impl Sample {
    pub(super) const USUAL: Self =
        Self { body: Some(r#"{"trial":true}"#), is_http1: true, ticks_first: true };
    pub(super) const WITHOUT_BODY: Self = Self { body: None, ..Self::USUAL };

    /// Those that reach the same callback with other arguments. To hang on every body is a
    /// failure, even if requests without one get through.
    pub(super) fn to_repeat(halt: &Halt) -> impl Iterator<Item = Self> + use<> {
        const LONGER: &str =
            r#"{"trial":true,"note":"another body, which is longer than the first"}"#;
        let needs_body =
            halt.is_hang() || ["_body", "_data"].iter().any(|end| halt.callback.ends_with(end));
        let bodies: &[_] = if needs_body { &[Some("1"), Some(LONGER)] } else { &[None] };
        bodies.iter().map(|&body| Self { body, is_http1: false, ticks_first: false })
    }

    pub(super) fn request_headers(self) -> Pairs {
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

    pub(super) fn response_headers(self) -> Pairs {
        self.headers(&[
            (":status", "200"),
            ("date", "Thu, 01 Jan 2026 00:00:00 GMT"),
            ("server", "envoy"),
        ])
    }

    /// Each chunk, and whether it ends the stream.
    pub(super) fn chunks(self) -> Vec<(Vec<u8>, bool)> {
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
