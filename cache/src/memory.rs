//! What a process has learnt about a store, and the lookups that need nothing more.
//!
//! The files are the truth, so a [`Stamp`] guards each fact here.

use std::{
    num::NonZeroUsize,
    sync::{Arc, atomic::AtomicU64},
    time::SystemTime,
};

use lru::LruCache;
use parking_lot::{Mutex, RwLock};

use crate::{
    Digest, Entry, Module, Name, Store, hold_index::HoldIndex, lease, lock::LockQueue, stamp::Stamp,
};

impl Store {
    /// [`entry`](Self::entry) that never blocks. `None` means only that it would have to.
    pub fn entry_at_hand(&self, name: &Name) -> Option<Arc<Entry>> {
        let stamp = Stamp::at_hand(&self.layout.records.path(&name.key))?;
        self.memory.entry(&name.key, stamp).filter(|entry| entry.is_of(name))
    }

    /// [`module`](Self::module) that never blocks. `None` means only that it would have to.
    pub fn module_at_hand(&self, digest: &Digest) -> Option<Module> {
        let Seen { intact, leased, .. } = *self.memory.modules.lock().get(digest)?.try_read()?;
        let path = self.layout.modules.path(digest);
        let stamp = Stamp::at_hand(&path).filter(|stamp| intact == Some(*stamp))?;
        (!self.takes_leases || !lease::is_due(leased?)).then_some(Module {
            digest: *digest,
            size: stamp.size,
            path,
        })
    }
}

pub(crate) struct Memory {
    entries: Mutex<LruCache<Digest, (Stamp, Arc<Entry>)>>,
    modules: Mutex<LruCache<Digest, Arc<RwLock<Seen>>>>,
    pub(crate) evictions: AtomicU64,
    pub(crate) holds: Mutex<HoldIndex>,
    pub(crate) lock_queue: Arc<LockQueue>,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Seen {
    pub(crate) intact: Option<Stamp>,
    pub(crate) damaged: Option<Stamp>,
    pub(crate) leased: Option<SystemTime>,
}

impl Memory {
    pub(crate) fn new() -> Self {
        Self {
            entries: Mutex::new(LruCache::sparse(REMEMBERED)),
            modules: Mutex::new(LruCache::sparse(REMEMBERED)),
            evictions: AtomicU64::new(0),
            holds: Mutex::default(),
            lock_queue: Arc::default(),
        }
    }

    pub(crate) fn entry(&self, key: &Digest, stamp: Stamp) -> Option<Arc<Entry>> {
        self.entries.lock().get(key).filter(|(known, _)| *known == stamp).map(|it| it.1.clone())
    }

    pub(crate) fn keep_entry(&self, key: Digest, stamp: Stamp, entry: Arc<Entry>) {
        self.entries.lock().put(key, (stamp, entry));
    }

    pub(crate) fn slot(&self, digest: &Digest) -> Arc<RwLock<Seen>> {
        self.modules.lock().get_or_insert(*digest, Arc::default).clone()
    }
}

const REMEMBERED: NonZeroUsize = NonZeroUsize::new(8192).unwrap();
