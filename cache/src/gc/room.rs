//! Works out whether a write fits under `max_cache_size` and on the volume, and makes room for it.

use std::io;

use super::evict::{EvictionGoal, eviction_order};
use crate::{
    Digest, Error,
    disk::lock_file::LockFile,
    error::DiskResult,
    store::{Store, lock::StoreLock},
};

impl Store {
    /// Returns the error that committing a module of this size would give, if eviction cannot make
    /// room in the cache or on its volume. This takes no lock and changes nothing.
    pub fn can_make_room(&self, bytes: u64) -> Result<(), Error> {
        let (used, limit) = (self.size_without_lock()?, self.limits.max_cache_size);
        let over_limit = used.saturating_add(bytes).saturating_sub(limit);
        let over_volume = self.volume().map_or(0, |volume| bytes.saturating_sub(volume.free));
        let evictable = self.evictable_bytes(over_limit.max(over_volume), true)?;
        if evictable < over_limit {
            return Err(Error::Full { needed: bytes, kept: used.saturating_sub(evictable), limit });
        }
        if evictable < over_volume {
            return Err(io::ErrorKind::StorageFull.into())
                .context("make room in", &self.paths.root);
        }
        Ok(())
    }

    /// Whether a module of this size fits without evicting a spare version. Modules that are not
    /// held may still have to be evicted. This takes no lock and changes nothing.
    pub fn has_free_room(&self, bytes: u64) -> bool {
        let Ok(used) = self.size_without_lock() else { return false };
        let over_limit = used.saturating_add(bytes).saturating_sub(self.limits.max_cache_size);
        let needed = over_limit.max(self.volume().map_or(0, |volume| volume.goal(bytes).needed));
        self.evictable_bytes(needed, false).is_ok_and(|evictable| evictable >= needed)
    }

    /// Evicts until `needed` more bytes fit under the limit. If they cannot fit, nothing is
    /// evicted.
    pub(crate) fn make_room(
        &self,
        lock: &StoreLock<'_>,
        needed: u64,
        keep: &[Digest],
    ) -> Result<(), Error> {
        let (used, limit) = (self.size(lock)?, self.limits.max_cache_size);
        let excess = used.saturating_add(needed).saturating_sub(limit);
        let found = self.evict(lock, EvictionGoal { needed: excess, wanted: excess }, keep)?;
        if found < excess {
            return Err(Error::Full { needed, kept: used.saturating_sub(found), limit });
        }
        Ok(())
    }

    pub(crate) fn size(&self, lock: &StoreLock<'_>) -> Result<u64, Error> {
        if let Some(bytes) = lock.size() {
            return Ok(bytes);
        }
        let bytes = self.usage()?.bytes;
        lock.set_size(Some(bytes));
        Ok(bytes)
    }

    /// Returns `None` if the file system does not report its size.
    pub(crate) fn volume(&self) -> Option<Volume> {
        // The directory may not exist yet.
        let found = self.paths.root.ancestors().find_map(|dir| rustix::fs::statvfs(dir).ok())?;
        let is_root = rustix::process::geteuid().is_root();
        let free = if is_root { found.f_bfree } else { found.f_bavail };
        let [free, total] =
            [free, found.f_blocks].map(|blocks| blocks.saturating_mul(found.f_frsize));
        (total > 0).then_some(Volume { free, reserve: (total / 16).min(MAX_RESERVE) })
    }

    fn size_without_lock(&self) -> Result<u64, Error> {
        match LockFile::read(&self.paths.lock).current_size(&self.paths) {
            Some(size) => Ok(size.bytes),
            None => Ok(self.usage()?.bytes),
        }
    }

    /// The bytes that eviction could free. The count may stop at `enough`.
    fn evictable_bytes(&self, enough: u64, with_spare: bool) -> Result<u64, Error> {
        if enough == 0 || self.read_eviction_queue(enough, &[])?.is_some() {
            return Ok(enough);
        }
        let modules = eviction_order(self.scan()?).into_iter();
        Ok(modules
            .filter(|module| with_spare || module.held.is_none())
            .map(|module| module.size)
            .sum())
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Volume {
    pub(crate) free: u64,
    /// The bytes to leave free, since `stateDir` and other small files often share the volume.
    pub(crate) reserve: u64,
}

impl Volume {
    /// How much to evict before writing `bytes`. Spare versions are evicted only for the first
    /// [`MIN_RESERVE`] bytes of the reserve.
    pub(crate) fn goal(self, bytes: u64) -> EvictionGoal {
        let shortfall = |reserve: u64| bytes.saturating_add(reserve).saturating_sub(self.free);
        EvictionGoal {
            needed: shortfall(self.reserve.min(MIN_RESERVE)),
            wanted: shortfall(self.reserve),
        }
    }
}

pub(crate) const MAX_RESERVE: u64 = 4 << 20;
const MIN_RESERVE: u64 = 128 << 10;
