//! Locks that let one process download a module while the others wait.

use std::{
    fs::{self, File, TryLockError},
    os::unix::fs::MetadataExt,
    path::PathBuf,
    sync::Once,
    time::SystemTime,
};

use super::Store;
use crate::{Digest, Error, disk::lease, error::DiskResult};

/// An exclusive lock on one download, among all processes. The lock ends when it is released or
/// dropped, or when its process dies.
#[derive(Debug)]
pub struct DownloadLock {
    locked: File,
    path: PathBuf,
    released: Once,
}

impl Store {
    /// Locks `key`, so that others can wait for a download instead of repeating it. Returns `None`
    /// if the key is already locked. Commits are safe without this lock.
    pub fn try_lock_download(&self, key: &Digest) -> Result<Option<DownloadLock>, Error> {
        let path = self.paths.download_locks.path(key);
        loop {
            let file = self.paths.open_marker_in(&self.paths.download_locks, key)?;
            match file.try_lock() {
                Ok(()) => {}
                Err(TryLockError::WouldBlock) => return Ok(None),
                Err(TryLockError::Error(cause)) => return Err(cause).context("lock", &path),
            }
            // The last holder may have unlinked this file after we opened it.
            let locked = file.metadata().context("examine", &path)?.ino();
            if self.paths.download_locks.metadata(key)?.is_some_and(|named| named.ino() == locked) {
                return Ok(Some(DownloadLock { locked: file, path, released: Once::new() }));
            }
        }
    }

    /// When the holder of `key` last called [`DownloadLock::heartbeat`], if it has.
    pub fn last_heartbeat(&self, key: &Digest) -> Option<SystemTime> {
        lease::touched_at(&self.paths.download_locks.metadata(key).ok()??)
    }
}

impl DownloadLock {
    /// Sends a heartbeat, which shows waiting pulls that the download is making progress.
    pub fn heartbeat(&self) {
        // Ignore errors: without this heartbeat, waiting pulls just time out earlier.
        let _ = self.locked.set_len(1);
    }

    /// Releases the lock now, even if other references to this value remain.
    pub fn release(&self) {
        // A sweep removes the file if this fails.
        self.released.call_once(|| drop(fs::remove_file(&self.path)));
    }
}

impl Drop for DownloadLock {
    fn drop(&mut self) {
        self.release();
    }
}
