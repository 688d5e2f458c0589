//! A directory that is recreated, with its owner and mode, if someone deletes it while the sidecar
//! runs.

use std::{
    fs::{self, DirBuilder, Permissions},
    io,
    os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt, chown},
    path::{Path, PathBuf},
};

use parking_lot::Mutex;

pub(crate) struct Directory {
    path: PathBuf,
    /// The mode to create the directory with if it has never existed. The umask applies.
    first_mode: u32,
    seen: Mutex<Seen>,
}

#[derive(Default)]
struct Seen {
    /// The directory's mode, user and group when it last existed.
    access: Option<(u32, u32, u32)>,
    restorations: u64,
}

impl Directory {
    pub(crate) fn new(path: PathBuf, first_mode: u32) -> Self {
        Self { path, first_mode, seen: Mutex::default() }
    }

    pub(crate) fn path(&self) -> &Path {
        &self.path
    }

    /// Creates the directory unless it exists. Returns how often it has been restored.
    pub(crate) fn ensure(&self) -> io::Result<u64> {
        let mut seen = self.seen.lock();
        if !self.path.try_exists()? {
            self.path.parent().map(fs::create_dir_all).transpose()?;
            let mode = seen.access.map_or(self.first_mode, |_| 0o700);
            DirBuilder::new().recursive(true).mode(mode).create(&self.path)?;
            if let Some((mode, user, group)) = seen.access {
                // Only root may change the user, but the owner may choose among its own groups.
                let _ = chown(&self.path, Some(user), Some(group))
                    .or_else(|_| chown(&self.path, None, Some(group)));
                fs::set_permissions(&self.path, Permissions::from_mode(mode))?;
                seen.restorations += 1;
                let dir = &*self.path.to_string_lossy();
                tracing::warn!(dir, "a directory was deleted, and is being restored");
            }
        }
        let found = fs::metadata(&self.path)?;
        seen.access = Some((found.mode(), found.uid(), found.gid()));
        Ok(seen.restorations)
    }
}
