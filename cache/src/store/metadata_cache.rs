//! What a process keeps in memory about a store.
//!
//! Other processes may change the files at any time. So whatever was read from a file is kept with
//! the file's [`FileStat`], and is used only while that is unchanged.

use std::{num::NonZeroUsize, sync::Arc, time::SystemTime};

use lru::LruCache;
use parking_lot::{Mutex, RwLock};

use super::hold_index::HoldIndex;
use crate::{
    Digest,
    disk::{file_stat::FileStat, record::Entry},
};

pub(crate) struct MetadataCache {
    entries: Mutex<LruCache<Digest, (FileStat, Arc<Entry>)>>,
    modules: Mutex<LruCache<Digest, Arc<RwLock<ModuleState>>>>,
    pub(crate) holds: Mutex<HoldIndex>,
}

/// What this process knows about one module's file.
#[derive(Default)]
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
