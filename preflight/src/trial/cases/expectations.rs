//! Compares what a test expects with what the upstream and the client got.

use crate::{
    trial::{
        message::{Message, Pairs},
        traffic::{Ending, Exchange, Transcript},
    },
    types::{
        Mismatch,
        plugin_tests::{Expect, Headers, Matcher},
        printable,
    },
};

pub(super) fn compare(expect: &Expect, exchange: &Exchange, got: &Transcript) -> Vec<Mismatch> {
    if let Ending::Stuck(callback) | Ending::Waiting(callback) = got.ending {
        let cause = match got.ending {
            Ending::Stuck(_) => "that nothing ends",
            _ => "for something that a test cannot give, such as the answer to a gRPC call",
        };
        return vec![mismatch("response", "one", &format!("a pause in {callback} {cause}"))];
    }
    let mut found = Findings::default();
    let is_forwarded = got.forwarded.is_some();
    let wants_forwarding = expect.forwarded.or(expect.looks_at_the_request().then_some(true));
    if let Some(wanted) = wants_forwarding.filter(|wanted| *wanted != is_forwarded) {
        let actual = match got.ending {
            Ending::Replied(status) if !is_forwarded => format!("false (it answered {status})"),
            _ => is_forwarded.to_string(),
        };
        found.add("forwarded", &wanted.to_string(), &actual);
    }
    match &got.response {
        Some(response) => {
            // Envoy answers 502 in place of a response that has no valid status.
            let status = response.number(":status").unwrap_or(502);
            if let Some(wanted) = expect.status.filter(|wanted| *wanted != status) {
                found.add("status", &wanted.to_string(), &status.to_string());
            }
            found.compare_map("response header", &expect.response_headers, &response.headers);
            let has_body =
                exchange.request.header(":method") != Some(b"HEAD") && !matches!(status, 204 | 304);
            let empty = Message::default();
            found.compare_body("response", &expect.body, if has_body { response } else { &empty });
            found.compare_map("response trailer", &expect.response_trailers, &response.trailers);
        }
        None if expect.looks_at_the_response() => {
            found.add("response", "one", "a stream that the plugin broke off");
        }
        None => {}
    }
    if let Some(request) = &got.forwarded {
        found.compare_map("request header", &expect.request_headers, &request.headers);
        found.compare_body("request", &expect.request_body, request);
        found.compare_map("request trailer", &expect.request_trailers, &request.trailers);
    }
    found.0
}

#[derive(Default)]
struct Findings(Vec<Mismatch>);

impl Findings {
    fn add(&mut self, what: &str, expected: &str, actual: &str) {
        self.0.push(mismatch(what, expected, actual));
    }

    fn compare_map(&mut self, noun: &str, expected: &Headers<Matcher>, map: &Pairs) {
        for (name, matcher) in &expected.0 {
            let values = map.iter().filter(|(known, _)| known == name.0.as_bytes());
            let values: Vec<_> = values.map(|(_, value)| value.trim_ascii()).collect();
            let value = (!values.is_empty()).then(|| values.join(&b','));
            if !matcher.accepts(value.as_deref()) {
                self.add_difference(&format!("{noun} {}", name.0), matcher, value.as_deref());
            }
        }
    }

    /// The receiver goes by `content-length`, which a plugin that changes the body must remove.
    fn compare_body(&mut self, side: &str, expected: &Option<Matcher>, message: &Message) {
        let whole = message.chunks.concat();
        let length = message.number("content-length").map_or(whole.len(), |it| it as usize);
        let body = whole.get(..length);
        let refusing = expected.as_ref().zip(body).filter(|(matcher, body)| match matcher {
            Matcher::Absent => !body.is_empty(),
            matcher => !matcher.accepts(Some(body)),
        });
        if let Some((matcher, body)) = refusing {
            self.add_difference(&format!("{side} body"), matcher, Some(body));
        }
        if length != whole.len() && (body.is_none() || refusing.is_some()) {
            let expected = format!("none, or the {} bytes that the body has", whole.len());
            self.add(&format!("{side} header content-length"), &expected, &length.to_string());
        }
    }

    fn add_difference(&mut self, what: &str, matcher: &Matcher, value: Option<&[u8]>) {
        // Two long texts are shown from a little before the place where they part.
        let skipped = match (matcher, value) {
            (Matcher::Exactly(text), Some(value)) => {
                let same = text.bytes().zip(value).take_while(|(a, b)| a == *b).count();
                if same < MAX_SHOWN / 2 { 0 } else { text.floor_char_boundary(same - CONTEXT) }
            }
            _ => 0,
        };
        let show = |text: &[u8]| {
            format!("{}{}", if skipped > 0 { "…" } else { "" }, quoted(&text[skipped..]))
        };
        let expected = match matcher {
            Matcher::Absent => "none".to_owned(),
            Matcher::Exactly(text) => show(text.as_bytes()),
            Matcher::Contains(text) => format!("text that contains {}", show(text.as_bytes())),
            Matcher::Matches(text) => format!("text that matches {}", show(text.as_bytes())),
        };
        self.add(what, &expected, &value.map_or_else(|| "none".to_owned(), show));
    }
}

pub(super) fn mismatch(what: &str, expected: &str, actual: &str) -> Mismatch {
    Mismatch { what: printable(what, MAX_SHOWN), expected: expected.into(), actual: actual.into() }
}

pub(super) fn quoted(bytes: &[u8]) -> String {
    let head = &bytes[..bytes.len().min(4 * MAX_SHOWN + 1)];
    format!("\"{}\"", printable(&String::from_utf8_lossy(head), MAX_SHOWN))
}

const MAX_SHOWN: usize = 200;
const CONTEXT: usize = 40;
