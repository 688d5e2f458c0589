//! Applying the limits, and clearing what is left over. The lock is taken only to remove things.

use std::time::Duration;

use crate::{
    Digest, Error, Module, Store,
    evict::eviction_order,
    eviction_queue::{MIN_QUEUE_LENGTH, QUEUE_LENGTH},
    lease,
    lock::StoreLock,
    scan::Scanned,
    temp,
};

impl Store {
    /// Applies the [`Limits`](crate::Limits), and clears what killed processes
    /// left behind. Returns the evicted modules. Call it now and then.
    pub fn sweep(&self) -> Result<Vec<Module>, Error> {
        self.sweep_with(self.limits.expiry)
    }

    /// A [`sweep`](Self::sweep) that also evicts what was unused for `idle`,
    /// and drops records that lead nowhere. Pinned, held and leased modules stay.
    pub fn prune(&self, idle: Option<Duration>) -> Result<Vec<Module>, Error> {
        let evicted = self.sweep_with(idle.into_iter().chain(self.limits.expiry).min())?;
        self.remove_records(|module| module.map_or(Ok(true), |module| self.is_absent(module)))?;
        self.in_batches(&self.layout.leases.keys()?, |_, digest| {
            if self.is_absent(digest)? {
                self.layout.leases.remove(digest)?;
            }
            Ok(())
        })?;
        Ok(evicted)
    }

    /// Works through `items` under the lock, and lets others have it in between.
    pub(crate) fn in_batches<T>(
        &self,
        items: &[T],
        mut work: impl FnMut(&StoreLock<'_>, &T) -> Result<(), Error>,
    ) -> Result<(), Error> {
        items.chunks(BATCH).try_for_each(|batch| {
            let lock = self.lock()?;
            batch.iter().try_for_each(|item| work(&lock, item))
        })
    }

    pub(crate) fn is_absent(&self, module: &Digest) -> Result<bool, Error> {
        Ok(self.layout.modules.metadata(module)?.is_none())
    }

    fn sweep_with(&self, idle: Option<Duration>) -> Result<Vec<Module>, Error> {
        self.remove_leftovers()?;
        let modules = self.scan()?;
        let mut size = modules.iter().map(|module| module.size).sum();
        {
            let lock = self.lock()?;
            if lock.size() != Some(size) {
                lock.set_size(None);
                size = self.size(&lock)?;
            }
        }
        self.trim_names(modules.len())?;

        let is_expired = |module: &Scanned| {
            idle.is_some_and(|idle| module.last_used.elapsed().unwrap_or_default() >= idle)
        };
        let mut unheld = eviction_order(modules);
        unheld.retain(|module| module.held.is_none());
        let (mut evicted, mut rest) = (Vec::new(), &unheld[..]);
        let is_due =
            |module: &Scanned, size| size > self.limits.max_cache_size || is_expired(module);
        while rest.first().is_some_and(|module| is_due(module, size)) {
            let lock = self.lock()?;
            for module in rest.iter().take(BATCH) {
                size = self.size(&lock)?;
                if !is_due(module, size) {
                    break;
                }
                rest = &rest[1..];
                if self.evict_module(&lock, module, is_expired(module))? {
                    evicted.push(*module);
                }
            }
        }

        let next = &rest[..rest.len().min(QUEUE_LENGTH)];
        if !evicted.is_empty() || self.needs_eviction_queue(size, next)? {
            let names = self.names_of(evicted.iter().chain(next), || {})?;
            self.in_batches(&evicted, |lock, Scanned { digest, .. }| {
                // It may have been pulled again.
                if self.is_absent(digest)? {
                    self.remove_names(lock, digest, names.of(digest))?;
                }
                Ok(())
            })?;
            self.write_eviction_queue(&self.lock()?, next, &names);
        }
        self.drop_orphaned_evidence()?;
        Ok(evicted.iter().map(|module| self.describe(&module.digest, module.size)).collect())
    }

    /// Whether the cache is half full, and the queue lacks half of what it could have.
    fn needs_eviction_queue(&self, size: u64, next: &[Scanned]) -> Result<bool, Error> {
        let room = self.limits.max_cache_size.saturating_sub(size);
        let room = self.volume().map_or(room, |volume| room.min(volume.free));
        let half = next.iter().map(|module| module.size).sum::<u64>() / 2;
        Ok(room <= size
            && next.len() >= MIN_QUEUE_LENGTH
            && self.read_eviction_queue(half, &[])?.is_none())
    }

    fn remove_leftovers(&self) -> Result<(), Error> {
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
        for module in self.layout.pending.keys()? {
            if !lease::is_pending(&self.layout, &module)? {
                lease::clear_pending(&self.layout, &module);
            }
        }
        self.remove_unheld_copies()
    }
}

/// How many things are removed in one turn with the lock.
const BATCH: usize = 32;
