//! Looking after a store: pins, removal, sweeping and verification.

use std::{collections::HashSet, time::Duration};

use crate::{Digest, Entry, Error, Module, Store, lock::StoreLock, stamp::Stamp, temp};

/// What [`Store::verify`] found.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct Verification {
    /// Modules that match their digests.
    pub intact: Vec<Module>,
    /// Modules that did not. They are dropped, unless the directory is read-only.
    pub damaged: Vec<Module>,
    /// How many records could not be read, and are dropped likewise.
    pub damaged_records: usize,
}

impl Store {
    /// Keeps a module from eviction and expiry.
    pub fn pin(&self, module: &Module) -> Result<(), Error> {
        let _lock = self.lock()?;
        self.layout.marker(&self.layout.pins, &module.digest)?;
        self.layout.pins.sync()
    }

    /// Undoes [`pin`](Self::pin). Returns whether the module was pinned.
    pub fn unpin(&self, module: &Digest) -> Result<bool, Error> {
        self.layout.pins.remove(module)
    }

    /// Removes a module and its names, even if it is pinned or in use.
    pub fn remove(&self, module: &Digest) -> Result<(), Error> {
        self.remove_locked(&self.lock()?, module)
    }

    /// Removes one name, and its module if no other name points at it.
    /// Returns whether the module went too.
    pub fn forget(&self, entry: &Entry) -> Result<bool, Error> {
        let lock = self.lock()?;
        self.layout.records.remove(&entry.key)?;
        let shared = self.entries()?.any(|other| other.module == entry.module);
        if !shared {
            self.remove_locked(&lock, &entry.module)?;
        }
        Ok(!shared)
    }

    /// Applies the [`Limits`](crate::Limits), and clears what killed processes
    /// left behind. Returns the evicted modules. Call it now and then.
    pub fn sweep(&self) -> Result<Vec<Module>, Error> {
        self.sweep_locked(&self.lock()?, self.limits.expiry)
    }

    /// A [`sweep`](Self::sweep) that also evicts what was unused for `idle`,
    /// and drops records that lead nowhere. Pinned, held and leased modules stay.
    pub fn prune(&self, idle: Option<Duration>) -> Result<Vec<Module>, Error> {
        let lock = self.lock()?;
        let evicted = self.sweep_locked(&lock, idle.into_iter().chain(self.limits.expiry).min())?;
        let held: HashSet<Digest> = self.layout.modules.keys()?.into_iter().collect();
        self.remove_records(&lock, |entry| {
            entry.is_none_or(|entry| !held.contains(&entry.module))
        })?;
        for digest in self.layout.leases.keys()? {
            if !held.contains(&digest) {
                self.layout.leases.remove(&digest)?;
            }
        }
        Ok(evicted)
    }

    /// Hashes every module, reads every record, and drops what is damaged.
    pub fn verify(&self) -> Result<Verification, Error> {
        let mut found = Verification::default();
        let unless_read_only = |repair: Result<(), Error>| match repair {
            Err(error) if error.is_read_only() => Ok(()),
            other => other,
        };
        for digest in self.layout.modules.keys()? {
            let Some(metadata) = self.layout.modules.metadata(&digest)? else {
                continue;
            };
            let module = self.describe(&digest, metadata.len());
            if self.is_intact(&digest)? {
                found.intact.push(module);
            } else if module.path.exists() {
                unless_read_only(self.drop_damaged(&digest, Stamp::from(&metadata)))?;
                found.damaged.push(module);
            }
        }
        let records = &self.layout.records;
        let paths = records.keys()?.into_iter().map(|key| records.path(&key));
        found.damaged_records =
            paths.filter(|path| Entry::read(path).is_none() && path.exists()).count();
        if found.damaged_records > 0 {
            unless_read_only(
                self.lock().and_then(|lock| self.remove_records(&lock, |entry| entry.is_none())),
            )?;
        }
        Ok(found)
    }

    fn remove_locked(&self, lock: &StoreLock<'_>, module: &Digest) -> Result<(), Error> {
        self.remove_records(lock, |entry| entry.is_some_and(|entry| entry.module == *module))?;
        for shelf in [&self.layout.pins, &self.layout.modules, &self.layout.leases] {
            shelf.remove(module)?;
        }
        Ok(())
    }

    fn sweep_locked(
        &self,
        lock: &StoreLock<'_>,
        idle: Option<Duration>,
    ) -> Result<Vec<Module>, Error> {
        temp::remove_leftovers(&self.layout)?;
        for key in self.layout.claims.keys()? {
            // Releasing a dead process's claim removes its file.
            drop(self.try_claim(&key)?);
        }
        for owner in self.layout.holds.keys()? {
            if self.has_lapsed(&owner)? {
                self.layout.holds.remove(&owner)?;
            }
        }
        self.remove_unheld_copies_locked(lock)?;
        let modules = self.scan()?;
        self.trim_names(lock, modules.len())?;
        let evicted = self.evict(lock, modules, self.limits.max_cache_size, idle)?;
        lock.set_tally(evicted.remaining)?;
        Ok(evicted.modules)
    }
}
