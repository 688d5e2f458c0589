//! Merges all holds into one map. There may be thousands, so only changed files are read again.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use super::{Store, hold::HoldKind};
use crate::{Digest, Error, disk::file_stat::FileStat};

pub(crate) type Holds = Arc<HashMap<Digest, HoldKind>>;

#[derive(Default)]
pub(crate) struct HoldIndex {
    files: HashMap<Digest, (FileStat, Vec<(Digest, HoldKind)>)>,
    merged: Holds,
    /// The directory's mtime when the files were read. It is `None` if the mtime was so recent that
    /// another change might not alter it.
    directory_modified: Option<SystemTime>,
}

impl Store {
    /// Includes every hold that was written before the call, and possibly some that have since
    /// expired.
    pub(crate) fn holds(&self) -> Result<Holds, Error> {
        let mut index = self.metadata_cache.holds.lock();
        if index.directory_modified.is_none_or(|known| self.paths.holds.modified() != Some(known)) {
            self.refresh_holds(&mut index)?;
        }
        Ok(index.merged.clone())
    }

    /// Like `holds`, but checks every file, and so leaves out expired holds.
    pub(crate) fn unexpired_holds(&self) -> Result<Holds, Error> {
        let mut index = self.metadata_cache.holds.lock();
        self.refresh_holds(&mut index)?;
        Ok(index.merged.clone())
    }

    fn refresh_holds(&self, index: &mut HoldIndex) -> Result<(), Error> {
        let directory = &self.paths.holds;
        index.directory_modified = None;
        let stable_mtime =
            directory.modified().filter(|modified| is_older_than_clock_tick(*modified));
        let mut owners: HashSet<Digest> = index.files.keys().copied().collect();
        // A listing can miss a file that is being replaced, so a changing directory is listed again.
        for _ in 0..3 {
            owners.extend(directory.keys()?);
            if stable_mtime.is_some() && directory.modified() == stable_mtime {
                break;
            }
        }
        let mut changes = Vec::new();
        for owner in owners {
            let stat = directory.metadata(&owner)?.filter(|file| !self.is_expired(&owner, file));
            let stat = stat.as_ref().map(FileStat::from);
            if stat != index.files.get(&owner).map(|(known, _)| *known) {
                changes.push((owner, stat, self.read_hold(&owner)?));
            }
        }
        if !changes.is_empty() {
            for (owner, stat, lines) in changes {
                match stat {
                    Some(stat) => index.files.insert(owner, (stat, lines)),
                    None => index.files.remove(&owner),
                };
            }
            let mut merged = HashMap::new();
            for &(digest, held) in index.files.values().flat_map(|(_, lines)| lines) {
                merged.entry(digest).and_modify(|kind| *kind = held.min(*kind)).or_insert(held);
            }
            index.merged = Arc::new(merged);
        }
        index.directory_modified = stable_mtime;
        Ok(())
    }
}

/// Two changes within one tick of the file system's clock get the same mtime.
fn is_older_than_clock_tick(modified: SystemTime) -> bool {
    let has_fraction =
        modified.duration_since(UNIX_EPOCH).is_ok_and(|time| time.subsec_nanos() > 0);
    let tick = Duration::from_millis(if has_fraction { 50 } else { 2000 });
    modified.elapsed().is_ok_and(|age| age > tick)
}
