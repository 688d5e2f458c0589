//! Searches the records for a digest.

use std::collections::HashSet;

use super::Store;
use crate::{
    Digest, DigestPrefix, Error,
    disk::{
        digest_dir::DigestDir,
        record::{Entry, Record},
    },
};

impl Store {
    /// The cached modules whose digest starts with `prefix`. A module also matches by the digest of
    /// its index or manifest, even if the tag has since moved. This reads all records.
    pub fn find(&self, prefix: &DigestPrefix) -> Result<Vec<Digest>, Error> {
        let mut named = HashSet::new();
        self.visit_entries(&self.record_dirs(), |entry| {
            if entry.digests().any(|digest| prefix.matches(&digest)) {
                named.insert(entry.module);
            }
        })?;
        let mut modules = self.paths.modules.keys()?;
        modules.retain(|module| prefix.matches(module) || named.contains(module));
        Ok(modules)
    }

    /// The entries of a module whose file was lost or damaged. A module that was evicted or removed
    /// has none.
    pub fn entries_of_lost(&self, module: &Digest) -> Result<Vec<Entry>, Error> {
        // A lost module still has a lease, a pending marker or a hold. Checking those first means
        // that an unknown digest costs no reading of records. An evicted module may still be in a
        // hold, but its records are gone.
        if self.paths.leases.metadata(module)?.is_none()
            && self.paths.pending.metadata(module)?.is_none()
            && !self.holds()?.contains_key(module)
        {
            return Ok(Vec::new());
        }
        let records = &self.paths.records;
        let entries =
            records.keys()?.into_iter().filter_map(|key| Entry::read(&records.path(&key)));
        Ok(entries.filter(|entry| entry.module == *module).collect())
    }

    /// Every entry that leads to a module, including those whose name now points at another module.
    /// This reads all records. An unreadable record is an error only if no entry is found.
    pub fn origins(&self, module: &Digest) -> Result<Vec<Entry>, Error> {
        let (mut entries, mut failure) = (Vec::new(), None);
        for dir in self.record_dirs() {
            for key in dir.keys()? {
                match Record::load(&dir.path(&key)) {
                    Ok(stored) => entries.extend(
                        stored.valid().filter(|record| record.module == *module).map(Entry::from),
                    ),
                    Err(error) => failure = Some(error),
                }
            }
        }
        failure.filter(|_| entries.is_empty()).map_or(Ok(entries), Err)
    }

    /// Calls `visit` with every entry in `dirs`. An unreadable record is an error, since it might
    /// be the one that the caller is looking for.
    pub(crate) fn visit_entries(
        &self,
        dirs: &[&DigestDir],
        mut visit: impl FnMut(Entry),
    ) -> Result<(), Error> {
        for dir in dirs {
            for key in dir.keys()? {
                if let Some(record) = Record::load(&dir.path(&key))?.valid() {
                    visit(record.into());
                }
            }
        }
        Ok(())
    }

    pub(crate) fn record_dirs(&self) -> [&DigestDir; 2] {
        [&self.paths.records, &self.paths.aliases]
    }
}
