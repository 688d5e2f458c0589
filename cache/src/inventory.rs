//! What the store holds. Nothing here writes, hashes or counts as a use.

use std::{cmp::Reverse, time::SystemTime};

use crate::{Digest, Entry, Error, Module, Store, record::Record, scan::Scanned};

/// A module, with all that the store knows about it.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Listing {
    /// The module.
    pub module: Module,
    /// The names that point at it now.
    pub entries: Vec<Entry>,
    /// When it was last handed out, to the second.
    pub last_used: SystemTime,
    /// Whether it is kept from eviction by [`Store::pin`].
    pub pinned: bool,
    /// Whether it is listed by a [`Store::hold`], as required or as spare.
    pub held: bool,
}

/// The size of a store.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Usage {
    /// How many modules it holds.
    pub modules: u64,
    /// Their bytes together.
    pub bytes: u64,
}

/// The modules of a store, most recently used first. Each step reads one module's records, and so
/// blocks.
pub struct Listings {
    store: Store,
    modules: std::vec::IntoIter<Scanned>,
    /// Each record's module and key, sorted.
    records: Vec<(Digest, Digest)>,
    usage: Usage,
}

impl Listings {
    /// The size of all the modules, including those that it has already given.
    pub fn usage(&self) -> Usage {
        self.usage
    }
}

impl Iterator for Listings {
    type Item = Listing;

    fn next(&mut self) -> Option<Listing> {
        let Scanned { digest, size, last_used, pinned, held, .. } = self.modules.next()?;
        let first = self.records.partition_point(|(module, _)| *module < digest);
        let mut entries: Vec<_> = (self.records[first..].iter())
            .take_while(|(module, _)| *module == digest)
            .filter_map(|(_, key)| Entry::read(&self.store.layout.records.path(key)))
            .filter(|entry| entry.module == digest)
            .collect();
        entries.sort_by(|a, b| a.label.cmp(&b.label));
        let module = self.store.describe(&digest, size);
        Some(Listing { module, entries, last_used, pinned, held: held.is_some() })
    }
}

impl Store {
    /// Every module, most recently used first.
    pub fn list(&self) -> Result<Vec<Listing>, Error> {
        Ok(self.listings()?.collect())
    }

    /// As [`list`](Self::list), one at a time. It keeps about 130 bytes for each module in memory.
    pub fn listings(&self) -> Result<Listings, Error> {
        let keys = self.layout.records.keys()?;
        let mut records = Vec::with_capacity(keys.len());
        records.extend(
            keys.into_iter().filter_map(|key| {
                Some((Record::read(&self.layout.records.path(&key))?.module, key))
            }),
        );
        records.sort_unstable();
        let mut modules = self.scan()?;
        modules.sort_unstable_by_key(|module| (Reverse(module.last_used), module.digest));
        let bytes = modules.iter().map(|module| module.size).sum();
        let usage = Usage { modules: modules.len() as u64, bytes };
        Ok(Listings { store: self.clone(), modules: modules.into_iter(), records, usage })
    }

    /// How much the store holds.
    pub fn usage(&self) -> Result<Usage, Error> {
        let mut usage = Usage::default();
        for digest in self.layout.modules.keys()? {
            if let Some(metadata) = self.layout.modules.metadata(&digest)? {
                usage.modules += 1;
                usage.bytes += metadata.len();
            }
        }
        Ok(usage)
    }

    /// Where an absent module came from, if it was lost rather than evicted or removed.
    pub fn entries_of_lost(&self, module: &Digest) -> Result<Vec<Entry>, Error> {
        // Only a loss leaves a marker behind, so unknown digests cost no listing. A module that was
        // used without a lease has a hold instead, and eviction would have taken its records.
        if self.layout.leases.metadata(module)?.is_none()
            && self.layout.pending.metadata(module)?.is_none()
            && !self.holds()?.contains_key(module)
        {
            return Ok(Vec::new());
        }
        let records = &self.layout.records;
        let entries =
            records.keys()?.into_iter().filter_map(|key| Entry::read(&records.path(&key)));
        Ok(entries.filter(|entry| entry.module == *module).collect())
    }

    /// Every entry that leads to a module, also those of names that have moved on.
    /// This reads all records. One that cannot be read is an error if no other leads to the module.
    pub fn origins(&self, module: &Digest) -> Result<Vec<Entry>, Error> {
        let (mut entries, mut failure) = (Vec::new(), None);
        for shelf in self.name_shelves() {
            for key in shelf.keys()? {
                match Record::load(&shelf.path(&key)) {
                    Ok(stored) => entries
                        .extend(stored.valid().filter(|it| it.module == *module).map(Entry::from)),
                    Err(error) => failure = Some(error),
                }
            }
        }
        failure.filter(|_| entries.is_empty()).map_or(Ok(entries), Err)
    }
}
