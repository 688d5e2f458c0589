//! HTTP requests, with checks on every address and redirect, and with retries and backoff.

mod address_guard;
mod clients;
mod connection_error;
mod dns;
mod min_rate;
mod outages;
mod proxies;
mod rate_limits;
mod registry_tls;
mod reply;
mod retry;
mod tls;
mod transport;

use base64::{Engine, engine::general_purpose::STANDARD};
use reqwest::header::{HeaderMap, HeaderName, HeaderValue};
use secrecy::SecretString;

pub use self::registry_tls::Expiry;
pub(crate) use self::{
    reply::HttpReply,
    retry::RetryBudget,
    transport::{HttpCall, PreviousHop, Transport},
};

/// The value of an `Authorization` header.
pub(crate) fn basic_auth(username: &str, password: &str) -> SecretString {
    format!("Basic {}", STANDARD.encode(format!("{username}:{password}"))).into()
}

/// Adds a header, unless the value is not valid in one.
pub(crate) fn with_header(mut headers: HeaderMap, name: HeaderName, value: &str) -> HeaderMap {
    headers.extend(HeaderValue::from_str(value).map(|value| (name, value)));
    headers
}
