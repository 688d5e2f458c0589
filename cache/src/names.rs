//! Finding and removing the records and aliases that lead to modules.
//!
//! Finding reads every record, so it needs no lock. Removing checks each record again under the
//! lock. A record that cannot be read is never removed.

use std::collections::HashMap;

use crate::{
    Digest, Entry, Error, Store,
    layout::Shelf,
    lock::StoreLock,
    record::{Record, Stored},
    scan::Scanned,
};

/// The keys of the records and aliases of some modules.
pub(crate) struct Names(HashMap<Digest, Vec<Digest>>);

impl Names {
    pub(crate) fn of(&self, module: &Digest) -> &[Digest] {
        self.0.get(module).map(Vec::as_slice).unwrap_or_default()
    }
}

impl Store {
    /// Calls `on_progress` now and then.
    pub(crate) fn names_of<'a>(
        &self,
        modules: impl Iterator<Item = &'a Scanned>,
        on_progress: impl Fn(),
    ) -> Result<Names, Error> {
        let mut names: HashMap<_, _> = modules.map(|it| (it.digest, Vec::new())).collect();
        for shelf in self.name_shelves() {
            for (index, key) in shelf.keys()?.into_iter().enumerate() {
                if index % 256 == 0 {
                    on_progress();
                }
                let record = Record::read(&shelf.path(&key));
                if let Some(keys) = record.and_then(|record| names.get_mut(&record.module)) {
                    keys.push(key);
                }
            }
        }
        Ok(Names(names))
    }

    /// Removes those of `keys` that still lead to `module`, and their signatures.
    pub(crate) fn remove_names(
        &self,
        _: &StoreLock<'_>,
        module: &Digest,
        keys: &[Digest],
    ) -> Result<(), Error> {
        for key in keys {
            for shelf in self.name_shelves() {
                if Record::read(&shelf.path(key)).is_some_and(|record| record.module == *module) {
                    shelf.remove(key)?;
                    self.drop_evidence(key)?;
                }
            }
        }
        Ok(())
    }

    /// Removes the records and aliases that are `doomed`, which gets `None` for a damaged one.
    pub(crate) fn remove_records(
        &self,
        doomed: impl Fn(Option<&Digest>) -> Result<bool, Error>,
    ) -> Result<(), Error> {
        for shelf in self.name_shelves() {
            let is_doomed = |key: &Digest| match Record::load(&shelf.path(key)) {
                Ok(Stored::Valid(record)) => doomed(Some(&record.module)),
                Ok(Stored::Damaged) => doomed(None),
                Ok(Stored::Absent) | Err(_) => Ok(false),
            };
            let mut keys = Vec::new();
            for key in shelf.keys()? {
                if is_doomed(&key)? {
                    keys.push(key);
                }
            }
            self.in_batches(&keys, |_, key| {
                if is_doomed(key)? {
                    shelf.remove(key)?;
                }
                Ok(())
            })?;
        }
        self.drop_orphaned_evidence()
    }

    /// Any number of URLs can lead to one module, and `max_cache_size` does not count them. The
    /// oldest names stay beside the newest, so that a flood does not push out those in real use.
    pub(crate) fn trim_names(&self, modules: usize) -> Result<(), Error> {
        for shelf in self.name_shelves() {
            let keys = shelf.keys()?;
            if keys.len() <= MAX_NAMES + USUAL_NAMES * modules {
                continue;
            }
            let written = |key: &Digest| -> Result<_, Error> {
                Ok(shelf.metadata(key)?.and_then(|file| file.modified().ok()))
            };
            let mut names: HashMap<_, Vec<_>> = HashMap::new();
            for key in keys {
                if let Ok(record) = Record::load(&shelf.path(&key)) {
                    let module = record.valid().map(|record| record.module);
                    names.entry(module).or_default().push((written(&key)?, key));
                }
            }
            for names in names.values_mut().filter(|names| names.len() > MAX_NAMES) {
                names.sort_unstable();
                let middle = &names[MAX_NAMES / 2..names.len() - MAX_NAMES / 2];
                self.in_batches(middle, |_, (then, key)| {
                    if written(key)? == *then {
                        shelf.remove(key)?;
                    }
                    Ok(())
                })?;
            }
        }
        Ok(())
    }

    /// Calls `visit` with every entry in `shelves`. A record that cannot be read is an error, since
    /// it might be the one that matters.
    pub(crate) fn visit_entries(
        &self,
        shelves: &[&Shelf],
        mut visit: impl FnMut(Entry),
    ) -> Result<(), Error> {
        for shelf in shelves {
            for key in shelf.keys()? {
                if let Some(record) = Record::load(&shelf.path(&key))?.valid() {
                    visit(record.into());
                }
            }
        }
        Ok(())
    }

    pub(crate) fn name_shelves(&self) -> [&Shelf; 2] {
        [&self.layout.records, &self.layout.aliases]
    }
}

const MAX_NAMES: usize = 1000;
/// While modules have no more on average, a sweep reads no record.
const USUAL_NAMES: usize = 4;
