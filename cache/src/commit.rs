//! The order of writes: the module is durable before any record names it.

use std::{fs, panic::resume_unwind, thread, time::SystemTime};

use tempfile::NamedTempFile;

use crate::{
    Entry, Error, Module, Name, Provenance, Staged, Store, error::DiskResult, lease, memory::Seen,
    record::Record, stamp::Stamp, temp,
};

impl Store {
    /// Creates the directories ahead of a commit, which would otherwise wait for that.
    pub fn prepare(&self) -> Result<(), Error> {
        self.layout.create()?;
        self.layout.sync()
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
        if let Some(module) = self.module(&digest)? {
            self.link(&module, name, provenance)?;
            return Ok(module);
        }
        // All that can fill the disk is written before anything is changed.
        let record = thread::scope(|scope| {
            // Side by side, the two syncs share their wait for the disk.
            let sync =
                thread::Builder::new().spawn_scoped(scope, || staged.file.as_file().sync_all());
            let record = self.draft(Record::new(name, digest, provenance));
            let synced =
                sync.and_then(|sync| sync.join().unwrap_or_else(|panic| resume_unwind(panic)));
            synced.doing("sync", staged.file.path()).and(record)
        })?;

        let module = self.describe(&digest, staged.size);
        let lock = self.lock()?;
        if self.layout.modules.metadata(&digest)?.is_none() {
            self.make_room(&lock, module.size)?;
        }
        let leased = Some(SystemTime::now());
        lease::renew(&self.layout, &digest)?;
        let placed = temp::rename(staged.file, &module.path)?;
        let intact = placed.metadata().ok().as_ref().map(Stamp::from);
        self.publish(record, name)?;
        drop(lock);

        *self.memory.slot(&digest).write() = Seen { intact, leased };
        self.layout.records.sync()?;
        Ok(module)
    }

    /// Points `name` at a module that the store has just handed out.
    pub fn link(&self, module: &Module, name: &Name, provenance: Provenance) -> Result<(), Error> {
        self.replace(name, Record::new(name, module.digest, provenance))
    }

    /// Sets [`Entry::version`], if `name` still points at `module`.
    pub fn confirm(&self, module: &Module, name: &Name, version: &str) -> Result<(), Error> {
        match Record::read(&self.layout.records.path(&name.key)) {
            Some(mut record) if record.module == module.digest => {
                record.version = Some(version.to_owned());
                self.replace(name, record)
            }
            _ => Ok(()),
        }
    }

    fn replace(&self, name: &Name, record: Record) -> Result<(), Error> {
        let record = self.draft(record)?;
        let lock = self.lock()?;
        self.publish(record, name)?;
        drop(lock);
        self.layout.records.sync()
    }

    fn draft(&self, record: Record) -> Result<Draft, Error> {
        let file = temp::write(&self.layout, serde_json::to_vec(&record).map_err(Into::into))?;
        self.layout.sync()?;
        Ok(Draft { file, entry: record.into() })
    }

    fn publish(&self, draft: Draft, name: &Name) -> Result<(), Error> {
        // Also for a module that was there: its writer may have died before this step.
        self.layout.modules.sync()?;
        for digest in draft.entry.digests() {
            if self
                .entry_by_digest(name, &digest)
                .is_none_or(|known| known.module != draft.entry.module)
            {
                // Without its alias a digest costs a request, so this may fail.
                let alias = name.alias(&digest);
                let path = self.layout.aliases.path(&alias);
                let linked = (self.layout.aliases.remove(&alias))
                    .and_then(|_| fs::hard_link(draft.file.path(), &path).doing("link", &path));
                if let Err(error) = linked {
                    tracing::debug!(%error, "no alias for a digest");
                }
            }
        }
        temp::rename(draft.file, &self.layout.records.path(&name.key)).map(drop)
    }
}

/// A record that is durable, but not in place yet.
struct Draft {
    file: NamedTempFile,
    entry: Entry,
}
