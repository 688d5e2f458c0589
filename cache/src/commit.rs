//! The order of writes: the module is durable before any record names it.

use std::{fs, panic::resume_unwind, thread, time::SystemTime};

use tempfile::NamedTempFile;

use crate::{
    Digest, Entry, Error, Module, Name, Provenance, Staged, Store, error::DiskResult, lease,
    memory::Seen, record::Record, stamp::Stamp, writer::Writer,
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
        if !self.is_absent(&digest)? {
            self.protect_until_held(&digest);
        }
        if let Some(module) = self.module(&digest)? {
            self.link(&module, name, provenance)?;
            return Ok(module);
        }
        let keep = [digest];
        let writer = self.writer(&keep);
        // All that can fill the disk is written before anything is changed.
        let record = thread::scope(|scope| {
            // Side by side, the two syncs share their wait for the disk.
            let sync =
                thread::Builder::new().spawn_scoped(scope, || staged.file.as_file().sync_all());
            let record = self.draft(writer, Record::new(name, digest, provenance));
            let synced =
                sync.and_then(|sync| sync.join().unwrap_or_else(|panic| resume_unwind(panic)));
            synced.doing("sync", staged.file.path()).and(record)
        })?;

        let module = self.describe(&digest, staged.size);
        let lock = self.lock()?;
        let writer = writer.under(&lock);
        // A damaged file may be there, or a good one from another process.
        let replaced = self.layout.modules.metadata(&digest)?.map_or(0, |found| found.len());
        if replaced < module.size {
            self.make_room(&lock, module.size - replaced, &keep)?;
        }
        let leased = self.takes_leases.then(SystemTime::now);
        let protect = if self.takes_leases { lease::renew } else { lease::mark_pending };
        writer.retry(0, || protect(&self.layout, &digest))?;
        let placed = writer.rename(staged.file, &module.path)?;
        lock.set_size(lock.size().map(|size| (size + module.size).saturating_sub(replaced)));
        lock.report_progress();
        let intact = placed.metadata().ok().as_ref().map(Stamp::from);
        writer.keep_reserve();
        self.publish(writer, record, name)?;
        drop(lock);

        *self.memory.slot(&digest).write() = Seen { intact, damaged: None, leased };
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
        let current = Record::read(&self.layout.records.path(&name.key));
        let is_unchanged = current.as_ref() == Some(&record);
        let entry = Entry::from(record.clone());
        if is_unchanged && entry.digests().all(|digest| self.has_alias(name, &digest, &entry)) {
            return Ok(());
        }
        let keep = [record.module];
        let writer = self.writer(&keep);
        if current.is_some_and(|current| Entry::from(current).digests().eq(entry.digests())) {
            // The name leads where it did, so no removal can be misled and the lock is not needed.
            let writer = writer.without_waiting();
            self.publish(writer, self.draft(writer, record)?, name)?;
        } else {
            self.protect_until_held(&record.module);
            let draft = self.draft(writer, record)?;
            self.publish(writer.under(&self.lock()?), draft, name)?;
        }
        self.layout.records.sync()
    }

    /// For a module that is there already, and which a lookup without a lease has not protected.
    fn protect_until_held(&self, module: &Digest) {
        if !self.takes_leases
            && let Err(error) = lease::mark_pending(&self.layout, module)
        {
            tracing::debug!(%error, "the module is unprotected until it is held");
        }
    }

    fn draft(&self, writer: Writer<'_>, record: Record) -> Result<Draft, Error> {
        let json = serde_json::to_vec(&record).map_err(Into::into);
        let file = writer.write_temp(&json.doing("write", &self.layout.temp)?)?;
        self.layout.sync()?;
        Ok(Draft { file, entry: record.into() })
    }

    fn has_alias(&self, name: &Name, digest: &Digest, entry: &Entry) -> bool {
        self.entry_by_digest(name, digest).is_some_and(|known| known.module == entry.module)
    }

    fn publish(&self, writer: Writer<'_>, draft: Draft, name: &Name) -> Result<(), Error> {
        // Also for a module that was there: its writer may have died before this step.
        self.layout.modules.sync()?;
        for digest in draft.entry.digests() {
            if !self.has_alias(name, &digest, &draft.entry) {
                // Without its alias a digest costs a request, so this may fail.
                let alias = name.alias(&digest);
                let path = self.layout.aliases.path(&alias);
                let link = || fs::hard_link(draft.file.path(), &path).doing("link", &path);
                let linked = self.layout.aliases.remove(&alias).and_then(|_| writer.retry(0, link));
                if let Err(error) = linked {
                    tracing::debug!(%error, "no alias for a digest");
                }
            }
        }
        writer.rename(draft.file, &self.layout.records.path(&name.key)).map(drop)
    }
}

/// A record that is durable, but not in place yet.
struct Draft {
    file: NamedTempFile,
    entry: Entry,
}
