//! Tells whether a file has changed, without reading it.

use std::{fs::Metadata, os::unix::fs::MetadataExt};

/// The parts of a file's metadata that change whenever the file is written or replaced, even if its
/// mtime is set back afterwards.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct FileStat {
    inode: u64,
    pub(crate) size: u64,
    modified: (i64, i64),
    changed: (i64, i64),
}

impl From<&Metadata> for FileStat {
    fn from(metadata: &Metadata) -> Self {
        Self {
            inode: metadata.ino(),
            size: metadata.len(),
            modified: (metadata.mtime(), metadata.mtime_nsec()),
            changed: (metadata.ctime(), metadata.ctime_nsec()),
        }
    }
}
