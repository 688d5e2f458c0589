use std::{
    fs::{self, File, TryLockError},
    os::unix::fs::MetadataExt,
    path::PathBuf,
    sync::Once,
    time::SystemTime,
};

use crate::{Digest, Error, Store, error::DiskResult, lease};

/// The sole right, among all processes, to work on something. It ends when
/// released or dropped, or when its process dies.
#[derive(Debug)]
pub struct Claim {
    locked: File,
    path: PathBuf,
    released: Once,
}

impl Store {
    /// Claims `key`, so that others can wait for a download instead of
    /// repeating it. `None` means that it is taken. Commits are safe without one.
    pub fn try_claim(&self, key: &Digest) -> Result<Option<Claim>, Error> {
        let path = self.layout.claims.path(key);
        loop {
            let file = self.layout.marker(&self.layout.claims, key)?;
            match file.try_lock() {
                Ok(()) => {}
                Err(TryLockError::WouldBlock) => return Ok(None),
                Err(TryLockError::Error(cause)) => return Err(cause).doing("lock", &path),
            }
            // The last holder may have unlinked this file after we opened it.
            let locked = file.metadata().doing("examine", &path)?.ino();
            if self.layout.claims.metadata(key)?.is_some_and(|named| named.ino() == locked) {
                return Ok(Some(Claim { locked: file, path, released: Once::new() }));
            }
        }
    }

    /// When the holder of `key` last called [`Claim::beat`], if it has.
    pub fn last_beat(&self, key: &Digest) -> Option<SystemTime> {
        lease::stamped(&self.layout.claims.metadata(key).ok()??)
    }
}

impl Claim {
    /// Shows those who wait that the work is moving.
    pub fn beat(&self) {
        // Without it they only lose patience sooner.
        let _ = self.locked.set_len(1);
    }

    /// Ends the claim now, even if it is shared.
    pub fn release(&self) {
        // A sweep removes the file if this fails.
        self.released.call_once(|| drop(fs::remove_file(&self.path)));
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        self.release();
    }
}
