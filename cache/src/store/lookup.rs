//! Looks up entries and modules, and checks each module against its digest.

use std::{
    fs::File,
    io::{self, BufReader},
    ops::Range,
    os::unix::fs::FileExt,
    sync::Arc,
    time::SystemTime,
};

use super::{Module, Store, lock::StoreLock, metadata_cache::ModuleState};
use crate::{
    Digest, Error, Hasher,
    disk::{
        digest_dir::DigestDir,
        file_stat::FileStat,
        lease,
        record::{Entry, Name, Provenance, Record},
    },
    error::DiskResult,
};

impl Store {
    /// What `name` last resolved to, in any process.
    pub fn entry(&self, name: &Name) -> Option<Arc<Entry>> {
        self.read_entry(&self.paths.records, name.key).filter(|entry| entry.is_of(name))
    }

    /// An entry, current or replaced, in the scope of `name` whose index,
    /// manifest or module has `digest`.
    pub fn entry_by_digest(&self, name: &Name, digest: &Digest) -> Option<Arc<Entry>> {
        self.read_entry(&self.paths.aliases, name.alias(digest))
            .filter(|entry| entry.has_digest(digest))
    }

    /// The provenance that was committed with `entry`, which a lookup of `name` returned.
    pub fn provenance(&self, name: &Name, entry: &Entry) -> Option<Provenance> {
        let aliases = entry.digests().map(|digest| self.paths.aliases.path(&name.alias(&digest)));
        let files = [self.paths.records.path(&entry.key)].into_iter().chain(aliases);
        let mut records = files.filter_map(|path| Record::read(&path));
        records
            .find(|record| Entry::from(record.clone()).digests().eq(entry.digests()))
            .map(Into::into)
    }

    /// Returns a module after checking it, and leases it, which keeps it from eviction for a
    /// minute.
    ///
    /// The file is hashed the first time and after any change. A damaged file is removed and counts
    /// as absent.
    pub fn module(&self, digest: &Digest) -> Result<Option<Module>, Error> {
        let Some(mut metadata) = self.paths.modules.metadata(digest)? else {
            return Ok(None);
        };
        // The state stays locked throughout, so that concurrent callers hash a module only once.
        let shared_state = self.metadata_cache.module_state(digest);
        let mut state = shared_state.write();
        if self.takes_leases && state.leased.is_none_or(lease::needs_renewal) {
            state.leased = Some(SystemTime::now());
            if let Err(error) = lease::renew(&self.paths, digest) {
                tracing::debug!(%error, "serving without a lease");
            }
            // An eviction may have come just before the lease.
            match self.paths.modules.metadata(digest)? {
                Some(current) => metadata = current,
                None => return Ok(None),
            }
        }
        let stat = FileStat::from(&metadata);
        if !self.is_still_intact(digest, stat, &mut state)? {
            // If someone has the cache's lock, the damaged file stays. It is never served, and the
            // next commit replaces it.
            if state.damaged == Some(stat)
                && let Err(error) = self.try_lock().and_then(|lock| {
                    lock.map_or(Ok(()), |lock| self.remove_damaged(&lock, digest, stat))
                })
            {
                tracing::warn!(%error, "cannot drop a damaged module");
            }
            return Ok(None);
        }
        Ok(Some(self.module_at(digest, metadata.len())))
    }

    /// Checks and leases a module as [`module`](Self::module) does, and returns its bytes within
    /// `range`. The bytes are correct even if the file is damaged during the call.
    pub fn read(&self, digest: &Digest, range: Range<u64>) -> Result<Option<Vec<u8>>, Error> {
        self.read_into(digest, range, Vec::new())
    }

    /// Like [`read`](Self::read), but uses the capacity of `bytes`.
    pub fn read_into(
        &self,
        digest: &Digest,
        range: Range<u64>,
        mut bytes: Vec<u8>,
    ) -> Result<Option<Vec<u8>>, Error> {
        // If the file changes during the first read, another process may have put a good one there.
        for _ in 0..2 {
            let Some(Module { path, size, .. }) = self.module(digest)? else { break };
            let intact = self.metadata_cache.module_state(digest).read().intact;
            let Some(file) = File::open(&path).if_present("open", &path)? else { continue };
            bytes.resize(range.end.min(size).saturating_sub(range.start) as usize, 0);
            let read = file.read_exact_at(&mut bytes, range.start);
            if intact == Some(FileStat::from(&file.metadata().context("examine", &path)?)) {
                return read.context("read", &path).map(|()| Some(bytes));
            }
        }
        Ok(None)
    }

    /// Like [`module`](Self::module), but writes nothing: no lease, and no repair.
    pub fn inspect(&self, digest: &Digest) -> Result<Option<Module>, Error> {
        let Some(metadata) = self.paths.modules.metadata(digest)? else {
            return Ok(None);
        };
        let intact = self.is_still_intact(
            digest,
            FileStat::from(&metadata),
            &mut self.metadata_cache.module_state(digest).write(),
        )?;
        Ok(intact.then(|| self.module_at(digest, metadata.len())))
    }

    fn is_still_intact(
        &self,
        digest: &Digest,
        stat: FileStat,
        state: &mut ModuleState,
    ) -> Result<bool, Error> {
        if state.intact != Some(stat) && state.damaged != Some(stat) {
            (state.intact, state.damaged) = match self.hash_module(digest) {
                Ok(Some(actual)) if actual == *digest => (Some(stat), None),
                Ok(Some(_)) => {
                    tracing::warn!(module = %digest, "the cached file does not match its digest");
                    (None, Some(stat))
                }
                Ok(None) => (None, None),
                // A bad disk block calls for a new pull. The error may be temporary, so the file
                // stays.
                Err(error @ Error::Disk { action: "read", .. }) => {
                    tracing::warn!(%error, "a cached module counts as absent");
                    (None, None)
                }
                Err(error) => return Err(error),
            };
        }
        Ok(state.intact == Some(stat))
    }

    pub(crate) fn is_absent(&self, module: &Digest) -> Result<bool, Error> {
        Ok(self.paths.modules.metadata(module)?.is_none())
    }

    pub(crate) fn module_at(&self, digest: &Digest, size: u64) -> Module {
        Module { digest: *digest, size, path: self.paths.modules.path(digest) }
    }

    /// The digest of what is in a module's file, if there is one.
    pub(crate) fn hash_module(&self, digest: &Digest) -> Result<Option<Digest>, Error> {
        let path = self.paths.modules.path(digest);
        let Some(file) = File::open(&path).if_present("open", &path)? else {
            return Ok(None);
        };
        let mut hasher = Hasher::default();
        io::copy(&mut BufReader::with_capacity(128 << 10, file), &mut hasher)
            .context("read", &path)?;
        Ok(Some(hasher.finish()))
    }

    /// Removes only the file. The records, the lease and the pin stay, so that a new pull restores
    /// the module as it was.
    pub(crate) fn remove_damaged(
        &self,
        lock: &StoreLock<'_>,
        digest: &Digest,
        damaged: FileStat,
    ) -> Result<(), Error> {
        // Another process may have put a good copy there meanwhile.
        if self.paths.modules.metadata(digest)?.as_ref().map(FileStat::from) == Some(damaged) {
            lock.set_size(None);
            self.paths.modules.remove(digest)?;
        }
        Ok(())
    }

    fn read_entry(&self, dir: &DigestDir, key: Digest) -> Option<Arc<Entry>> {
        let stat = FileStat::from(&dir.metadata(&key).ok()??);
        if let Some(entry) = self.metadata_cache.entry(&key, stat) {
            return Some(entry);
        }
        let entry = Arc::new(Entry::read(&dir.path(&key))?);
        self.metadata_cache.put_entry(key, stat, entry.clone());
        Some(entry)
    }
}
