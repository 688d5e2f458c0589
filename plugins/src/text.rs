//! How digests, times, errors and other people's text appear in statuses and logs.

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

/// Joins an error and its causes with colons, as anyhow's `{:#}` does, but says no cause twice.
pub fn error_text(error: &anyhow::Error) -> String {
    let mut parts: Vec<String> = Vec::new();
    for cause in error.chain() {
        let text = cause.to_string();
        if !parts.last().is_some_and(|outer| outer.contains(&text)) {
            parts.push(text);
        }
        // The messages of these errors already explain their causes, at times in other words.
        if cause.is::<larder_cache::Error>()
            || cause.is::<larder_credentials::Error>()
            || cause.is::<larder_fetcher::Error>()
        {
            break;
        }
    }
    parts.join(": ")
}

/// How many hex digits stand for a digest in a table.
pub const SHORT_DIGEST: usize = 12;

#[cfg(test)]
mod tests {
    use std::io;

    use super::*;

    #[test]
    fn each_cause_is_said_once() {
        let error = anyhow::anyhow!("disk full").context("writing: disk full").context("no start");
        assert_eq!(error_text(&error), "no start: writing: disk full");
    }

    #[test]
    fn a_library_error_ends_the_message() {
        let error = larder_cache::Error::Read(io::Error::other("cut short"));
        let expected = format!("no start: {error}");
        assert_eq!(error_text(&anyhow::Error::new(error).context("no start")), expected);
    }
}
