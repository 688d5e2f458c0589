//! Chooses the modules to evict when room is needed, and evicts them.

use std::{path::Path, sync::atomic::Ordering};

use super::eviction_queue::QUEUE_LENGTH;
use crate::{
    Digest, Error,
    disk::{lease, temp},
    store::{Store, hold::HoldKind, lock::StoreLock, scan::ModuleStatus},
};

/// How many bytes to evict.
#[derive(Clone, Copy)]
pub(crate) struct EvictionGoal {
    /// The bytes that must be freed, even by evicting spare versions. If that is impossible,
    /// nothing is evicted.
    pub(crate) needed: u64,
    /// The bytes to free if modules that are not held suffice. This is at least `needed`.
    pub(crate) wanted: u64,
}

impl Store {
    /// How many modules this process has evicted, for room or for age.
    pub fn evictions(&self) -> u64 {
        self.evictions.load(Ordering::Relaxed)
    }

    /// Evicts modules other than `keep`, and returns the bytes freed. If `goal.needed` is out of
    /// reach, this returns the bytes that could have been freed.
    pub(crate) fn evict(
        &self,
        lock: &StoreLock<'_>,
        goal: EvictionGoal,
        keep: &[Digest],
    ) -> Result<u64, Error> {
        if goal.wanted == 0 {
            return Ok(0);
        }
        let mut freed = 0;
        if let Some(batch) = self.read_eviction_queue(goal.wanted, keep)? {
            for (module, keys) in &batch.modules {
                if self.evict_module(lock, module, false)? {
                    self.remove_records_of(lock, &module.digest, keys)?;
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
        let evictable = freed + modules.iter().map(|module| module.size).sum::<u64>();
        if evictable < goal.needed {
            return Ok(evictable);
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
            let keys =
                self.record_keys_of(evicted.iter().chain(&next), || lock.report_progress())?;
            for module in &evicted {
                self.remove_records_of(lock, &module.digest, keys.of(&module.digest))?;
            }
            self.write_eviction_queue(lock, &next, &keys);
        }
        Ok(freed)
    }

    /// Removes the module, unless it was used, pinned or held since it was scanned.
    pub(crate) fn evict_module(
        &self,
        lock: &StoreLock<'_>,
        module: &ModuleStatus,
        expired: bool,
    ) -> Result<bool, Error> {
        let digest = &module.digest;
        lock.report_progress();
        if self.scan_one(digest)?.as_ref() != Some(module) {
            return Ok(false);
        }
        let Some(_no_renewals) = lease::lock_if_unleased(&self.paths, digest)? else {
            return Ok(false);
        };
        let is_wanted = |_: &Path| {
            let held = self.holds()?.get(digest).copied();
            Ok(held.is_some_and(|held| held == HoldKind::Required || module.held.is_none())
                || self.paths.pins.metadata(digest)?.is_some()
                || lease::is_pending(&self.paths, digest)?
                || lease::last_used(&self.paths, digest)?.is_some_and(lease::is_recent))
        };
        let size = lock.size();
        let path = self.paths.modules.path(digest);
        if !temp::remove_unless(&self.paths, &path, is_wanted)? {
            return Ok(false);
        }
        lock.set_size(size.and_then(|size| size.checked_sub(module.size)));
        self.paths.leases.remove(digest)?;
        lease::clear_pending(&self.paths, digest);
        self.evictions.fetch_add(1, Ordering::Relaxed);
        let spare = module.held.is_some();
        tracing::info!(module = %digest, size = module.size, expired, spare, "evicted");
        Ok(true)
    }
}

/// Returns the evictable modules in order. Those that are not held come first, least recently used
/// first. Spare versions follow, oldest first.
pub(crate) fn eviction_order(mut modules: Vec<ModuleStatus>) -> Vec<ModuleStatus> {
    modules.retain(ModuleStatus::is_evictable);
    modules.sort_unstable_by_key(|module| (module.held.map(std::cmp::Reverse), module.last_used));
    modules
}
