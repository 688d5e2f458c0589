//! Room for a write, under `max_cache_size` and on the volume.

use std::io;

use crate::{
    Digest, Error, Store,
    error::DiskResult,
    evict::{Goal, eviction_order},
    lock::StoreLock,
    lock_file::LockFile,
};

impl Store {
    /// Fails as a commit of so many bytes would, if no eviction can make room for them in the cache
    /// or on its volume. It takes no lock and changes nothing.
    pub fn can_make_room(&self, bytes: u64) -> Result<(), Error> {
        let (used, limit) = (self.size_without_lock()?, self.limits.max_cache_size);
        let over_limit = used.saturating_add(bytes).saturating_sub(limit);
        let over_volume = self.volume().map_or(0, |volume| bytes.saturating_sub(volume.free));
        let evictable = self.evictable_bytes(over_limit.max(over_volume), true)?;
        if evictable < over_limit {
            return Err(Error::Full { needed: bytes, kept: used.saturating_sub(evictable), limit });
        }
        if evictable < over_volume {
            return Err(io::ErrorKind::StorageFull.into()).doing("make room in", &self.layout.root);
        }
        Ok(())
    }

    /// Whether so many bytes fit without a spare version giving way. Modules that are not held may
    /// have to. It takes no lock and changes nothing.
    pub fn has_free_room(&self, bytes: u64) -> bool {
        let Ok(used) = self.size_without_lock() else { return false };
        let over_limit = used.saturating_add(bytes).saturating_sub(self.limits.max_cache_size);
        let needed = over_limit.max(self.volume().map_or(0, |volume| volume.goal(bytes).needed));
        self.evictable_bytes(needed, false).is_ok_and(|evictable| evictable >= needed)
    }

    /// Makes `needed` bytes fit under the limit. If they cannot, nothing is evicted.
    pub(crate) fn make_room(
        &self,
        lock: &StoreLock<'_>,
        needed: u64,
        keep: &[Digest],
    ) -> Result<(), Error> {
        let (used, limit) = (self.size(lock)?, self.limits.max_cache_size);
        let excess = used.saturating_add(needed).saturating_sub(limit);
        let found = self.evict(lock, Goal { needed: excess, wanted: excess }, keep)?;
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

    /// `None` for a file system that does not say.
    pub(crate) fn volume(&self) -> Option<Volume> {
        // The directory may not exist yet.
        let found = self.layout.root.ancestors().find_map(|dir| rustix::fs::statvfs(dir).ok())?;
        let is_root = rustix::process::geteuid().is_root();
        let free = if is_root { found.f_bfree } else { found.f_bavail };
        let [free, total] = [free, found.f_blocks].map(|it| it.saturating_mul(found.f_frsize));
        (total > 0).then_some(Volume { free, reserve: (total / 16).min(MAX_RESERVE) })
    }

    fn size_without_lock(&self) -> Result<u64, Error> {
        match LockFile::read(&self.layout.lock).current_size(&self.layout) {
            Some(size) => Ok(size.bytes),
            None => Ok(self.usage()?.bytes),
        }
    }

    /// Stops counting once there are `enough`.
    fn evictable_bytes(&self, enough: u64, with_spare: bool) -> Result<u64, Error> {
        if enough == 0 || self.read_eviction_queue(enough, &[])?.is_some() {
            return Ok(enough);
        }
        let modules = eviction_order(self.scan()?).into_iter();
        Ok(modules.filter(|it| with_spare || it.held.is_none()).map(|it| it.size).sum())
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Volume {
    pub(crate) free: u64,
    /// What to leave free, since `stateDir` and other small files often share the volume.
    pub(crate) reserve: u64,
}

impl Volume {
    /// What to evict before writing `bytes`. Spare versions give way for part of the reserve only.
    pub(crate) fn goal(self, bytes: u64) -> Goal {
        let lacking = |reserve: u64| bytes.saturating_add(reserve).saturating_sub(self.free);
        Goal { needed: lacking(self.reserve.min(MIN_RESERVE)), wanted: lacking(self.reserve) }
    }
}

pub(crate) const MAX_RESERVE: u64 = 4 << 20;
const MIN_RESERVE: u64 = 128 << 10;
