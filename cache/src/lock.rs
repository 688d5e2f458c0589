//! The lock that orders commits and removals. Hits and downloads never take it.

use std::{fs::File, path::Path};

use crate::{
    Error, Store,
    error::DiskResult,
    layout::{open_marker, read_number, write_number},
};

pub(crate) struct StoreLock<'a> {
    file: File,
    path: &'a Path,
}

impl Store {
    pub(crate) fn lock(&self) -> Result<StoreLock<'_>, Error> {
        self.layout.create()?;
        let path = &self.layout.lock;
        let file = open_marker(path)?;
        file.lock().doing("lock", path)?;
        Ok(StoreLock { file, path })
    }
}

/// The lock file also holds an upper bound on the bytes of all modules, which
/// spares a commit from listing them while the cache has room.
impl StoreLock<'_> {
    pub(crate) fn tally(&self) -> Option<u64> {
        read_number(&self.file)
    }

    pub(crate) fn set_tally(&self, bytes: u64) -> Result<(), Error> {
        write_number(&self.file, bytes).doing("write", self.path)
    }
}
