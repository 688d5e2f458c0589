//! Which modules go when room is needed, or when they have been idle too long.

use std::{
    collections::{HashMap, HashSet},
    sync::atomic::Ordering,
    time::Duration,
};

use crate::{Digest, Entry, Error, Listing, Module, Store, lease, lock::StoreLock};

impl Store {
    /// How many modules this process has evicted, for room or for age.
    pub fn evictions(&self) -> u64 {
        self.memory.evictions.load(Ordering::Relaxed)
    }

    /// Reserves `needed` bytes. If they cannot be had, nothing is evicted.
    pub(crate) fn make_room(&self, lock: &StoreLock<'_>, needed: u64) -> Result<(), Error> {
        let limit = self.limits.max_cache_size;
        if let Some(tally) = lock.tally().map(|tally| tally.saturating_add(needed))
            && tally <= limit
        {
            return lock.set_tally(tally);
        }
        let modules = self.scan()?;
        let mut kept = bytes(modules.iter().filter(|listing| is_protected(listing)));
        if kept + needed <= limit {
            kept = self.evict(lock, modules, limit - needed, None)?.remaining;
        }
        if kept + needed > limit {
            return Err(Error::Full { needed, kept, limit });
        }
        lock.set_tally(kept + needed)
    }

    /// Evicts, least recently used first, down to `target` bytes and all that is `idle`.
    pub(crate) fn evict(
        &self,
        lock: &StoreLock<'_>,
        mut modules: Vec<Listing>,
        target: u64,
        idle: Option<Duration>,
    ) -> Result<Evicted, Error> {
        let mut remaining = bytes(modules.iter());
        modules.retain(|listing| !is_protected(listing));
        modules.sort_by_key(|listing| listing.last_used);

        let mut evicted = Vec::new();
        for Listing { module, last_used, .. } in modules {
            let expired = idle.is_some_and(|idle| last_used.elapsed().unwrap_or_default() >= idle);
            if remaining <= target && !expired {
                break;
            }
            let Some(_no_renewals) = lease::take_if_free(&self.layout, &module.digest)? else {
                continue;
            };
            self.layout.modules.remove(&module.digest)?;
            self.layout.leases.remove(&module.digest)?;
            self.memory.evictions.fetch_add(1, Ordering::Relaxed);
            tracing::info!(module = %module.digest, size = module.size, expired, "evicted");
            remaining -= module.size;
            evicted.push(module);
        }
        if !evicted.is_empty() {
            let gone: HashSet<Digest> = evicted.iter().map(|module| module.digest).collect();
            self.remove_records(lock, |entry| {
                entry.is_some_and(|entry| gone.contains(&entry.module))
            })?;
        }
        Ok(Evicted { modules: evicted, remaining })
    }

    /// Any number of URLs can lead to one module, and `max_cache_size` does not count them. The
    /// oldest names stay beside the newest, so that a flood does not push out those in real use.
    pub(crate) fn trim_names(&self, _lock: &StoreLock<'_>, modules: usize) -> Result<(), Error> {
        for shelf in [&self.layout.aliases, &self.layout.records] {
            let keys = shelf.keys()?;
            if keys.len() <= MAX_NAMES + USUAL_NAMES * modules {
                continue;
            }
            let mut names: HashMap<_, Vec<_>> = HashMap::new();
            for key in keys {
                let written = shelf.metadata(&key)?.and_then(|file| file.modified().ok());
                let module = Entry::read(&shelf.path(&key)).map(|entry| entry.module);
                names.entry(module).or_default().push((written, key));
            }
            for names in names.values_mut().filter(|names| names.len() > MAX_NAMES) {
                names.sort_unstable();
                for (_, key) in &names[MAX_NAMES / 2..names.len() - MAX_NAMES / 2] {
                    shelf.remove(key)?;
                }
            }
        }
        Ok(())
    }

    /// `doomed` gets `None` for a record that cannot be read.
    pub(crate) fn remove_records(
        &self,
        _lock: &StoreLock<'_>,
        doomed: impl Fn(Option<&Entry>) -> bool,
    ) -> Result<(), Error> {
        let mut remaining = HashSet::new();
        for shelf in [&self.layout.aliases, &self.layout.records] {
            for key in shelf.keys()? {
                let entry = Entry::read(&shelf.path(&key));
                if doomed(entry.as_ref()) {
                    shelf.remove(&key)?;
                } else {
                    remaining.extend(entry.iter().flat_map(Entry::digests));
                }
            }
        }
        self.drop_evidence_but(&remaining)
    }
}

pub(crate) struct Evicted {
    pub(crate) modules: Vec<Module>,
    pub(crate) remaining: u64,
}

fn is_protected(listing: &Listing) -> bool {
    listing.pinned || listing.held || listing.leased
}

fn bytes<'a>(modules: impl Iterator<Item = &'a Listing>) -> u64 {
    modules.map(|listing| listing.module.size).sum()
}

const MAX_NAMES: usize = 1000;
/// While modules have no more on average, a sweep reads no record.
const USUAL_NAMES: usize = 4;
