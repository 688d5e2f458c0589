//! What the store holds. Nothing here writes, hashes or counts as a use.

use std::{
    collections::{HashMap, HashSet},
    time::SystemTime,
};

use crate::{Digest, Entry, Error, Module, Store, lease};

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
    /// Whether it is kept from eviction by [`Store::hold`].
    pub held: bool,
    pub(crate) leased: bool,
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

impl Store {
    /// Every module, most recently used first.
    pub fn list(&self) -> Result<Vec<Listing>, Error> {
        let mut names: HashMap<Digest, Vec<Entry>> = HashMap::new();
        for entry in self.entries()? {
            names.entry(entry.module).or_default().push(entry);
        }
        let mut listings = self.scan()?;
        for listing in &mut listings {
            listing.entries = names.remove(&listing.module.digest).unwrap_or_default();
            listing.entries.sort_by(|a, b| a.label.cmp(&b.label));
        }
        listings.sort_by_key(|listing| std::cmp::Reverse(listing.last_used));
        Ok(listings)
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
        // Only a loss leaves the lease behind, so unknown digests cost no listing.
        if self.layout.leases.metadata(module)?.is_none() {
            return Ok(Vec::new());
        }
        Ok(self.entries()?.filter(|entry| entry.module == *module).collect())
    }

    /// Every entry that leads to a module, also those of names that have moved on.
    /// This reads all records.
    pub fn origins(&self, module: &Digest) -> Result<Vec<Entry>, Error> {
        let aliases = &self.layout.aliases;
        let former = aliases.keys()?.into_iter().filter_map(|key| Entry::read(&aliases.path(&key)));
        Ok(self.entries()?.chain(former).filter(|entry| entry.module == *module).collect())
    }

    pub(crate) fn entries(&self) -> Result<impl Iterator<Item = Entry>, Error> {
        let records = &self.layout.records;
        Ok(records.keys()?.into_iter().filter_map(|key| Entry::read(&records.path(&key))))
    }

    /// Listings without their entries.
    pub(crate) fn scan(&self) -> Result<Vec<Listing>, Error> {
        let pins: HashSet<Digest> = self.layout.pins.keys()?.into_iter().collect();
        let (held, mut listings) = (self.held()?, Vec::new());
        for digest in self.layout.modules.keys()? {
            let Some(metadata) = self.layout.modules.metadata(&digest)? else {
                continue;
            };
            let used = lease::last_used(&self.layout, &digest)?;
            listings.push(Listing {
                module: self.describe(&digest, metadata.len()),
                entries: Vec::new(),
                last_used: used.or(metadata.modified().ok()).unwrap_or(SystemTime::UNIX_EPOCH),
                pinned: pins.contains(&digest),
                held: held.contains(&digest),
                leased: used.is_some_and(lease::is_live),
            });
        }
        Ok(listings)
    }
}
