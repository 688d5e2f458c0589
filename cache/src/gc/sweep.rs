//! Periodic cleanup, which applies the limits and removes leftovers. It takes the cache's lock only
//! for short batches.

use std::time::Duration;

use super::{
    evict::eviction_order,
    eviction_queue::{MIN_QUEUE_LENGTH, QUEUE_LENGTH},
};
use crate::{
    Error,
    disk::{lease, temp},
    store::{Module, Store, lock::StoreLock, scan::ModuleStatus},
};

impl Store {
    /// Applies the [`Limits`](crate::Limits), and clears what killed processes
    /// left behind. Returns the evicted modules. Call it now and then.
    pub fn sweep(&self) -> Result<Vec<Module>, Error> {
        self.sweep_with(self.limits.expiry)
    }

    /// A [`sweep`](Self::sweep) that also evicts modules that were unused for `idle`, and removes
    /// records whose module is gone. Pinned, held and leased modules stay.
    pub fn prune(&self, idle: Option<Duration>) -> Result<Vec<Module>, Error> {
        let evicted = self.sweep_with(idle.into_iter().chain(self.limits.expiry).min())?;
        self.remove_records_if(|module| module.map_or(Ok(true), |module| self.is_absent(module)))?;
        self.in_batches(&self.paths.leases.keys()?, |_, digest| {
            if self.is_absent(digest)? {
                self.paths.leases.remove(digest)?;
            }
            Ok(())
        })?;
        Ok(evicted)
    }

    /// Works through `items` under the cache's lock, and releases the lock between batches.
    pub(super) fn in_batches<T>(
        &self,
        items: &[T],
        mut work: impl FnMut(&StoreLock<'_>, &T) -> Result<(), Error>,
    ) -> Result<(), Error> {
        items.chunks(BATCH_SIZE).try_for_each(|batch| {
            let lock = self.lock()?;
            batch.iter().try_for_each(|item| work(&lock, item))
        })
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
        self.trim_records(modules.len())?;

        let is_expired = |module: &ModuleStatus| {
            idle.is_some_and(|idle| module.last_used.elapsed().unwrap_or_default() >= idle)
        };
        let mut unheld = eviction_order(modules);
        unheld.retain(|module| module.held.is_none());
        let (mut evicted, mut rest) = (Vec::new(), &unheld[..]);
        let should_evict =
            |module: &ModuleStatus, size| size > self.limits.max_cache_size || is_expired(module);
        while rest.first().is_some_and(|module| should_evict(module, size)) {
            let lock = self.lock()?;
            for module in rest.iter().take(BATCH_SIZE) {
                size = self.size(&lock)?;
                if !should_evict(module, size) {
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
            let keys = self.record_keys_of(evicted.iter().chain(next), || {})?;
            self.in_batches(&evicted, |lock, ModuleStatus { digest, .. }| {
                // The module may have been pulled again since its eviction.
                if self.is_absent(digest)? {
                    self.remove_records_of(lock, digest, keys.of(digest))?;
                }
                Ok(())
            })?;
            self.write_eviction_queue(&self.lock()?, next, &keys);
        }
        self.remove_orphaned_evidence()?;
        Ok(evicted.iter().map(|module| self.module_at(&module.digest, module.size)).collect())
    }

    /// Whether the cache is at least half full, and the queue covers less than half of the bytes in
    /// `next`.
    fn needs_eviction_queue(&self, size: u64, next: &[ModuleStatus]) -> Result<bool, Error> {
        let room = self.limits.max_cache_size.saturating_sub(size);
        let room = self.volume().map_or(room, |volume| room.min(volume.free));
        let half = next.iter().map(|module| module.size).sum::<u64>() / 2;
        Ok(room <= size
            && next.len() >= MIN_QUEUE_LENGTH
            && self.read_eviction_queue(half, &[])?.is_none())
    }

    fn remove_leftovers(&self) -> Result<(), Error> {
        temp::remove_leftovers(&self.paths)?;
        for key in self.paths.download_locks.keys()? {
            // Taking and releasing a dead process's download lock removes its file.
            drop(self.try_lock_download(&key)?);
        }
        for owner in self.paths.holds.keys()? {
            if self.is_hold_expired(&owner)? {
                self.paths.holds.remove(&owner)?;
            }
        }
        for module in self.paths.pending.keys()? {
            if !lease::is_pending(&self.paths, &module)? {
                lease::clear_pending(&self.paths, &module);
            }
        }
        self.remove_unheld_copies()
    }
}

/// How many items are removed each time that the lock is taken.
const BATCH_SIZE: usize = 32;
