//! Opening a store, and looking modules up in it.

use std::{
    fs::File,
    io::{self, BufReader},
    ops::Range,
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
    sync::Arc,
    time::{Duration, SystemTime},
};

use crate::{
    Digest, Entry, Error, Hasher, Name, Provenance,
    error::DiskResult,
    layout::{Layout, Shelf},
    lease,
    lock::StoreLock,
    memory::{Memory, Seen},
    record::Record,
    stamp::Stamp,
};

/// A cache directory. Clones share what this process has learnt about it.
#[derive(Clone)]
pub struct Store {
    pub(crate) layout: Arc<Layout>,
    pub(crate) limits: Limits,
    pub(crate) memory: Arc<Memory>,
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
    /// [`Store::sweep`] drops modules that were unused for this long.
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
    /// The digest of its bytes.
    pub digest: Digest,
    /// Its size in bytes.
    pub size: u64,
    /// The absolute path of a read-only file, which never holds other bytes.
    pub path: PathBuf,
}

impl Store {
    /// Opens `dir` without touching it. The first write creates it.
    pub fn open(dir: impl AsRef<Path>, limits: Limits) -> Result<Self, Error> {
        let dir = std::path::absolute(&dir).doing("locate", dir.as_ref())?;
        Ok(Self {
            layout: Arc::new(Layout::new(&dir)),
            limits,
            memory: Arc::new(Memory::new()),
            takes_leases: true,
        })
    }

    /// A clone for callers that [`hold`](Self::hold) what they use. Its lookups write nothing, and
    /// neither protect a module nor count as a use. What it commits is safe from eviction until a
    /// hold lists it, for a minute at most.
    #[must_use]
    pub fn without_leases(&self) -> Self {
        Self { takes_leases: false, ..self.clone() }
    }

    /// The bounds that the store was opened with.
    pub fn limits(&self) -> Limits {
        self.limits
    }

    /// What `name` last resolved to, in any process.
    pub fn entry(&self, name: &Name) -> Option<Arc<Entry>> {
        self.read_entry(&self.layout.records, name.key).filter(|entry| entry.is_of(name))
    }

    /// An entry, current or replaced, in the scope of `name` whose index,
    /// manifest or module has `digest`.
    pub fn entry_by_digest(&self, name: &Name, digest: &Digest) -> Option<Arc<Entry>> {
        self.read_entry(&self.layout.aliases, name.alias(digest))
            .filter(|entry| entry.has_digest(digest))
    }

    /// What was committed with an entry that was found for `name`.
    pub fn provenance(&self, name: &Name, entry: &Entry) -> Option<Provenance> {
        let aliases = entry.digests().map(|digest| self.layout.aliases.path(&name.alias(&digest)));
        let paths = [self.layout.records.path(&entry.key)].into_iter().chain(aliases);
        let mut records = paths.filter_map(|path| Record::read(&path));
        records
            .find(|record| Entry::from(record.clone()).digests().eq(entry.digests()))
            .map(Into::into)
    }

    /// Hands a module out: checks it, and keeps it from eviction for a minute.
    ///
    /// The file is hashed the first time and after any change. A damaged one
    /// is dropped and counts as absent.
    pub fn module(&self, digest: &Digest) -> Result<Option<Module>, Error> {
        let Some(mut metadata) = self.layout.modules.metadata(digest)? else {
            return Ok(None);
        };
        // Held throughout, so that many callers of one module hash it once.
        let slot = self.memory.slot(digest);
        let mut seen = slot.write();
        if self.takes_leases && seen.leased.is_none_or(lease::is_due) {
            seen.leased = Some(SystemTime::now());
            if let Err(error) = lease::renew(&self.layout, digest) {
                tracing::debug!(%error, "serving without a lease");
            }
            // An eviction may have come just before the lease.
            match self.layout.modules.metadata(digest)? {
                Some(current) => metadata = current,
                None => return Ok(None),
            }
        }
        let stamp = Stamp::from(&metadata);
        if !self.is_still_intact(digest, stamp, &mut seen)? {
            // While the lock is taken the file stays. It is never served, and a commit replaces it.
            if seen.damaged == Some(stamp)
                && let Err(error) = self.try_lock().and_then(|lock| {
                    lock.map_or(Ok(()), |lock| self.drop_damaged(&lock, digest, stamp))
                })
            {
                tracing::warn!(%error, "cannot drop a damaged module");
            }
            return Ok(None);
        }
        Ok(Some(self.describe(digest, metadata.len())))
    }

    /// Hands a module out as [`module`](Self::module) does, and gives its bytes within `range`.
    /// They are right even if the file is damaged meanwhile.
    pub fn read(&self, digest: &Digest, range: Range<u64>) -> Result<Option<Vec<u8>>, Error> {
        // A file that changed under the first read may be a good copy from another process.
        for _ in 0..2 {
            let Some(Module { path, size, .. }) = self.module(digest)? else { break };
            let intact = self.memory.slot(digest).read().intact;
            let Some(file) = File::open(&path).if_present("open", &path)? else { continue };
            let mut bytes = vec![0; range.end.min(size).saturating_sub(range.start) as usize];
            let read = file.read_exact_at(&mut bytes, range.start);
            if intact == Some(Stamp::from(&file.metadata().doing("examine", &path)?)) {
                return read.doing("read", &path).map(|()| Some(bytes));
            }
        }
        Ok(None)
    }

    /// Like [`module`](Self::module), but writes nothing: no lease, and no repair.
    pub fn inspect(&self, digest: &Digest) -> Result<Option<Module>, Error> {
        let Some(metadata) = self.layout.modules.metadata(digest)? else {
            return Ok(None);
        };
        let intact = self.is_still_intact(
            digest,
            Stamp::from(&metadata),
            &mut self.memory.slot(digest).write(),
        )?;
        Ok(intact.then(|| self.describe(digest, metadata.len())))
    }

    fn is_still_intact(
        &self,
        digest: &Digest,
        stamp: Stamp,
        seen: &mut Seen,
    ) -> Result<bool, Error> {
        if seen.intact != Some(stamp) && seen.damaged != Some(stamp) {
            (seen.intact, seen.damaged) = match self.hash_module(digest) {
                Ok(Some(actual)) if actual == *digest => (Some(stamp), None),
                Ok(Some(_)) => {
                    tracing::warn!(module = %digest, "the cached file does not match its digest");
                    (None, Some(stamp))
                }
                Ok(None) => (None, None),
                // A bad block needs a new pull. The fault may also pass, so the file stays.
                Err(error @ Error::Disk { action: "read", .. }) => {
                    tracing::warn!(%error, "a cached module counts as absent");
                    (None, None)
                }
                Err(error) => return Err(error),
            };
        }
        Ok(seen.intact == Some(stamp))
    }

    pub(crate) fn describe(&self, digest: &Digest, size: u64) -> Module {
        Module { digest: *digest, size, path: self.layout.modules.path(digest) }
    }

    /// The digest of what is in a module's file, if there is one.
    pub(crate) fn hash_module(&self, digest: &Digest) -> Result<Option<Digest>, Error> {
        let path = self.layout.modules.path(digest);
        let Some(file) = File::open(&path).if_present("open", &path)? else {
            return Ok(None);
        };
        let mut hasher = Hasher::default();
        io::copy(&mut BufReader::with_capacity(128 << 10, file), &mut hasher)
            .doing("read", &path)?;
        Ok(Some(hasher.finish()))
    }

    /// Records, lease and pin stay, so that the module comes back as it was.
    pub(crate) fn drop_damaged(
        &self,
        lock: &StoreLock<'_>,
        digest: &Digest,
        damaged: Stamp,
    ) -> Result<(), Error> {
        // Another process may have put a good copy there meanwhile.
        if self.layout.modules.metadata(digest)?.as_ref().map(Stamp::from) == Some(damaged) {
            lock.set_size(None);
            self.layout.modules.remove(digest)?;
        }
        Ok(())
    }

    fn read_entry(&self, shelf: &Shelf, key: Digest) -> Option<Arc<Entry>> {
        let stamp = Stamp::from(&shelf.metadata(&key).ok()??);
        if let Some(entry) = self.memory.entry(&key, stamp) {
            return Some(entry);
        }
        let entry = Arc::new(Entry::read(&shelf.path(&key))?);
        self.memory.keep_entry(key, stamp, entry.clone());
        Some(entry)
    }
}
