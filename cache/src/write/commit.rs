//! The second step in adding a module: moves it into the store, and points a name at it.
//!
//! The module is durable before any record names it, so a crash leaves the old state or the new
//! one.

use std::{fs, panic::resume_unwind, thread, time::SystemTime};

use tempfile::NamedTempFile;

use super::{Staged, writer::Writer};
use crate::{
    Digest, Error,
    disk::{
        file_stat::FileStat,
        lease,
        record::{Entry, Name, Provenance, Record},
    },
    error::DiskResult,
    store::{Module, Store, metadata_cache::ModuleState},
};

impl Store {
    /// Creates and syncs the directories now, so that the first commit does not have to.
    pub fn prepare(&self) -> Result<(), Error> {
        self.paths.create()?;
        self.paths.sync()
    }

    /// Adds a module, evicting others if need be, and points `name` at it.
    /// The module is leased as by [`module`](Self::module).
    pub fn commit(
        &self,
        staged: Staged,
        name: &Name,
        provenance: Provenance,
    ) -> Result<Module, Error> {
        let digest = staged.digest();
        if !self.is_absent(&digest)? {
            self.protect_until_held(&digest);
        }
        if let Some(module) = self.module(&digest)? {
            self.link(&module, name, provenance)?;
            return Ok(module);
        }
        let keep = [digest];
        let writer = self.writer(&keep);
        // Everything that can fill the disk is written before the store is changed.
        let record = thread::scope(|scope| {
            // The module and the record are synced in parallel, so they share one wait for the
            // disk.
            let sync =
                thread::Builder::new().spawn_scoped(scope, || staged.file.as_file().sync_all());
            let record = self.stage_record(writer, Record::new(name, digest, provenance));
            let synced =
                sync.and_then(|sync| sync.join().unwrap_or_else(|panic| resume_unwind(panic)));
            synced.context("sync", staged.file.path()).and(record)
        })?;

        let module = self.module_at(&digest, staged.size);
        let lock = self.lock()?;
        let writer = writer.with_lock(&lock);
        // A damaged file may be there, or a good one from another process.
        let replaced = self.paths.modules.metadata(&digest)?.map_or(0, |found| found.len());
        if replaced < module.size {
            self.make_room(&lock, module.size - replaced, &keep)?;
        }
        let leased = self.takes_leases.then(SystemTime::now);
        let protect = if self.takes_leases { lease::renew } else { lease::mark_pending };
        writer.retry(0, || protect(&self.paths, &digest))?;
        let placed = writer.rename(staged.file, &module.path)?;
        lock.set_size(lock.size().map(|size| (size + module.size).saturating_sub(replaced)));
        lock.report_progress();
        let intact = placed.metadata().ok().as_ref().map(FileStat::from);
        writer.keep_reserve();
        self.commit_record(writer, record, name)?;
        drop(lock);

        *self.metadata_cache.module_state(&digest).write() =
            ModuleState { intact, damaged: None, leased };
        self.paths.records.sync()?;
        Ok(module)
    }

    /// Points `name` at a module that a lookup has just returned.
    pub fn link(&self, module: &Module, name: &Name, provenance: Provenance) -> Result<(), Error> {
        self.replace_record(name, Record::new(name, module.digest, provenance))
    }

    /// Sets [`Entry::version`], if `name` still points at `module`.
    pub fn confirm(&self, module: &Module, name: &Name, version: &str) -> Result<(), Error> {
        match Record::read(&self.paths.records.path(&name.key)) {
            Some(mut record) if record.module == module.digest => {
                record.version = Some(version.to_owned());
                self.replace_record(name, record)
            }
            _ => Ok(()),
        }
    }

    fn replace_record(&self, name: &Name, record: Record) -> Result<(), Error> {
        let current = Record::read(&self.paths.records.path(&name.key));
        let is_unchanged = current.as_ref() == Some(&record);
        let entry = Entry::from(record.clone());
        if is_unchanged && entry.digests().all(|digest| self.has_alias(name, &digest, &entry)) {
            return Ok(());
        }
        let keep = [record.module];
        if current.is_none_or(|current| current.module != record.module) {
            self.protect_until_held(&record.module);
        }
        // This needs no lock, since removals check a record again after they have moved it away.
        let writer = self.writer(&keep).without_waiting();
        self.commit_record(writer, self.stage_record(writer, record)?, name)?;
        self.paths.records.sync()
    }

    /// Protects a module that is already cached, in a store whose lookups take no lease.
    fn protect_until_held(&self, module: &Digest) {
        if !self.takes_leases
            && let Err(error) = lease::mark_pending(&self.paths, module)
        {
            tracing::debug!(%error, "the module is unprotected until it is held");
        }
    }

    fn stage_record(&self, writer: Writer<'_>, record: Record) -> Result<StagedRecord, Error> {
        let json = serde_json::to_vec(&record).map_err(Into::into);
        let file = writer.write_temp(&json.context("write", &self.paths.temp)?)?;
        self.paths.sync()?;
        Ok(StagedRecord { file, entry: record.into() })
    }

    fn has_alias(&self, name: &Name, digest: &Digest, entry: &Entry) -> bool {
        self.entry_by_digest(name, digest).is_some_and(|known| known.module == entry.module)
    }

    fn commit_record(
        &self,
        writer: Writer<'_>,
        record: StagedRecord,
        name: &Name,
    ) -> Result<(), Error> {
        // Sync even if the module was already there, since its writer may have died before syncing.
        self.paths.modules.sync()?;
        for digest in record.entry.digests() {
            if !self.has_alias(name, &digest, &record.entry) {
                // A failure is tolerated: without the alias, a lookup by this digest just asks the
                // source.
                let alias = name.alias(&digest);
                let path = self.paths.aliases.path(&alias);
                let link = || fs::hard_link(record.file.path(), &path).context("link", &path);
                let linked = self.paths.aliases.remove(&alias).and_then(|_| writer.retry(0, link));
                if let Err(error) = linked {
                    tracing::debug!(%error, "no alias for a digest");
                }
            }
        }
        writer.rename(record.file, &self.paths.records.path(&name.key)).map(drop)
    }
}

/// A record that is durable, but not in place yet.
struct StagedRecord {
    file: NamedTempFile,
    entry: Entry,
}
