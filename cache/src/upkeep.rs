//! Looking after a store: pins, removal and verification.

use crate::{
    Digest, Entry, Error, Module, Store, lease,
    lock::StoreLock,
    record::{Record, Stored},
    stamp::Stamp,
};

/// What [`Store::verify`] found.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct Verification {
    /// Modules that match their digests.
    pub intact: Vec<Module>,
    /// Modules that did not. They are dropped, unless the directory is read-only.
    pub damaged: Vec<Module>,
    /// How many records made no sense, and are dropped likewise.
    pub damaged_records: usize,
    /// The error for each module or record that could not be read. These files stay.
    pub unreadable: Vec<String>,
}

impl Store {
    /// Keeps a module from eviction and expiry.
    pub fn pin(&self, module: &Module) -> Result<(), Error> {
        let keep = [module.digest];
        self.writer(&keep).retry(0, || self.layout.marker(&self.layout.pins, &module.digest))?;
        self.layout.pins.sync()
    }

    /// Undoes [`pin`](Self::pin). Returns whether the module was pinned.
    pub fn unpin(&self, module: &Digest) -> Result<bool, Error> {
        let was_pinned = self.layout.pins.remove(module)?;
        if was_pinned {
            // The module may now be the next to go.
            self.discard_eviction_queue();
        }
        Ok(was_pinned)
    }

    /// Removes a module and its names, even if it is pinned or in use.
    pub fn remove(&self, module: &Digest) -> Result<(), Error> {
        self.remove_records(|named| Ok(named == Some(module)))?;
        self.remove_files(&self.lock()?, module)
    }

    /// Removes one name, and its module if no other name points at it.
    /// Returns whether the module went too.
    pub fn forget(&self, entry: &Entry) -> Result<bool, Error> {
        let lock = self.lock()?;
        let (mut shared, mut seen) = (false, 0_u64);
        self.visit_entries(&[&self.layout.records], |other| {
            shared |= other.module == entry.module && other.key != entry.key;
            seen += 1;
            if seen.is_multiple_of(256) {
                lock.report_progress();
            }
        })?;
        self.layout.records.remove(&entry.key)?;
        if !shared {
            self.remove_files(&lock, &entry.module)?;
            drop(lock);
            let module = &entry.module;
            self.remove_records(|named| Ok(named == Some(module) && self.is_absent(module)?))?;
        }
        Ok(!shared)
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
            match self.hash_module(&digest) {
                Ok(None) => {}
                Ok(Some(actual)) if actual == digest => found.intact.push(module),
                Ok(Some(_)) => {
                    let stamp = Stamp::from(&metadata);
                    unless_read_only(
                        self.lock().and_then(|lock| self.drop_damaged(&lock, &digest, stamp)),
                    )?;
                    found.damaged.push(module);
                }
                Err(error) => found.unreadable.push(error.to_string()),
            }
        }
        for key in self.layout.records.keys()? {
            match Record::load(&self.layout.records.path(&key)) {
                Ok(Stored::Damaged) => found.damaged_records += 1,
                Ok(Stored::Valid(_) | Stored::Absent) => {}
                Err(error) => found.unreadable.push(error.to_string()),
            }
        }
        if found.damaged_records > 0 {
            unless_read_only(self.remove_records(|module| Ok(module.is_none())))?;
        }
        Ok(found)
    }

    fn remove_files(&self, lock: &StoreLock<'_>, module: &Digest) -> Result<(), Error> {
        lock.set_size(None);
        for shelf in [&self.layout.pins, &self.layout.modules, &self.layout.leases] {
            shelf.remove(module)?;
        }
        lease::clear_pending(&self.layout, module);
        Ok(())
    }
}
