//! The error type of this crate.

use std::{fmt::Display, io, path::PathBuf};

/// Why credentials could not be loaded.
///
/// The message is complete, so it includes the text of any [`source`](std::error::Error::source).
/// Neither ever quotes a secret, a file or the output of a program.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A file could not be read.
    #[error("cannot read {}: {cause}", path.display())]
    #[non_exhaustive]
    Read {
        /// The file.
        path: PathBuf,
        /// The error from the operating system.
        #[source]
        cause: io::Error,
    },
    /// A file or a text cannot be parsed.
    #[error("{what} {problem}")]
    #[non_exhaustive]
    Malformed {
        /// The file, or the kind of text.
        what: String,
        /// What is wrong with the text.
        problem: String,
        /// The redacted message of the underlying error, if there was one.
        #[source]
        cause: Option<Box<dyn std::error::Error + Send + Sync>>,
    },
    /// A credential helper or a provider plugin failed.
    #[error("{what} {problem}")]
    #[non_exhaustive]
    Program {
        /// The helper or the plugin.
        what: String,
        /// What went wrong.
        problem: String,
        /// The redacted message of the underlying error, if there was one.
        #[source]
        cause: Option<Box<dyn std::error::Error + Send + Sync>>,
    },
    /// There is no such Secret.
    #[error("the Secret {name:?} is missing from {sources}")]
    #[non_exhaustive]
    Missing {
        /// The name of the Secret.
        name: String,
        /// The sources that were searched.
        sources: String,
    },
    /// The Secret exists, but lacks a key.
    #[error("the Secret {name:?} has no key {key:?}")]
    #[non_exhaustive]
    MissingKey {
        /// The name of the Secret.
        name: String,
        /// The key.
        key: String,
    },
    /// The API server has not listed its Secrets yet, so the Secret may or may not exist.
    #[error("the Secrets have not been synced yet: {cause}")]
    #[non_exhaustive]
    NotSynced {
        /// Why the list has not arrived.
        cause: String,
    },
}

impl Error {
    pub(crate) fn malformed(what: impl Display, problem: impl Into<Problem>) -> Self {
        let Problem { text, cause } = problem.into();
        Self::Malformed { what: what.to_string(), problem: text, cause: cause.map(Into::into) }
    }

    pub(crate) fn program(what: impl Display, Problem { text, cause }: Problem) -> Self {
        Self::Program { what: what.to_string(), problem: text, cause: cause.map(Into::into) }
    }
}

/// What is wrong with a file, a key of a Secret or a program. It becomes an [`Error`] once the
/// caller adds the name of that thing.
#[derive(Debug, Clone, Hash)]
pub(crate) struct Problem {
    /// The rest of a sentence that starts with the name, such as "is not UTF-8".
    pub(crate) text: String,
    cause: Option<String>,
}

impl Problem {
    /// The message of `cause` must be safe to show. Only that message is kept, because a parser's
    /// error may carry its input in other fields.
    pub(crate) fn with_cause(text: &str, cause: impl Display) -> Self {
        Self { text: format!("{text}: {cause}"), cause: Some(cause.to_string()) }
    }
}

impl<T: Into<String>> From<T> for Problem {
    fn from(text: T) -> Self {
        Self { text: text.into(), cause: None }
    }
}
