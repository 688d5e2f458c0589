//! The next modules to evict, with their names, as the last scan of a large cache found them.
//!
//! With it, a commit at the limit reads neither every module's lease nor every record, also in a
//! process that has just started. It is only a hint: each line is checked before it is used, and a
//! queue that runs out is made again. The next module is on the last line, so taking it is a
//! truncation, which works on a full volume.

use std::{
    fs::{self, File},
    time::SystemTime,
};

use serde::{Deserialize, Serialize};

use crate::{Digest, Error, Store, lock::StoreLock, names::Names, scan::Scanned};

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Line {
    module: Digest,
    last_used: SystemTime,
    names: Vec<Digest>,
}

/// The modules at the head of the queue.
pub(crate) struct Batch {
    pub(crate) modules: Vec<(Scanned, Vec<Digest>)>,
    /// The length of the file without them.
    rest: usize,
}

impl Store {
    /// `None` if the queue has less than `bytes` that may still be evicted.
    pub(crate) fn read_eviction_queue(
        &self,
        bytes: u64,
        keep: &[Digest],
    ) -> Result<Option<Batch>, Error> {
        let text = fs::read_to_string(&self.layout.eviction_queue).unwrap_or_default();
        let (mut batch, mut found) = (Batch { modules: Vec::new(), rest: text.len() }, 0);
        for line in text.split_inclusive('\n').rev() {
            batch.rest -= line.len();
            let Ok(line) = serde_json::from_str::<Line>(line) else { break };
            let module = self.scan_one(&line.module)?.filter(|it| {
                it.is_evictable() && it.held.is_none() && it.last_used == line.last_used
            });
            if let Some(module) = module.filter(|it| !keep.contains(&it.digest)) {
                found += module.size;
                batch.modules.push((module, line.names));
                if found >= bytes {
                    return Ok(Some(batch));
                }
            }
        }
        Ok(None)
    }

    pub(crate) fn dequeue(&self, _: &StoreLock<'_>, batch: &Batch) {
        let file = File::options().write(true).open(&self.layout.eviction_queue);
        // Lines that stay are passed over, since their modules are gone.
        let _ = file.and_then(|file| file.set_len(batch.rest as u64));
    }

    /// `modules` come in the order of eviction.
    pub(crate) fn write_eviction_queue(
        &self,
        _: &StoreLock<'_>,
        modules: &[Scanned],
        names: &Names,
    ) {
        let line = |it: &Scanned| {
            let names = names.of(&it.digest).to_vec();
            let line = Line { module: it.digest, last_used: it.last_used, names };
            Some(serde_json::to_string(&line).ok()? + "\n")
        };
        let text = || modules.iter().rev().filter_map(line).collect::<String>();
        if modules.len() < MIN_QUEUE_LENGTH
            || fs::write(&self.layout.eviction_queue, text()).is_err()
        {
            self.discard_eviction_queue();
        }
    }

    pub(crate) fn discard_eviction_queue(&self) {
        let _ = fs::remove_file(&self.layout.eviction_queue);
    }
}

pub(crate) const QUEUE_LENGTH: usize = 1024;
/// Scanning so few modules costs next to nothing.
pub(crate) const MIN_QUEUE_LENGTH: usize = 16;
