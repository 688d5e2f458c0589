//! One declared test: what is sent, what answers, and what must come of it.

use std::collections::BTreeMap;

use serde::{Deserialize, Deserializer, Serialize, de};

use super::{
    matcher::{self, Matcher},
    text::{Chunks, Headers, Property, Text, is_token, or_default},
};
use crate::types::printable;

#[derive(Clone, Default, PartialEq, Eq, Serialize)]
pub(crate) struct Test {
    pub(crate) name: String,
    pub(crate) request: Request,
    pub(crate) calls: Vec<Call>,
    pub(crate) upstream: Upstream,
    pub(crate) properties: BTreeMap<String, Property>,
    pub(crate) expect: Expect,
}

#[derive(Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Request {
    pub(crate) method: Option<String>,
    pub(crate) path: Option<String>,
    pub(crate) headers: Headers,
    pub(crate) body: Chunks,
    pub(crate) trailers: Headers,
}

#[derive(Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Upstream {
    #[serde(deserialize_with = "status")]
    pub(crate) status: Option<u32>,
    pub(crate) headers: Headers,
    pub(crate) body: Chunks,
    pub(crate) trailers: Headers,
}

/// The answer to an outbound HTTP call.
#[derive(Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Call {
    pub(crate) cluster: Option<Text>,
    #[serde(deserialize_with = "status")]
    pub(crate) status: Option<u32>,
    pub(crate) headers: Headers,
    pub(crate) body: Chunks,
    pub(crate) trailers: Headers,
    pub(crate) error: Option<CallFailure>,
}

/// How an outbound call goes wrong.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum CallFailure {
    Unreachable,
    Timeout,
    /// The connection breaks in the middle of the answer.
    Reset,
}

#[derive(Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub(crate) struct Expect {
    pub(crate) forwarded: Option<bool>,
    #[serde(deserialize_with = "status")]
    pub(crate) status: Option<u32>,
    #[serde(deserialize_with = "present", skip_serializing_if = "Option::is_none")]
    pub(crate) body: Option<Matcher>,
    pub(crate) response_headers: Headers<Matcher>,
    pub(crate) response_trailers: Headers<Matcher>,
    #[serde(deserialize_with = "present", skip_serializing_if = "Option::is_none")]
    pub(crate) request_body: Option<Matcher>,
    pub(crate) request_headers: Headers<Matcher>,
    pub(crate) request_trailers: Headers<Matcher>,
}

/// Reads a status, which may be in quotes.
fn status<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<u32>, D::Error> {
    let status = Option::<Text>::deserialize(deserializer)?.map(|text| text.0.trim().parse());
    status.transpose().map_err(|_| de::Error::custom("a status is a number, such as 200"))
}

/// Tells `body: null`, which expects no body, from a missing key, which expects nothing.
fn present<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Matcher>, D::Error> {
    Matcher::deserialize(deserializer).map(Some)
}

#[derive(Deserialize)]
#[serde(field_identifier, rename_all = "lowercase")]
pub(super) enum Key {
    Name,
    Request,
    Calls,
    Upstream,
    Properties,
    Expect,
}

/// A section of a test, which may be left empty.
#[derive(Deserialize)]
#[serde(transparent, bound = "T: Deserialize<'de> + Default")]
pub(super) struct Section<T>(#[serde(deserialize_with = "or_default")] pub(super) T);

impl Expect {
    /// Whether anything is expected of the request that the upstream gets.
    pub(crate) fn looks_at_the_request(&self) -> bool {
        self.request_body.is_some()
            || !self.request_headers.0.is_empty()
            || !self.request_trailers.0.is_empty()
    }

    pub(crate) fn looks_at_the_response(&self) -> bool {
        self.status.is_some()
            || self.body.is_some()
            || !self.response_headers.0.is_empty()
            || !self.response_trailers.0.is_empty()
    }

    pub(super) fn matchers(&self) -> impl Iterator<Item = &Matcher> {
        let maps = [
            &self.response_headers,
            &self.response_trailers,
            &self.request_headers,
            &self.request_trailers,
        ];
        let bodies = self.body.iter().chain(&self.request_body);
        maps.into_iter().flat_map(|headers| headers.0.values()).chain(bodies)
    }
}

impl Test {
    pub(super) fn validate(&self) -> Result<(), String> {
        if self.name.is_empty() {
            return Err("it has no name".into());
        }
        if self.name.chars().count() > MAX_NAME || self.name.contains(char::is_control) {
            return Err(format!("a name is one line of at most {MAX_NAME} characters"));
        }
        self.validate_traffic()?;
        self.validate_expectations()
    }

    fn validate_traffic(&self) -> Result<(), String> {
        let Self { request, calls, upstream, .. } = self;
        if request.method.as_ref().is_some_and(|method| !is_token(method.trim())) {
            return Err("its method is not one word, such as GET".into());
        }
        if let Some(path) = request.path.as_deref().map(str::trim)
            && (!path.starts_with('/') || path.contains(|c: char| c == ' ' || c.is_control()))
        {
            return Err("a path starts with / and has no spaces; write a space as %20".into());
        }
        if calls.len() > MAX_CALLS {
            return Err(format!("it has more than the limit of {MAX_CALLS} calls"));
        }
        for call @ Call { cluster, error, status, headers, body, trailers } in calls {
            let only_error = Call { cluster: cluster.clone(), error: *error, ..Call::default() };
            if error.is_some() && *call != only_error {
                return Err("a call with an error has no status, headers or body".into());
            }
            validate_message(*status, headers, body, trailers)?;
        }
        validate_message(None, &request.headers, &request.body, &request.trailers)?;
        validate_message(upstream.status, &upstream.headers, &upstream.body, &upstream.trailers)
    }

    fn validate_expectations(&self) -> Result<(), String> {
        let expect = &self.expect;
        if *expect == Expect::default() {
            return Err("it expects nothing; add, for example, expect: {status: 200}".into());
        }
        if expect.forwarded == Some(false) && expect.looks_at_the_request() {
            return Err("requestHeaders, requestBody and requestTrailers are what the upstream \
                gets, so they cannot go with forwarded: false"
                .into());
        }
        validate_status(expect.status)?;
        expect.matchers().try_for_each(|matcher| match matcher {
            Matcher::Contains(text) | Matcher::Matches(text) if text.is_empty() => {
                Err("an empty `contains` or `matches` expects nothing".into())
            }
            Matcher::Matches(pattern) => matcher::compile(pattern).map(drop).map_err(|cause| {
                format!("the regex `{}` is not valid: {cause}", printable(pattern, 60))
            }),
            _ => Ok(()),
        })
    }
}

fn validate_message(
    status: Option<u32>,
    headers: &Headers,
    body: &Chunks,
    trailers: &Headers,
) -> Result<(), String> {
    validate_status(status)?;
    if body.0.len() > MAX_CHUNKS {
        return Err(format!("a body has more than the limit of {MAX_CHUNKS} chunks"));
    }
    if headers.0.len().max(trailers.0.len()) > MAX_HEADERS {
        return Err(format!("a message has more than the limit of {MAX_HEADERS} headers"));
    }
    let mut all = headers.0.iter().chain(&trailers.0);
    match all.find(|(_, value)| value.0.trim().contains(['\r', '\n', '\0'])) {
        Some((name, _)) => Err(format!("the value of the header {} has a line break", name.0)),
        None => Ok(()),
    }
}

fn validate_status(status: Option<u32>) -> Result<(), String> {
    match status {
        None | Some(200..=599) => Ok(()),
        Some(status) => Err(format!("the status {status} is not between 200 and 599")),
    }
}

const MAX_NAME: usize = 200;
const MAX_CALLS: usize = 32;
const MAX_CHUNKS: usize = 100;
/// Envoy's default.
const MAX_HEADERS: usize = 100;
