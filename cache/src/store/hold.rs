//! Reads holds. A hold lists the modules that one owner, such as a plugin, needs.
//!
//! Like a pin, a hold keeps modules from eviction. Unlike a pin, it expires unless it is renewed.

use std::{fs, time::Duration};

use super::Store;
use crate::{
    Digest, Error,
    disk::{lease, uptime},
    error::DiskResult,
};

/// How a hold lists a module. A module with a greater value is evicted first.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum HoldKind {
    Required,
    /// An older version, kept for rollbacks. The number counts the newer spare versions in the
    /// hold.
    Spare(usize),
}

impl Store {
    /// Whether the hold of `owner` needs renewing: it is missing, or its mtime is an hour or more
    /// from now.
    pub fn hold_needs_renewal(&self, owner: &Digest) -> bool {
        let file = self.paths.holds.metadata(owner).ok().flatten();
        file.and_then(|file| file.modified().ok())
            .is_none_or(|at| lease::distance_from_now(at) >= RENEW_AFTER)
    }

    pub(crate) fn read_hold(&self, owner: &Digest) -> Result<Vec<(Digest, HoldKind)>, Error> {
        let path = self.paths.holds.path(owner);
        let lines = fs::read(&path).if_present("read", &path)?.unwrap_or_default();
        let mut spares = (0..).map(HoldKind::Spare);
        let parse = |line: &str| match line.strip_prefix(SPARE_PREFIX) {
            Some(digest) => digest.parse().ok().zip(spares.next()),
            None => Some((line.parse().ok()?, HoldKind::Required)),
        };
        Ok(String::from_utf8_lossy(&lines).lines().filter_map(parse).collect())
    }

    pub(crate) fn is_hold_expired(&self, owner: &Digest) -> Result<bool, Error> {
        Ok(self.paths.holds.metadata(owner)?.is_some_and(|file| self.is_expired(owner, &file)))
    }

    /// Holds expire because the owner may be a pod that was deleted long ago. If the monotonic
    /// clock shows a recent renewal, the wall clock has jumped, and the hold stays.
    pub(super) fn is_expired(&self, owner: &Digest, hold: &fs::Metadata) -> bool {
        hold.modified().is_ok_and(|renewed| renewed.elapsed().is_ok_and(|age| age > EXPIRE_AFTER))
            && !fs::File::open(self.paths.holds.path(owner))
                .is_ok_and(|file| uptime::is_within(&file, 2 * RENEW_AFTER))
    }
}

pub(crate) const SPARE_PREFIX: &str = "spare ";
const RENEW_AFTER: Duration = Duration::from_secs(3600);
const EXPIRE_AFTER: Duration = Duration::from_secs(7 * 86_400);
