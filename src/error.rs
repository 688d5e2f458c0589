//! The error for wrong usage, and how any error is worded for the user.

use std::fmt;

/// A mistake in the command line or the configuration. The program exits with status 2.
#[derive(Debug)]
pub(crate) struct UsageError(pub(crate) String);

impl fmt::Display for UsageError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for UsageError {}

/// Joins an error and its causes with colons, as anyhow's `{:#}` does, but says no cause twice.
pub(crate) fn describe(error: &anyhow::Error) -> String {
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

#[cfg(test)]
mod tests {
    use std::io;

    use super::*;

    #[test]
    fn each_cause_is_said_once() {
        let error = anyhow::anyhow!("disk full").context("writing: disk full").context("no start");
        assert_eq!(describe(&error), "no start: writing: disk full");
    }

    #[test]
    fn a_library_error_ends_the_message() {
        let error = larder_cache::Error::Read(io::Error::other("cut short"));
        let expected = format!("no start: {error}");
        assert_eq!(describe(&anyhow::Error::new(error).context("no start")), expected);
    }
}
