//! A file that lists the next modules to evict, as the last scan of a large cache found them.
//!
//! With this queue, a commit to a full cache need not read every lease and every record, even in a
//! process that has just started. The queue is only a hint: each line is checked before it is used,
//! and a queue that runs out is rebuilt. The next module is on the last line, so dequeuing
//! truncates the file, which works on a full volume.

use std::{
    fs::{self, File},
    time::SystemTime,
};

use serde::{Deserialize, Serialize};

use super::records::RecordKeys;
use crate::{
    Digest, Error,
    store::{Store, lock::StoreLock, scan::ModuleStatus},
};

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Line {
    module: Digest,
    last_used: SystemTime,
    /// The keys of the module's records and aliases.
    names: Vec<Digest>,
}

/// The next modules in the queue, each with the keys of its records.
pub(super) struct QueueHead {
    pub(super) modules: Vec<(ModuleStatus, Vec<Digest>)>,
    /// The length of the file without the lines of these modules.
    remaining_len: usize,
}

impl Store {
    /// Returns enough modules to free `bytes`, or `None` if the queue has too few that are still
    /// evictable.
    pub(super) fn read_eviction_queue(
        &self,
        bytes: u64,
        keep: &[Digest],
    ) -> Result<Option<QueueHead>, Error> {
        let text = fs::read_to_string(&self.paths.eviction_queue).unwrap_or_default();
        let (mut head, mut found) =
            (QueueHead { modules: Vec::new(), remaining_len: text.len() }, 0);
        for line in text.split_inclusive('\n').rev() {
            head.remaining_len -= line.len();
            let Ok(line) = serde_json::from_str::<Line>(line) else { break };
            let module = self.scan_one(&line.module)?.filter(|module| {
                module.is_evictable() && module.held.is_none() && module.last_used == line.last_used
            });
            if let Some(module) = module.filter(|module| !keep.contains(&module.digest)) {
                found += module.size;
                head.modules.push((module, line.names));
                if found >= bytes {
                    return Ok(Some(head));
                }
            }
        }
        Ok(None)
    }

    pub(super) fn dequeue(&self, _: &StoreLock<'_>, head: &QueueHead) {
        let file = File::options().write(true).open(&self.paths.eviction_queue);
        // Ignore errors: the next reader skips the lines of modules that are gone.
        let _ = file.and_then(|file| file.set_len(head.remaining_len as u64));
    }

    /// `modules` come in the order of eviction.
    pub(super) fn write_eviction_queue(
        &self,
        _: &StoreLock<'_>,
        modules: &[ModuleStatus],
        keys: &RecordKeys,
    ) {
        let line = |module: &ModuleStatus| {
            let names = keys.of(&module.digest).to_vec();
            let line = Line { module: module.digest, last_used: module.last_used, names };
            Some(serde_json::to_string(&line).ok()? + "\n")
        };
        let text = || modules.iter().rev().filter_map(line).collect::<String>();
        if modules.len() < MIN_QUEUE_LENGTH
            || fs::write(&self.paths.eviction_queue, text()).is_err()
        {
            self.discard_eviction_queue();
        }
    }

    pub(crate) fn discard_eviction_queue(&self) {
        let _ = fs::remove_file(&self.paths.eviction_queue);
    }
}

pub(super) const QUEUE_LENGTH: usize = 1024;
/// A cache with fewer evictable modules gets no queue, since scanning it is cheap.
pub(super) const MIN_QUEUE_LENGTH: usize = 16;
