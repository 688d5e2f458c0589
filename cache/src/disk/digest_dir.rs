//! A directory whose files are named by a digest.

use std::{
    ffi::OsStr,
    fs::{self, File, Metadata},
    path::{Path, PathBuf},
    time::SystemTime,
};

use crate::{Digest, Error, error::DiskResult};

/// The name of each file is its key in hex, followed by `suffix`.
pub(crate) struct DigestDir {
    pub(super) root: PathBuf,
    pub(super) suffix: &'static str,
}

impl DigestDir {
    pub(crate) fn path(&self, key: &Digest) -> PathBuf {
        // This runs on every cache hit, so it allocates only once.
        let mut path = PathBuf::with_capacity(self.root.as_os_str().len() + 80);
        path.extend([&*self.root, Path::new(key.digits().as_str())]);
        path.as_mut_os_string().push(self.suffix);
        path
    }

    pub(crate) fn metadata(&self, key: &Digest) -> Result<Option<Metadata>, Error> {
        let path = self.path(key);
        fs::metadata(&path).if_present("examine", &path)
    }

    /// When a file was last added, replaced or removed.
    pub(crate) fn modified(&self) -> Option<SystemTime> {
        fs::metadata(&self.root).and_then(|dir| dir.modified()).ok()
    }

    /// The key of every file. Files with other names were put there by someone else, and are
    /// ignored.
    pub(crate) fn keys(&self) -> Result<Vec<Digest>, Error> {
        let key_of = |name: &OsStr| {
            let stem = name.to_str()?.strip_suffix(self.suffix)?;
            stem.parse().ok().filter(|key: &Digest| key.digits().as_str() == stem)
        };
        let mut keys = Vec::new();
        for entry in fs::read_dir(&self.root).if_present("list", &self.root)?.into_iter().flatten()
        {
            keys.extend(key_of(&entry.context("list", &self.root)?.file_name()));
        }
        Ok(keys)
    }

    /// Returns whether the file was there.
    pub(crate) fn remove(&self, key: &Digest) -> Result<bool, Error> {
        let path = self.path(key);
        Ok(fs::remove_file(&path).if_present("remove", &path)?.is_some())
    }

    pub(crate) fn sync(&self) -> Result<(), Error> {
        sync_dir(&self.root)
    }
}

pub(super) fn sync_dir(dir: &Path) -> Result<(), Error> {
    File::open(dir).and_then(|dir| dir.sync_all()).context("sync", dir)
}
