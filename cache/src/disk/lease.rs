//! Leases, which keep a module from eviction for a minute after each use.
//!
//! Each module has a marker file, whose mtime is the time of the last use by any process. A lookup
//! touches the marker under a shared lock, and then looks for the module. Eviction reads the marker
//! and removes the module under an exclusive lock. So a path that a lookup returns stays valid
//! until the lease ends. If the evicting process is stopped, the lookup goes on without the lock,
//! and that process puts the module back when it resumes.
//!
//! The marker also holds a reading of the monotonic clock, so that a jump of the wall clock ends no
//! lease.

use std::{
    fs::{File, Metadata, TryLockError},
    thread,
    time::{Duration, SystemTime},
};

use super::{paths::Paths, uptime};
use crate::{Digest, Error, error::DiskResult};

const RENEW_AFTER: Duration = Duration::from_secs(1);
const LEASE_DURATION: Duration = Duration::from_secs(60).saturating_add(RENEW_AFTER);

pub(crate) fn renew(paths: &Paths, digest: &Digest) -> Result<(), Error> {
    let path = paths.leases.path(digest);
    let marker = paths.open_marker_in(&paths.leases, digest)?;
    // An eviction has the lock for microseconds, so a longer wait means that its process is
    // stopped.
    for _ in 0..10 {
        if !matches!(marker.try_lock_shared(), Err(TryLockError::WouldBlock)) {
            break;
        }
        thread::sleep(Duration::from_millis(1));
    }
    // Either call updates the mtime. Unlike setting the time, neither needs to own the file, and
    // `set_len` also works on a full disk.
    uptime::write(&marker).or_else(|_| marker.set_len(1)).context("stamp", &path)
}

/// While this guard lives, renewals of the lease wait.
pub(crate) struct RenewalGuard {
    _locked: Option<File>,
}

/// Locks a module's marker for an eviction. Returns `None` if the module is leased.
pub(crate) fn lock_if_unleased(
    paths: &Paths,
    digest: &Digest,
) -> Result<Option<RenewalGuard>, Error> {
    let path = paths.leases.path(digest);
    let marker = match paths.open_marker_in(&paths.leases, digest) {
        // There is no marker, and no room for one.
        Err(error) if error.is_full() => return Ok(Some(RenewalGuard { _locked: None })),
        other => other?,
    };
    let is_unleased = marker.try_lock().is_ok()
        && !touched_at(&marker.metadata().context("examine", &path)?).is_some_and(is_recent)
        && !uptime::is_within(&marker, LEASE_DURATION);
    Ok(is_unleased.then_some(RenewalGuard { _locked: Some(marker) }))
}

/// Protects a module as a lease does, but only until a hold lists the module.
pub(crate) fn mark_pending(paths: &Paths, digest: &Digest) -> Result<(), Error> {
    // Truncating updates the mtime, and needs no free space.
    paths
        .open_marker_in(&paths.pending, digest)?
        .set_len(0)
        .context("stamp", &paths.pending.path(digest))
}

pub(crate) fn is_pending(paths: &Paths, digest: &Digest) -> Result<bool, Error> {
    Ok(paths.pending.metadata(digest)?.is_some_and(|it| it.modified().is_ok_and(is_recent)))
}

pub(crate) fn clear_pending(paths: &Paths, digest: &Digest) {
    // Ignore errors: a marker that stays loses its effect within a minute.
    let _ = paths.pending.remove(digest);
}

pub(crate) fn last_used(paths: &Paths, digest: &Digest) -> Result<Option<SystemTime>, Error> {
    Ok(paths.leases.metadata(digest)?.as_ref().and_then(touched_at))
}

/// Whether a lease that began at `used` would still last.
pub(crate) fn is_recent(used: SystemTime) -> bool {
    distance_from_now(used) < LEASE_DURATION
}

pub(crate) fn needs_renewal(renewed: SystemTime) -> bool {
    distance_from_now(renewed) >= RENEW_AFTER
}

/// When a marker was last touched. An empty marker was only created to be locked, and gives `None`.
pub(crate) fn touched_at(marker: &Metadata) -> Option<SystemTime> {
    marker.modified().ok().filter(|_| marker.len() > 0)
}

/// A time in the future counts like one in the past. Otherwise, setting the clock back would keep
/// every module leased until the clock caught up.
pub(crate) fn distance_from_now(time: SystemTime) -> Duration {
    time.elapsed().unwrap_or_else(|ahead| ahead.duration())
}
