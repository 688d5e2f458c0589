//! What decides whether a module stays. This reads no record.

use std::{collections::HashSet, time::SystemTime};

use crate::{Digest, Error, Store, hold::Held, lease};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Scanned {
    pub(crate) digest: Digest,
    pub(crate) size: u64,
    pub(crate) last_used: SystemTime,
    pub(crate) pinned: bool,
    pub(crate) held: Option<Held>,
    /// Someone may be about to open it, or to hold it.
    in_use: bool,
}

impl Scanned {
    pub(crate) fn is_evictable(&self) -> bool {
        !self.pinned && !self.in_use && self.held != Some(Held::Required)
    }
}

impl Store {
    pub(crate) fn scan(&self) -> Result<Vec<Scanned>, Error> {
        let pins: HashSet<Digest> = self.layout.pins.keys()?.into_iter().collect();
        let pending: HashSet<Digest> = self.layout.pending.keys()?.into_iter().collect();
        let (holds, digests) = (self.live_holds()?, self.layout.modules.keys()?);
        let mut modules = Vec::with_capacity(digests.len());
        for digest in &digests {
            let is_pending = pending.contains(digest) && lease::is_pending(&self.layout, digest)?;
            let held = holds.get(digest).copied();
            modules.extend(self.examine(digest, pins.contains(digest), held, is_pending)?);
        }
        Ok(modules)
    }

    pub(crate) fn scan_one(&self, digest: &Digest) -> Result<Option<Scanned>, Error> {
        let pinned = self.layout.pins.metadata(digest)?.is_some();
        let is_pending = lease::is_pending(&self.layout, digest)?;
        self.examine(digest, pinned, self.holds()?.get(digest).copied(), is_pending)
    }

    fn examine(
        &self,
        digest: &Digest,
        pinned: bool,
        held: Option<Held>,
        is_pending: bool,
    ) -> Result<Option<Scanned>, Error> {
        let Some(metadata) = self.layout.modules.metadata(digest)? else { return Ok(None) };
        let used = lease::last_used(&self.layout, digest)?;
        Ok(Some(Scanned {
            digest: *digest,
            size: metadata.len(),
            last_used: used.or(metadata.modified().ok()).unwrap_or(SystemTime::UNIX_EPOCH),
            pinned,
            held,
            in_use: is_pending || used.is_some_and(lease::is_live),
        }))
    }
}
