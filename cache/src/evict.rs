//! Which modules go when room is needed, and how one is removed.

use std::sync::atomic::Ordering;

use crate::{
    Digest, Error, Store, eviction_queue::QUEUE_LENGTH, hold::Held, lease, lock::StoreLock,
    scan::Scanned, temp,
};

/// How many bytes to evict.
#[derive(Clone, Copy)]
pub(crate) struct Goal {
    /// Spare versions give way for these. If they cannot be had, nothing is evicted.
    pub(crate) needed: u64,
    /// At least as many. Modules that are not held give way for these.
    pub(crate) wanted: u64,
}

impl Store {
    /// How many modules this process has evicted, for room or for age.
    pub fn evictions(&self) -> u64 {
        self.memory.evictions.load(Ordering::Relaxed)
    }

    /// Returns the bytes that it freed, or could have freed if those are fewer than needed.
    pub(crate) fn evict(
        &self,
        lock: &StoreLock<'_>,
        goal: Goal,
        keep: &[Digest],
    ) -> Result<u64, Error> {
        if goal.wanted == 0 {
            return Ok(0);
        }
        let mut freed = 0;
        if let Some(batch) = self.read_eviction_queue(goal.wanted, keep)? {
            for (module, names) in &batch.modules {
                if self.evict_module(lock, module, false)? {
                    self.remove_names(lock, &module.digest, names)?;
                    freed += module.size;
                }
            }
            self.dequeue(lock, &batch);
            if freed >= goal.wanted {
                return Ok(freed);
            }
        }

        let mut modules = eviction_order(self.scan()?);
        modules.retain(|module| !keep.contains(&module.digest));
        let possible = freed + modules.iter().map(|module| module.size).sum::<u64>();
        if possible < goal.needed {
            return Ok(possible);
        }
        let (mut evicted, mut next) = (Vec::new(), Vec::new());
        for module in modules {
            if freed < if module.held.is_some() { goal.needed } else { goal.wanted } {
                if self.evict_module(lock, &module, false)? {
                    freed += module.size;
                    evicted.push(module);
                }
            } else if module.held.is_none() && next.len() < QUEUE_LENGTH {
                next.push(module);
            }
        }
        if !evicted.is_empty() {
            let names = self.names_of(evicted.iter().chain(&next), || lock.report_progress())?;
            for module in &evicted {
                self.remove_names(lock, &module.digest, names.of(&module.digest))?;
            }
            self.write_eviction_queue(lock, &next, &names);
        }
        Ok(freed)
    }

    /// Removes the module, unless it was used, pinned or held since it was scanned.
    pub(crate) fn evict_module(
        &self,
        lock: &StoreLock<'_>,
        module: &Scanned,
        expired: bool,
    ) -> Result<bool, Error> {
        let digest = &module.digest;
        lock.report_progress();
        if self.scan_one(digest)?.as_ref() != Some(module) {
            return Ok(false);
        }
        let Some(_no_renewals) = lease::take_if_free(&self.layout, digest)? else {
            return Ok(false);
        };
        let is_wanted = || {
            let held = self.holds()?.get(digest).copied();
            Ok(held.is_some_and(|held| held == Held::Required || module.held.is_none())
                || self.layout.pins.metadata(digest)?.is_some()
                || lease::is_pending(&self.layout, digest)?
                || lease::last_used(&self.layout, digest)?.is_some_and(lease::is_live))
        };
        let size = lock.size();
        let path = self.layout.modules.path(digest);
        if !temp::remove_unless(&self.layout, &path, is_wanted)? {
            return Ok(false);
        }
        lock.set_size(size.and_then(|size| size.checked_sub(module.size)));
        self.layout.leases.remove(digest)?;
        lease::clear_pending(&self.layout, digest);
        self.memory.evictions.fetch_add(1, Ordering::Relaxed);
        let spare = module.held.is_some();
        tracing::info!(module = %digest, size = module.size, expired, spare, "evicted");
        Ok(true)
    }
}

/// The modules that may go: those not held, least recently used first, and then spare versions,
/// oldest first.
pub(crate) fn eviction_order(mut modules: Vec<Scanned>) -> Vec<Scanned> {
    modules.retain(Scanned::is_evictable);
    modules.sort_unstable_by_key(|it| (it.held.map(std::cmp::Reverse), it.last_used));
    modules
}
