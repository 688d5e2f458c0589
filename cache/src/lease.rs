//! Recency, shared between processes as the mtime of one marker for each module.
//!
//! A lookup stamps the marker under a shared lock and then looks for the
//! module. Eviction reads it and removes the module under an exclusive lock.
//! So a path that was handed out stays until the lease ends. If the evicting process
//! is stopped, a lookup goes on without the lock, and that process later puts the module back.
//!
//! The marker holds a reading of the monotonic clock as well, so that a jump of
//! the wall clock ends no lease.

use std::{
    fs::{File, Metadata, TryLockError},
    thread,
    time::{Duration, SystemTime},
};

use rustix::time::{ClockId, clock_gettime};

use crate::{
    Digest, Error,
    error::DiskResult,
    layout::{Layout, read_number, write_number},
};

const RENEW_AFTER: Duration = Duration::from_secs(1);
const LEASE: Duration = Duration::from_secs(60).saturating_add(RENEW_AFTER);

pub(crate) fn renew(layout: &Layout, digest: &Digest) -> Result<(), Error> {
    let path = layout.leases.path(digest);
    let marker = layout.marker(&layout.leases, digest)?;
    // An eviction takes microseconds.
    for _ in 0..10 {
        if !matches!(marker.try_lock_shared(), Err(TryLockError::WouldBlock)) {
            break;
        }
        thread::sleep(Duration::from_millis(1));
    }
    // Both stamp the file, and unlike setting the time need no ownership. A full disk can truncate.
    write_number(&marker, uptime()).or_else(|_| marker.set_len(1)).doing("stamp", &path)
}

/// Delays renewals for as long as it lives.
pub(crate) struct RenewalGuard {
    _locked: Option<File>,
}

/// `None` if the module is leased.
pub(crate) fn take_if_free(
    layout: &Layout,
    digest: &Digest,
) -> Result<Option<RenewalGuard>, Error> {
    let path = layout.leases.path(digest);
    let marker = match layout.marker(&layout.leases, digest) {
        // There is no marker, and no room for one.
        Err(error) if error.is_full() => return Ok(Some(RenewalGuard { _locked: None })),
        other => other?,
    };
    let free = marker.try_lock().is_ok()
        && !stamped(&marker.metadata().doing("examine", &path)?).is_some_and(is_live)
        && read_number(&marker)
            .is_none_or(|then| !(then..=then.saturating_add(LEASE.as_secs())).contains(&uptime()));
    Ok(free.then_some(RenewalGuard { _locked: Some(marker) }))
}

/// Protects a module like a lease, but only until a hold lists it.
pub(crate) fn mark_pending(layout: &Layout, digest: &Digest) -> Result<(), Error> {
    // Truncating stamps the file, and needs no room.
    layout.marker(&layout.pending, digest)?.set_len(0).doing("stamp", &layout.pending.path(digest))
}

pub(crate) fn is_pending(layout: &Layout, digest: &Digest) -> Result<bool, Error> {
    Ok(layout.pending.metadata(digest)?.is_some_and(|it| it.modified().is_ok_and(is_live)))
}

pub(crate) fn clear_pending(layout: &Layout, digest: &Digest) {
    // A marker that stays loses its effect within a minute.
    let _ = layout.pending.remove(digest);
}

pub(crate) fn last_used(layout: &Layout, digest: &Digest) -> Result<Option<SystemTime>, Error> {
    Ok(layout.leases.metadata(digest)?.as_ref().and_then(stamped))
}

pub(crate) fn is_live(used: SystemTime) -> bool {
    distance(used) < LEASE
}

pub(crate) fn is_due(renewed: SystemTime) -> bool {
    distance(renewed) >= RENEW_AFTER
}

/// An empty marker was only created to be locked.
pub(crate) fn stamped(marker: &Metadata) -> Option<SystemTime> {
    marker.modified().ok().filter(|_| marker.len() > 0)
}

/// Counts both ways, so that a clock set back does not lease everything until it catches up.
pub(crate) fn distance(time: SystemTime) -> Duration {
    time.elapsed().unwrap_or_else(|ahead| ahead.duration())
}

fn uptime() -> u64 {
    clock_gettime(ClockId::Monotonic).tv_sec.unsigned_abs()
}
