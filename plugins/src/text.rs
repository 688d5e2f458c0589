//! How digests, times and other people's text appear in statuses and logs.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use larder_cache::Digest;

/// The first digits of a digest in bare hex.
pub fn short_digest(hex: &str) -> &str {
    hex.get(..SHORT_DIGEST).unwrap_or(hex)
}

/// The start of a message, for a table or a history.
pub fn first_line(text: &str) -> String {
    text.lines().next().unwrap_or_default().chars().take(500).collect()
}

/// Shortens text from a peer, and makes it safe for a log or a terminal.
pub fn printable(text: &str) -> String {
    text.chars().take(300).map(|c| if c.is_control() { ' ' } else { c }).collect()
}

/// Returns `None` if there is nothing to list.
pub fn comma_list(items: &[String]) -> Option<String> {
    (!items.is_empty()).then(|| items.join(", "))
}

/// Returns `None` if there is no signer.
pub fn signed_by(signers: &[String]) -> Option<String> {
    comma_list(signers).map(|signers| format!("signed by {signers}"))
}

/// The path under which the HTTP API serves a module.
pub fn href(module: &Digest) -> String {
    format!("/v1/modules/{module}")
}

/// A time in RFC 3339, to the second.
pub fn timestamp(time: SystemTime) -> String {
    // The formatter panics outside of the years 1970 to 9999.
    let time = time.clamp(UNIX_EPOCH, UNIX_EPOCH + Duration::from_secs(253_402_300_799));
    humantime::format_rfc3339_seconds(time).to_string()
}

/// The spelling in which words such as `FAIL_OPEN` and `fail-open` are compared.
pub fn keyword(text: &str) -> String {
    text.trim().to_ascii_lowercase().replace(['-', '_'], "")
}

/// How many hex digits stand for a digest in a table.
pub const SHORT_DIGEST: usize = 12;
