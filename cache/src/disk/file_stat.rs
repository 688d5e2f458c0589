//! Tells whether a file has changed, without reading it.

use std::{fs::Metadata, os::unix::fs::MetadataExt, path::Path};

/// The parts of a file's metadata that change whenever the file is written or replaced, even if its
/// mtime is set back afterwards.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct FileStat {
    inode: u64,
    pub(crate) size: u64,
    modified: (i64, i64),
    changed: (i64, i64),
}

impl FileStat {
    /// Answers from the kernel's memory, and gives `None` where it would have to wait for a disk.
    #[cfg(target_os = "linux")]
    pub(crate) fn at_hand(path: &Path) -> Option<Self> {
        use rustix::fs::{AtFlags, CWD, Mode, OFlags, ResolveFlags, StatxFlags, openat2, statx};
        let flags = OFlags::PATH | OFlags::CLOEXEC;
        let file = openat2(CWD, path, flags, Mode::empty(), ResolveFlags::CACHED).ok()?;
        let flags = AtFlags::EMPTY_PATH | AtFlags::STATX_DONT_SYNC;
        let found = statx(file, c"", flags, StatxFlags::BASIC_STATS).ok()?;
        Some(Self {
            inode: found.stx_ino,
            size: found.stx_size,
            modified: (found.stx_mtime.tv_sec, found.stx_mtime.tv_nsec.into()),
            changed: (found.stx_ctime.tv_sec, found.stx_ctime.tv_nsec.into()),
        })
    }

    #[cfg(not(target_os = "linux"))]
    pub(crate) fn at_hand(_: &Path) -> Option<Self> {
        None
    }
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
