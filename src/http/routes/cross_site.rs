//! Keeps web pages from using the API through a browser on this machine.

use std::net::Ipv4Addr;

use axum::{
    extract::Request,
    http::{
        HeaderMap, HeaderName, StatusCode,
        header::{HOST, ORIGIN},
        uri::Authority,
    },
};
use larder_fetcher::Code;

use crate::http::api_types::Problem;

/// Middleware that answers 403 to a request that a web page may have made.
pub(super) async fn refuse(request: Request) -> Result<Request, Problem> {
    match refusal_reason(request.headers()) {
        Some(reason) => {
            Err(Problem::with_status(StatusCode::FORBIDDEN, Code::AccessDenied, reason))
        }
        None => Ok(request),
    }
}

static SEC_FETCH_SITE: HeaderName = HeaderName::from_static("sec-fetch-site");

fn refusal_reason(headers: &HeaderMap) -> Option<&'static str> {
    let header = |name: &HeaderName| headers.get(name).map(|value| value.to_str().unwrap_or("?"));
    let host = header(&HOST).unwrap_or_default();
    let foreign_site =
        header(&SEC_FETCH_SITE).is_some_and(|site| !matches!(site, "none" | "same-origin"));
    let foreign_origin =
        header(&ORIGIN).is_some_and(|origin| origin.strip_prefix("http://") != Some(host));
    if foreign_site || foreign_origin {
        return Some("requests that a web page makes are refused");
    }
    // In DNS rebinding, a page makes its own domain resolve to loopback. Any domain that someone
    // can register has a dot, so names without one are safe.
    let is_address = |authority: Authority| {
        authority.host().starts_with('[') || authority.host().parse::<Ipv4Addr>().is_ok()
    };
    (host.contains('.') && !host.parse().is_ok_and(is_address))
        .then_some("a Host that is a name with a dot is refused; use an address, localhost or a name such as larder")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn passes(headers: &[(&'static str, &str)]) -> bool {
        let pairs =
            headers.iter().map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap()));
        refusal_reason(&pairs.collect()).is_none()
    }

    #[test]
    fn only_addresses_and_names_without_a_dot_pass() {
        for host in [
            "127.0.0.1:7870",
            "127.0.0.1",
            "[::1]:7870",
            "[::ffff:127.0.0.1]",
            "localhost:7870",
            "larder",
            "",
        ] {
            assert!(passes(&[("host", host)]), "{host}");
        }
        for host in
            ["evil.example", "evil.example:7870", "127.0.0.1.evil.example", "localhost.", "a.b c"]
        {
            assert!(!passes(&[("host", host)]), "{host}");
        }
    }

    #[test]
    fn only_requests_from_the_same_origin_pass() {
        for (name, value, expected) in [
            ("sec-fetch-site", "none", true),
            ("sec-fetch-site", "same-origin", true),
            ("sec-fetch-site", "same-site", false),
            ("sec-fetch-site", "cross-site", false),
            ("origin", "http://localhost:7870", true),
            ("origin", "http://localhost:3000", false),
            ("origin", "null", false),
        ] {
            assert_eq!(
                passes(&[("host", "localhost:7870"), (name, value)]),
                expected,
                "{name}: {value}"
            );
        }
    }
}
