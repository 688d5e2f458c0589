//! Files on their way in. Each is locked by its writer, so an unlocked one is a leftover.

use std::{
    fs::{self, File, Permissions},
    io::{self, Write},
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
    let file = NamedTempFile::new_in(&layout.temp).doing("create a file in", &layout.temp)?;
    file.as_file().lock().doing("lock", file.path())?;
    // The proxy often runs as another user.
    file.as_file().set_permissions(Permissions::from_mode(0o444)).doing("protect", file.path())?;
    Ok(file)
}

/// A file that holds `contents` durably.
pub(crate) fn write(
    layout: &Layout,
    contents: io::Result<Vec<u8>>,
) -> Result<NamedTempFile, Error> {
    let file = create(layout)?;
    contents
        .and_then(|contents| file.as_file().write_all(&contents))
        .and_then(|()| file.as_file().sync_all())
        .doing("write", file.path())?;
    Ok(file)
}

pub(crate) fn rename(file: NamedTempFile, to: &Path) -> Result<File, Error> {
    file.persist(to).map_err(|failed| failed.error).doing("commit", to)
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
