//! HTTP requests that go only where they may, and carry credentials only where they belong.

mod clients;
mod failure;
mod guard;
mod outages;
mod proxies;
mod rate_floor;
mod rate_limits;
mod reply;
mod retry;
mod tls;
mod transport;
mod trust;

use base64::{Engine, engine::general_purpose::STANDARD};
use reqwest::header::{HeaderMap, HeaderName, HeaderValue};
use secrecy::SecretString;

pub use self::trust::Expiry;
pub(crate) use self::{
    reply::Reply,
    retry::Attempts,
    transport::{Call, Referrer, Transport},
};

/// The value of an `Authorization` header.
pub(crate) fn basic(username: &str, password: &str) -> SecretString {
    format!("Basic {}", STANDARD.encode(format!("{username}:{password}"))).into()
}

/// A value that cannot be a header is left out.
pub(crate) fn with_header(mut headers: HeaderMap, name: HeaderName, value: &str) -> HeaderMap {
    headers.extend(HeaderValue::from_str(value).map(|value| (name, value)));
    headers
}
