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
        /// The system's answer.
        cause: io::Error,
    },
    /// The text is not what it should be.
    #[error("{what} {problem}")]
    #[non_exhaustive]
    Malformed {
        /// The file, or the kind of text.
        what: String,
        /// What is wrong with it.
        problem: String,
    },
}
