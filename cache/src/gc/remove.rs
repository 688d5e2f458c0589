//! Removes a module or a name on request.

use crate::{
    Digest, Error,
    disk::{lease, record::Entry},
    store::{Store, lock::StoreLock},
};

impl Store {
    /// Removes a module and its names, even if it is pinned or in use.
    pub fn remove(&self, module: &Digest) -> Result<(), Error> {
        self.remove_records_if(|named| Ok(named == Some(module)))?;
        self.remove_files(&self.lock()?, module)
    }

    /// Removes one name, and its module if no other name points at the module. Returns whether the
    /// module was removed.
    pub fn forget(&self, entry: &Entry) -> Result<bool, Error> {
        let lock = self.lock()?;
        let (mut is_shared, mut visited) = (false, 0_u64);
        self.visit_entries(&[&self.paths.records], |other| {
            is_shared |= other.module == entry.module && other.key != entry.key;
            visited += 1;
            if visited.is_multiple_of(256) {
                lock.report_progress();
            }
        })?;
        self.paths.records.remove(&entry.key)?;
        if !is_shared {
            self.remove_files(&lock, &entry.module)?;
            drop(lock);
            let module = &entry.module;
            self.remove_records_if(|named| Ok(named == Some(module) && self.is_absent(module)?))?;
        }
        Ok(!is_shared)
    }

    fn remove_files(&self, lock: &StoreLock<'_>, module: &Digest) -> Result<(), Error> {
        lock.set_size(None);
        for dir in [&self.paths.pins, &self.paths.modules, &self.paths.leases] {
            dir.remove(module)?;
        }
        lease::clear_pending(&self.paths, module);
        Ok(())
    }
}
