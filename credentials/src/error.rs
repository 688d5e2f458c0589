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
    /// A credential helper or a provider plugin gave no answer.
    #[error("{what} {problem}")]
    #[non_exhaustive]
    Program {
        /// Which one.
        what: String,
        /// What went wrong.
        problem: String,
    },
    /// There is no such Secret.
    #[error("the Secret {name:?} is missing from {sources}")]
    #[non_exhaustive]
    Missing {
        /// Its name.
        name: String,
        /// Where it was looked for.
        sources: String,
    },
    /// Whether there is such a Secret is not known yet.
    #[error("the Secrets have not been synced yet: {cause}")]
    #[non_exhaustive]
    NotSynced {
        /// What holds the watch up.
        cause: String,
    },
}
