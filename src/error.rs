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

/// Joins an error and its causes with colons. Unlike anyhow's `{:#}`, this leaves out a cause whose
/// text is already there, since the errors of the `larder-*` crates include their cause's text.
pub(crate) fn describe(error: &anyhow::Error) -> String {
    error.chain().skip(1).map(ToString::to_string).fold(error.to_string(), |message, cause| {
        if message.contains(&cause) { message } else { format!("{message}: {cause}") }
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_cause_is_said_once() {
        let error =
            anyhow::anyhow!("disk full").context("writing a: disk full").context("no start");
        assert_eq!(describe(&error), "no start: writing a: disk full");
    }
}
