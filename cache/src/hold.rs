//! Modules that a user of the store has in use. Unlike a pin, a hold has an owner, and lapses.

use std::{collections::HashSet, fs, time::Duration};

use crate::{Digest, Error, Store, error::DiskResult, lease, temp};

impl Store {
    /// Keeps `modules` from eviction and expiry in every process, in place of what `owner` held
    /// before. The hold outlives this process, and lapses unless it is renewed within a week.
    pub fn hold(&self, owner: &Digest, modules: &[Digest]) -> Result<(), Error> {
        let lines: String = modules.iter().map(|module| format!("{module}\n")).collect();
        let file = temp::write(&self.layout, Ok(lines.into()))?;
        let _lock = self.lock()?;
        temp::rename(file, &self.layout.holds.path(owner))?;
        self.layout.holds.sync()
    }

    /// Whether the hold of `owner` is missing, or an hour or more from the clock.
    pub fn is_hold_due(&self, owner: &Digest) -> bool {
        let file = self.layout.holds.metadata(owner).ok().flatten();
        file.and_then(|file| file.modified().ok()).is_none_or(|at| lease::distance(at) >= RENEWAL)
    }

    /// What the hold of `owner` lists.
    pub fn held_by(&self, owner: &Digest) -> Result<Vec<Digest>, Error> {
        let path = self.layout.holds.path(owner);
        let lines = fs::read(&path).if_present("read", &path)?.unwrap_or_default();
        Ok(String::from_utf8_lossy(&lines).lines().flat_map(str::parse).collect())
    }

    pub(crate) fn held(&self) -> Result<HashSet<Digest>, Error> {
        let mut held = HashSet::new();
        for owner in self.layout.holds.keys()? {
            if !self.has_lapsed(&owner)? {
                held.extend(self.held_by(&owner)?);
            }
        }
        Ok(held)
    }

    /// The owner may be a pod that was deleted long ago.
    pub(crate) fn has_lapsed(&self, owner: &Digest) -> Result<bool, Error> {
        let age = self
            .layout
            .holds
            .metadata(owner)?
            .and_then(|file| file.modified().ok()?.elapsed().ok());
        Ok(age.is_some_and(|age| age > LASTS))
    }
}

const RENEWAL: Duration = Duration::from_secs(3600);
const LASTS: Duration = Duration::from_secs(7 * 86_400);
