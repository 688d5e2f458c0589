//! Files on their way in. Each is locked by its writer, so an unlocked one is a leftover.

use std::{
    fs::{self, File, Permissions, TryLockError},
    os::unix::fs::PermissionsExt,
    path::Path,
};

use tempfile::NamedTempFile;

use crate::{
    Error,
    error::DiskResult,
    layout::{Layout, files_in},
    lease,
};

pub(crate) fn create(layout: &Layout) -> Result<NamedTempFile, Error> {
    layout.create()?;
    let file = loop {
        let file = NamedTempFile::new_in(&layout.temp).doing("create a file in", &layout.temp)?;
        match file.as_file().try_lock() {
            Ok(()) => break file,
            // Another process has taken it for a leftover, and may be stopped.
            Err(TryLockError::WouldBlock) => {}
            Err(TryLockError::Error(cause)) => return Err(cause).doing("lock", file.path()),
        }
    };
    // The proxy often runs as another user.
    file.as_file().set_permissions(Permissions::from_mode(0o444)).doing("protect", file.path())?;
    Ok(file)
}

/// Removes a file that the caller has found to be unwanted. Returns whether it did.
///
/// Others protect a file without any lock, and then check that it is there. So the file is moved
/// away first, and put back if it `is_wanted` by then. Either they find it gone, or it stays.
pub(crate) fn remove_unless(
    layout: &Layout,
    path: &Path,
    is_wanted: impl FnOnce() -> Result<bool, Error>,
) -> Result<bool, Error> {
    let _not_a_leftover = File::open(path).inspect(|file| drop(file.try_lock()));
    let moved = layout.temp.join(path.file_name().unwrap_or_default());
    // Moving can fail on a full volume.
    let is_moved = fs::rename(path, &moved).is_ok();
    match is_wanted() {
        Ok(false) if is_moved => fs::remove_file(&moved).if_present("remove", &moved).map(|_| true),
        Ok(false) => Ok(fs::remove_file(path).if_present("remove", path)?.is_some()),
        wanted => {
            if is_moved {
                fs::rename(&moved, path).doing("restore", path)?;
            }
            wanted.map(|_| false)
        }
    }
}

/// Removes what killed processes left behind.
pub(crate) fn remove_leftovers(layout: &Layout) -> Result<(), Error> {
    for path in files_in(&layout.temp)? {
        if File::open(&path).is_ok_and(|file| is_leftover(&file)) {
            fs::remove_file(&path).if_present("remove", &path)?;
        }
    }
    Ok(())
}

fn is_leftover(file: &File) -> bool {
    // A new, empty file may be one that its writer is just about to lock.
    let settled = file.metadata().is_ok_and(|found| {
        found.is_file() && (found.len() > 0 || !found.modified().is_ok_and(lease::is_live))
    });
    settled && file.try_lock().is_ok()
}
