//! The error type of this crate.

use std::{
    io,
    path::{Path, PathBuf},
    time::Duration,
};

/// Why the store refused a module, or could not do its work.
///
/// The message is complete, so it includes the text of any [`source`](std::error::Error::source).
/// The source is an error from the operating system or from the caller's reader, and never a
/// parser's, which could quote a file.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The bytes are neither a valid module nor a valid component.
    #[error("not valid WebAssembly: {reason} (near byte {offset})")]
    #[non_exhaustive]
    Invalid {
        /// What is wrong.
        reason: String,
        /// The approximate position in the module, in bytes.
        offset: u64,
    },
    /// The module is over [`Limits::max_module_size`](crate::Limits).
    #[error("the module is larger than the limit of {limit} bytes")]
    #[non_exhaustive]
    TooLarge {
        /// The limit, in bytes.
        limit: u64,
    },
    /// A section or a function, which has to be in memory to be validated, is over the limit.
    #[error("{part} of the module is larger than the limit of {limit} bytes")]
    #[non_exhaustive]
    PartTooLarge {
        /// The kind of part.
        part: &'static str,
        /// The limit, in bytes.
        limit: u64,
    },
    /// Eviction cannot make enough room.
    #[error(
        "a module of {needed} bytes does not fit in a cache of {limit} bytes, \
         where {kept} bytes are pinned, held for plugins or were used in the last minute"
    )]
    #[non_exhaustive]
    Full {
        /// The size of the new module.
        needed: u64,
        /// The bytes that may not be evicted.
        kept: u64,
        /// The size of the cache.
        limit: u64,
    },
    /// The holder of the cache's lock showed no progress for
    /// [`Limits::lock_timeout`](crate::Limits).
    #[error(
        "the cache's lock {} has been held for {timeout:?} by {}, which may be stopped; \
         resume or end that process",
        path.display(),
        holder.as_deref().unwrap_or("another process")
    )]
    #[non_exhaustive]
    Locked {
        /// The lock file.
        path: PathBuf,
        /// The process that has the lock and its host, if the lock file names them.
        holder: Option<String>,
        /// How long the holder showed no progress.
        timeout: Duration,
    },
    /// The caller's reader failed.
    #[error("cannot read the module: {0}")]
    Read(#[source] io::Error),
    /// The file system failed.
    #[error("cannot {action} {}: {cause}", path.display())]
    #[non_exhaustive]
    Disk {
        /// The operation, such as "read".
        action: &'static str,
        /// The file or directory.
        path: PathBuf,
        /// The error from the operating system.
        #[source]
        cause: io::Error,
    },
}

impl Error {
    /// Whether there is no room, in the cache or on its disk.
    pub fn is_full(&self) -> bool {
        match self {
            Self::Disk { cause, .. } => Self::means_no_room(cause),
            other => matches!(other, Self::Full { .. }),
        }
    }

    /// Whether a write failed on a full disk, a quota or a limit on the size of files.
    pub fn means_no_room(cause: &io::Error) -> bool {
        use io::ErrorKind::{FileTooLarge, QuotaExceeded, StorageFull};
        matches!(cause.kind(), StorageFull | QuotaExceeded | FileTooLarge)
    }

    /// Whether the directory may not be written at all, as opposed to being full.
    pub fn is_read_only(&self) -> bool {
        use io::ErrorKind::{PermissionDenied, ReadOnlyFilesystem};
        matches!(self, Self::Disk { cause, .. } if matches!(cause.kind(), PermissionDenied | ReadOnlyFilesystem))
    }
}

/// Names the step and the file in an I/O error.
pub(crate) trait DiskResult<T>: Sized {
    fn context(self, action: &'static str, path: &Path) -> Result<T, Error>;

    /// Like `context`, but a missing file gives `None`, since another process may have removed it.
    fn if_present(self, action: &'static str, path: &Path) -> Result<Option<T>, Error> {
        match self.context(action, path) {
            Err(Error::Disk { cause, .. }) if cause.kind() == io::ErrorKind::NotFound => Ok(None),
            other => other.map(Some),
        }
    }
}

impl<T> DiskResult<T> for io::Result<T> {
    fn context(self, action: &'static str, path: &Path) -> Result<T, Error> {
        self.map_err(|cause| Error::Disk { action, path: path.to_owned(), cause })
    }
}
