//! The [`Store`] type, with its lookups, listings and locks.

pub(crate) mod copy;
mod download_lock;
pub(crate) mod evidence;
mod find;
pub(crate) mod hold;
mod hold_index;
mod inventory;
pub(crate) mod lock;
mod lookup;
pub(crate) mod metadata_cache;
pub(crate) mod scan;

use std::{
    path::{Path, PathBuf},
    sync::{Arc, atomic::AtomicU64},
    time::Duration,
};

pub use self::{
    copy::MarkedCopy,
    download_lock::DownloadLock,
    inventory::{Listing, Listings, Usage},
};
use self::{lock::LockQueue, metadata_cache::MetadataCache};
use crate::{Digest, Error, disk::paths::Paths, error::DiskResult};

/// A cache directory. Clones share the metadata that this process has cached in memory.
#[derive(Clone)]
pub struct Store {
    pub(crate) paths: Arc<Paths>,
    pub(crate) limits: Limits,
    pub(crate) metadata_cache: Arc<MetadataCache>,
    pub(crate) evictions: Arc<AtomicU64>,
    lock_queue: Arc<LockQueue>,
    pub(crate) takes_leases: bool,
}

/// Bounds on a [`Store`].
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub struct Limits {
    /// The bytes of all modules together. The default is 1 GiB.
    pub max_cache_size: u64,
    /// The bytes of one module. The default is 256 MiB.
    pub max_module_size: u64,
    /// [`Store::sweep`] evicts modules that were unused for this long.
    pub expiry: Option<Duration>,
    /// A wait for the cache's lock fails when its holder shows no progress for this long. A lock
    /// that changes hands never times out. The default is 15 seconds.
    pub lock_timeout: Duration,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            max_cache_size: 1 << 30,
            max_module_size: 256 << 20,
            expiry: None,
            lock_timeout: Duration::from_secs(15),
        }
    }
}

/// A valid module on disk.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Module {
    /// The digest of the module.
    pub digest: Digest,
    /// The size of the module in bytes.
    pub size: u64,
    /// The absolute path of a read-only file, which never holds other bytes.
    pub path: PathBuf,
}

impl Store {
    /// Opens `dir` without touching it. The first write creates it.
    pub fn open(dir: impl AsRef<Path>, limits: Limits) -> Result<Self, Error> {
        let dir = std::path::absolute(&dir).context("locate", dir.as_ref())?;
        Ok(Self {
            paths: Arc::new(Paths::new(&dir)),
            limits,
            metadata_cache: Arc::new(MetadataCache::new()),
            evictions: Arc::default(),
            lock_queue: Arc::default(),
            takes_leases: true,
        })
    }

    /// Returns a clone for callers that [`hold`](Self::hold) the modules that they use. The clone's
    /// lookups write nothing, so they neither protect a module nor count as a use. A module that
    /// the clone commits is safe from eviction until a hold lists it, for a minute at most.
    #[must_use]
    pub fn without_leases(&self) -> Self {
        Self { takes_leases: false, ..self.clone() }
    }

    /// The bounds that the store was opened with.
    pub fn limits(&self) -> Limits {
        self.limits
    }
}
