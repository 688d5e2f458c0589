//! Removes the records and aliases that point at modules.
//!
//! Finding them reads every record without the lock, so each is checked again as it is removed. A
//! record that cannot be read is never removed.

use std::{collections::HashMap, fs, path::Path};

use crate::{
    Digest, Error,
    disk::{
        record::{Record, RecordFile},
        temp,
    },
    store::{Store, lock::StoreLock, scan::ModuleStatus},
};

/// The keys of the records and aliases that point at each of some modules.
pub(super) struct RecordKeys(HashMap<Digest, Vec<Digest>>);

impl RecordKeys {
    pub(super) fn of(&self, module: &Digest) -> &[Digest] {
        self.0.get(module).map(Vec::as_slice).unwrap_or_default()
    }
}

impl Store {
    /// Reads every record, and calls `on_progress` now and then.
    pub(super) fn record_keys_of<'a>(
        &self,
        modules: impl Iterator<Item = &'a ModuleStatus>,
        on_progress: impl Fn(),
    ) -> Result<RecordKeys, Error> {
        let mut by_module: HashMap<_, _> =
            modules.map(|module| (module.digest, Vec::new())).collect();
        for dir in self.record_dirs() {
            for (index, key) in dir.keys()?.into_iter().enumerate() {
                if index % 256 == 0 {
                    on_progress();
                }
                let record = Record::read(&dir.path(&key));
                if let Some(keys) = record.and_then(|record| by_module.get_mut(&record.module)) {
                    keys.push(key);
                }
            }
        }
        Ok(RecordKeys(by_module))
    }

    /// Removes those of `keys` that still lead to `module`, and their signatures.
    pub(super) fn remove_records_of(
        &self,
        _: &StoreLock<'_>,
        module: &Digest,
        keys: &[Digest],
    ) -> Result<(), Error> {
        for key in keys {
            for dir in self.record_dirs() {
                let points_at_module = |path: &Path| {
                    Ok(Record::read(path).is_some_and(|record| record.module == *module))
                };
                if self.remove_record_if(&dir.path(key), points_at_module)? {
                    self.remove_evidence(key)?;
                }
            }
        }
        Ok(())
    }

    /// Removes the records and aliases for whose module `is_unwanted` is true. For a damaged
    /// record, `is_unwanted` gets `None`.
    pub(super) fn remove_records_if(
        &self,
        is_unwanted: impl Fn(Option<&Digest>) -> Result<bool, Error>,
    ) -> Result<(), Error> {
        for dir in self.record_dirs() {
            let should_remove = |path: &Path| match Record::load(path) {
                Ok(RecordFile::Valid(record)) => is_unwanted(Some(&record.module)),
                Ok(RecordFile::Damaged) => is_unwanted(None),
                Ok(RecordFile::Absent) | Err(_) => Ok(false),
            };
            let mut keys = Vec::new();
            for key in dir.keys()? {
                if should_remove(&dir.path(&key))? {
                    keys.push(key);
                }
            }
            self.in_batches(&keys, |_, key| {
                self.remove_record_if(&dir.path(key), should_remove).map(drop)
            })?;
        }
        self.remove_orphaned_evidence()
    }

    /// Limits the records of each module, since any number of URLs can point at one module and
    /// `max_cache_size` does not count records. The oldest and the newest stay, so that a flood of
    /// new URLs does not push out those in real use.
    pub(super) fn trim_records(&self, modules: usize) -> Result<(), Error> {
        for dir in self.record_dirs() {
            let keys = dir.keys()?;
            if keys.len() <= MAX_PER_MODULE + USUAL_PER_MODULE * modules {
                continue;
            }
            let modified = |path: &Path| fs::metadata(path).and_then(|file| file.modified()).ok();
            let mut by_module: HashMap<_, Vec<_>> = HashMap::new();
            for key in keys {
                if let Ok(record) = Record::load(&dir.path(&key)) {
                    let module = record.valid().map(|record| record.module);
                    by_module.entry(module).or_default().push((modified(&dir.path(&key)), key));
                }
            }
            for records in by_module.values_mut().filter(|records| records.len() > MAX_PER_MODULE) {
                records.sort_unstable();
                let middle = &records[MAX_PER_MODULE / 2..records.len() - MAX_PER_MODULE / 2];
                self.in_batches(middle, |_, (mtime, key)| {
                    self.remove_record_if(&dir.path(key), |path| Ok(modified(path) == *mtime))
                        .map(drop)
                })?;
            }
        }
        Ok(())
    }

    /// [`Store::link`] may replace the record at any moment, and the new record must then stay.
    fn remove_record_if(
        &self,
        path: &Path,
        should_remove: impl Fn(&Path) -> Result<bool, Error>,
    ) -> Result<bool, Error> {
        Ok(should_remove(path)?
            && temp::remove_unless(&self.paths, path, |moved| Ok(!should_remove(moved)?))?)
    }
}

const MAX_PER_MODULE: usize = 1000;
/// While modules have no more records than this on average, a sweep does not read the records.
const USUAL_PER_MODULE: usize = 4;
