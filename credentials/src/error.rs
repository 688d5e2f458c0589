//! The error type of this crate.

use std::{io, path::PathBuf};

/// Why credentials could not be loaded.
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
    },
    /// A credential helper or a provider plugin failed.
    #[error("{what} {problem}")]
    #[non_exhaustive]
    Program {
        /// The helper or the plugin.
        what: String,
        /// What went wrong.
        problem: String,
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
    /// The API server has not listed its Secrets yet, so the Secret may or may not exist.
    #[error("the Secrets have not been synced yet: {cause}")]
    #[non_exhaustive]
    NotSynced {
        /// Why the list has not arrived.
        cause: String,
    },
}
