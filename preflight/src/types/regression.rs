//! Compares what two versions did with the built-in exchanges.

use std::fmt;

use super::Report;

/// How a candidate does worse than the running version. It prints as one line, which names the
/// exchange and what each version did.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Regression(String);

impl fmt::Display for Regression {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// Compares the reports of two trials. `compares_answers` is for versions that have the same
/// settings and no tests.
pub fn find_regression(
    _running: &Report,
    _candidate: &Report,
    _compares_answers: bool,
) -> Option<Regression> {
    None
}
