//! All holds together. There may be thousands, so only those that changed are read again.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use crate::{
    Digest, Error, Store,
    hold::{Held, is_lapsed},
    stamp::Stamp,
};

pub(crate) type Holds = Arc<HashMap<Digest, Held>>;

#[derive(Default)]
pub(crate) struct HoldIndex {
    files: HashMap<Digest, (Stamp, Vec<(Digest, Held)>)>,
    merged: Holds,
    /// The directory's mtime when the files were read, if any later change must alter it.
    directory_modified: Option<SystemTime>,
}

impl Store {
    /// Has every hold that was written before the call. It may have some that have since lapsed.
    pub(crate) fn holds(&self) -> Result<Holds, Error> {
        let mut index = self.memory.holds.lock();
        if index.directory_modified.is_none_or(|it| self.layout.holds.modified() != Some(it)) {
            self.refresh(&mut index)?;
        }
        Ok(index.merged.clone())
    }

    /// Looks at each file, and so leaves out what has lapsed.
    pub(crate) fn live_holds(&self) -> Result<Holds, Error> {
        let mut index = self.memory.holds.lock();
        self.refresh(&mut index)?;
        Ok(index.merged.clone())
    }

    fn refresh(&self, index: &mut HoldIndex) -> Result<(), Error> {
        let directory = &self.layout.holds;
        index.directory_modified = None;
        let settled = directory.modified().filter(|modified| is_settled(*modified));
        let mut owners: HashSet<Digest> = index.files.keys().copied().collect();
        // A listing can miss a file that is being replaced, so a changing directory is listed again.
        for _ in 0..3 {
            owners.extend(directory.keys()?);
            if settled.is_some() && directory.modified() == settled {
                break;
            }
        }
        let mut changes = Vec::new();
        for owner in owners {
            let stamp = directory.metadata(&owner)?.filter(|it| !is_lapsed(it));
            let stamp = stamp.as_ref().map(Stamp::from);
            if stamp != index.files.get(&owner).map(|(known, _)| *known) {
                changes.push((owner, stamp, self.read_hold(&owner)?));
            }
        }
        if !changes.is_empty() {
            for (owner, stamp, lines) in changes {
                match stamp {
                    Some(stamp) => index.files.insert(owner, (stamp, lines)),
                    None => index.files.remove(&owner),
                };
            }
            let mut merged = HashMap::new();
            for &(digest, held) in index.files.values().flat_map(|(_, lines)| lines) {
                merged.entry(digest).and_modify(|it| *it = held.min(*it)).or_insert(held);
            }
            index.merged = Arc::new(merged);
        }
        index.directory_modified = settled;
        Ok(())
    }
}

/// Two changes within one tick of the file system's clock get the same mtime.
fn is_settled(modified: SystemTime) -> bool {
    let has_fraction = modified.duration_since(UNIX_EPOCH).is_ok_and(|it| it.subsec_nanos() > 0);
    let tick = Duration::from_millis(if has_fraction { 50 } else { 2000 });
    modified.elapsed().is_ok_and(|age| age > tick)
}
