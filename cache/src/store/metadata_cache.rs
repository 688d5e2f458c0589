//! What a process keeps in memory about a store.
//!
//! Other processes may change the files at any time. So whatever was read from a file is kept with
//! the file's [`FileStat`], and is used only while that is unchanged.

use std::{num::NonZeroUsize, sync::Arc, time::SystemTime};

use lru::LruCache;
use parking_lot::{Mutex, RwLock};

use super::{Module, Store, hold_index::HoldIndex};
use crate::{
    Digest,
    disk::{
        file_stat::FileStat,
        lease,
        record::{Entry, Name},
    },
};

impl Store {
    /// [`entry`](Self::entry) that never blocks. `None` means only that it would have to.
    pub fn entry_at_hand(&self, name: &Name) -> Option<Arc<Entry>> {
        let stat = FileStat::at_hand(&self.paths.records.path(&name.key))?;
        self.metadata_cache.entry(&name.key, stat).filter(|entry| entry.is_of(name))
    }

    /// [`module`](Self::module) that never blocks. `None` means only that it would have to.
    pub fn module_at_hand(&self, digest: &Digest) -> Option<Module> {
        let ModuleState { intact, leased, .. } =
            *self.metadata_cache.modules.lock().get(digest)?.try_read()?;
        let path = self.paths.modules.path(digest);
        let stat = FileStat::at_hand(&path).filter(|stat| intact == Some(*stat))?;
        (!self.takes_leases || !lease::needs_renewal(leased?)).then_some(Module {
            digest: *digest,
            size: stat.size,
            path,
        })
    }
}

pub(crate) struct MetadataCache {
    entries: Mutex<LruCache<Digest, (FileStat, Arc<Entry>)>>,
    modules: Mutex<LruCache<Digest, Arc<RwLock<ModuleState>>>>,
    pub(crate) holds: Mutex<HoldIndex>,
}

/// What this process knows about one module's file.
#[derive(Clone, Copy, Default)]
pub(crate) struct ModuleState {
    /// The file as it was when it last matched its digest.
    pub(crate) intact: Option<FileStat>,
    /// The file as it was when it failed to match its digest.
    pub(crate) damaged: Option<FileStat>,
    /// When this process last renewed the lease.
    pub(crate) leased: Option<SystemTime>,
}

impl MetadataCache {
    pub(crate) fn new() -> Self {
        Self {
            entries: Mutex::new(LruCache::sparse(CAPACITY)),
            modules: Mutex::new(LruCache::sparse(CAPACITY)),
            holds: Mutex::default(),
        }
    }

    pub(crate) fn entry(&self, key: &Digest, stat: FileStat) -> Option<Arc<Entry>> {
        self.entries
            .lock()
            .get(key)
            .filter(|(known, _)| *known == stat)
            .map(|(_, entry)| entry.clone())
    }

    pub(crate) fn put_entry(&self, key: Digest, stat: FileStat, entry: Arc<Entry>) {
        self.entries.lock().put(key, (stat, entry));
    }

    pub(crate) fn module_state(&self, digest: &Digest) -> Arc<RwLock<ModuleState>> {
        self.modules.lock().get_or_insert(*digest, Arc::default).clone()
    }
}

const CAPACITY: NonZeroUsize = NonZeroUsize::new(8192).unwrap();
