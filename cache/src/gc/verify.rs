//! Checks the whole store for damage.

use crate::{
    Error,
    disk::{
        file_stat::FileStat,
        record::{Record, RecordFile},
    },
    store::{Module, Store},
};

/// What [`Store::verify`] found.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct Verification {
    /// Modules that match their digests.
    pub intact: Vec<Module>,
    /// Modules that do not match their digests. They are removed, unless the directory is
    /// read-only.
    pub damaged: Vec<Module>,
    /// How many records do not parse. They too are removed, unless the directory is read-only.
    pub damaged_records: usize,
    /// The error for each module or record that could not be read. These files stay.
    pub unreadable: Vec<String>,
}

impl Store {
    /// Hashes every module, reads every record, and removes what is damaged.
    pub fn verify(&self) -> Result<Verification, Error> {
        let mut found = Verification::default();
        let unless_read_only = |repair: Result<(), Error>| match repair {
            Err(error) if error.is_read_only() => Ok(()),
            other => other,
        };
        for digest in self.paths.modules.keys()? {
            let Some(metadata) = self.paths.modules.metadata(&digest)? else {
                continue;
            };
            let module = self.module_at(&digest, metadata.len());
            match self.hash_module(&digest) {
                Ok(None) => {}
                Ok(Some(actual)) if actual == digest => found.intact.push(module),
                Ok(Some(_)) => {
                    let stat = FileStat::from(&metadata);
                    unless_read_only(
                        self.lock().and_then(|lock| self.remove_damaged(&lock, &digest, stat)),
                    )?;
                    found.damaged.push(module);
                }
                Err(error) => found.unreadable.push(error.to_string()),
            }
        }
        for key in self.paths.records.keys()? {
            match Record::load(&self.paths.records.path(&key)) {
                Ok(RecordFile::Damaged) => found.damaged_records += 1,
                Ok(RecordFile::Valid(_) | RecordFile::Absent) => {}
                Err(error) => found.unreadable.push(error.to_string()),
            }
        }
        if found.damaged_records > 0 {
            unless_read_only(self.remove_records_if(|module| Ok(module.is_none())))?;
        }
        Ok(found)
    }
}
