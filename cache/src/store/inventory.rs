//! Lists the modules of a store. Nothing here writes, hashes or counts as a use.

use std::{cmp::Reverse, time::SystemTime};

use super::{Module, Store, scan::ModuleStatus};
use crate::{
    Digest, Error,
    disk::record::{Entry, Record},
};

/// A module, with all that the store knows about it.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Listing {
    /// The module.
    pub module: Module,
    /// The names that point at the module now.
    pub entries: Vec<Entry>,
    /// When the module was last used, to the second.
    pub last_used: SystemTime,
    /// Whether [`Store::pin`] keeps the module from eviction.
    pub pinned: bool,
    /// Whether a [`Store::hold`] lists the module, as required or as spare.
    pub held: bool,
}

/// The size of a store.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Usage {
    /// The number of modules.
    pub modules: u64,
    /// The total size of the modules.
    pub bytes: u64,
}

/// Iterates over the modules of a store, most recently used first. Each step blocks while it reads
/// one module's records.
pub struct Listings {
    store: Store,
    modules: std::vec::IntoIter<ModuleStatus>,
    /// Each record's module and key, sorted.
    records: Vec<(Digest, Digest)>,
    usage: Usage,
}

impl Listings {
    /// The size of all modules, including those that the iterator has already returned.
    pub fn usage(&self) -> Usage {
        self.usage
    }
}

impl Iterator for Listings {
    type Item = Listing;

    fn next(&mut self) -> Option<Listing> {
        let ModuleStatus { digest, size, last_used, pinned, held, .. } = self.modules.next()?;
        let first = self.records.partition_point(|(module, _)| *module < digest);
        let mut entries: Vec<_> = (self.records[first..].iter())
            .take_while(|(module, _)| *module == digest)
            .filter_map(|(_, key)| Entry::read(&self.store.paths.records.path(key)))
            .filter(|entry| entry.module == digest)
            .collect();
        entries.sort_by(|a, b| a.label.cmp(&b.label));
        let module = self.store.module_at(&digest, size);
        Some(Listing { module, entries, last_used, pinned, held: held.is_some() })
    }
}

impl Store {
    /// Every module, most recently used first.
    pub fn list(&self) -> Result<Vec<Listing>, Error> {
        Ok(self.listings()?.collect())
    }

    /// Like [`list`](Self::list), but returns an iterator, which keeps about 130 bytes in memory
    /// for each module.
    pub fn listings(&self) -> Result<Listings, Error> {
        let keys = self.paths.records.keys()?;
        let mut records = Vec::with_capacity(keys.len());
        records.extend(
            keys.into_iter().filter_map(|key| {
                Some((Record::read(&self.paths.records.path(&key))?.module, key))
            }),
        );
        records.sort_unstable();
        let mut modules = self.scan()?;
        modules.sort_unstable_by_key(|module| (Reverse(module.last_used), module.digest));
        let bytes = modules.iter().map(|module| module.size).sum();
        let usage = Usage { modules: modules.len() as u64, bytes };
        Ok(Listings { store: self.clone(), modules: modules.into_iter(), records, usage })
    }

    /// The number and the total size of the modules.
    pub fn usage(&self) -> Result<Usage, Error> {
        let mut usage = Usage::default();
        for digest in self.paths.modules.keys()? {
            if let Some(metadata) = self.paths.modules.metadata(&digest)? {
                usage.modules += 1;
                usage.bytes += metadata.len();
            }
        }
        Ok(usage)
    }
}
