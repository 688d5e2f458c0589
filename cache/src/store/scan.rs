//! Collects each module's size, last use, pin and hold, which decide its eviction. This reads no
//! records.

use std::{collections::HashSet, time::SystemTime};

use super::{Store, hold::HoldKind};
use crate::{Digest, Error, disk::lease};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct ModuleStatus {
    pub(crate) digest: Digest,
    pub(crate) size: u64,
    pub(crate) last_used: SystemTime,
    pub(crate) pinned: bool,
    pub(crate) held: Option<HoldKind>,
    /// The module is leased or pending, so a process may be about to open or hold it.
    in_use: bool,
}

impl ModuleStatus {
    pub(crate) fn is_evictable(&self) -> bool {
        !self.pinned && !self.in_use && self.held != Some(HoldKind::Required)
    }
}

impl Store {
    pub(crate) fn scan(&self) -> Result<Vec<ModuleStatus>, Error> {
        let pins: HashSet<Digest> = self.paths.pins.keys()?.into_iter().collect();
        let pending: HashSet<Digest> = self.paths.pending.keys()?.into_iter().collect();
        let (holds, digests) = (self.unexpired_holds()?, self.paths.modules.keys()?);
        let mut modules = Vec::with_capacity(digests.len());
        for digest in &digests {
            let is_pending = pending.contains(digest) && lease::is_pending(&self.paths, digest)?;
            let held = holds.get(digest).copied();
            modules.extend(self.status_of(digest, pins.contains(digest), held, is_pending)?);
        }
        Ok(modules)
    }

    pub(crate) fn scan_one(&self, digest: &Digest) -> Result<Option<ModuleStatus>, Error> {
        let pinned = self.paths.pins.metadata(digest)?.is_some();
        let is_pending = lease::is_pending(&self.paths, digest)?;
        self.status_of(digest, pinned, self.holds()?.get(digest).copied(), is_pending)
    }

    fn status_of(
        &self,
        digest: &Digest,
        pinned: bool,
        held: Option<HoldKind>,
        is_pending: bool,
    ) -> Result<Option<ModuleStatus>, Error> {
        let Some(metadata) = self.paths.modules.metadata(digest)? else { return Ok(None) };
        let used = lease::last_used(&self.paths, digest)?;
        Ok(Some(ModuleStatus {
            digest: *digest,
            size: metadata.len(),
            last_used: used.or(metadata.modified().ok()).unwrap_or(SystemTime::UNIX_EPOCH),
            pinned,
            held,
            in_use: is_pending || used.is_some_and(lease::is_recent),
        }))
    }
}
