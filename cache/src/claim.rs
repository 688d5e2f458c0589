use std::{
    fs::{self, File, TryLockError},
    os::unix::fs::MetadataExt,
    path::PathBuf,
};

use crate::{Digest, Error, Store, error::DiskResult};

/// The sole right, among all processes, to work on something. It ends when
/// dropped, or when its process dies.
#[derive(Debug)]
pub struct Claim {
    _locked: File,
    path: PathBuf,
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
                return Ok(Some(Claim { _locked: file, path }));
            }
        }
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        // A sweep removes the file if this fails.
        let _ = fs::remove_file(&self.path);
    }
}
