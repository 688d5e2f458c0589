//! Files in `tmp/`, which are being written or removed.
//!
//! A process locks each file that it works on, so an unlocked file was left over by a killed
//! process.

use std::{
    fs::{self, File, Permissions, TryLockError},
    os::unix::fs::PermissionsExt,
    path::Path,
};

use tempfile::NamedTempFile;

use super::{
    lease,
    paths::{Paths, files_in},
};
use crate::{Error, error::DiskResult};

pub(crate) fn create(paths: &Paths) -> Result<NamedTempFile, Error> {
    paths.create()?;
    let file = loop {
        let file = NamedTempFile::new_in(&paths.temp).context("create a file in", &paths.temp)?;
        match file.as_file().try_lock() {
            Ok(()) => break file,
            // Another process is removing the file as a leftover, and may be stopped. Make a new
            // file.
            Err(TryLockError::WouldBlock) => {}
            Err(TryLockError::Error(cause)) => return Err(cause).context("lock", file.path()),
        }
    };
    // The proxy often runs as another user.
    file.as_file()
        .set_permissions(Permissions::from_mode(0o444))
        .context("protect", file.path())?;
    Ok(file)
}

/// Removes a file that the caller has found to be unwanted. Returns whether it did.
///
/// Other processes protect or replace files without taking any lock. So the file is first moved
/// into `tmp/`, and is put back if `is_wanted` then says so. A process that protects the file and
/// then looks for it either finds it gone, or can rely on it to stay.
pub(crate) fn remove_unless(
    paths: &Paths,
    path: &Path,
    is_wanted: impl FnOnce(&Path) -> Result<bool, Error>,
) -> Result<bool, Error> {
    // The lock keeps the moved file from being taken for a leftover.
    let _locked = File::open(path).inspect(|file| drop(file.try_lock()));
    let moved = paths.temp.join(path.file_name().unwrap_or_default());
    // Moving can fail on a full volume.
    let is_moved = fs::rename(path, &moved).is_ok();
    let current = if is_moved { &moved } else { path };
    let wanted = is_wanted(current);
    if matches!(wanted, Ok(false)) {
        return Ok(fs::remove_file(current).if_present("remove", current)?.is_some() || is_moved);
    }
    // If a newer file has taken the place, the moved file stays in `tmp/` as a leftover.
    if is_moved && !path.exists() {
        fs::rename(&moved, path).context("restore", path)?;
    }
    wanted.map(|_| false)
}

/// Removes what killed processes left behind.
pub(crate) fn remove_leftovers(paths: &Paths) -> Result<(), Error> {
    for path in files_in(&paths.temp)? {
        if File::open(&path).is_ok_and(|file| is_leftover(&file)) {
            fs::remove_file(&path).if_present("remove", &path)?;
        }
    }
    Ok(())
}

fn is_leftover(file: &File) -> bool {
    // A new, empty file may be one that its writer is just about to lock.
    let may_be_abandoned = file.metadata().is_ok_and(|metadata| {
        metadata.is_file()
            && (metadata.len() > 0 || !metadata.modified().is_ok_and(lease::is_recent))
    });
    may_be_abandoned && file.try_lock().is_ok()
}
