//! File writes that evict modules and retry when the volume is full.

use std::{
    fs::{self, File},
    io::{ErrorKind, Write},
    path::Path,
    time::Duration,
};

use tempfile::NamedTempFile;

use crate::{
    Digest, Error,
    disk::temp,
    error::DiskResult,
    gc::{evict::EvictionGoal, room::MAX_RESERVE},
    store::{Store, lock::StoreLock},
};

#[derive(Clone, Copy)]
pub(super) struct Writer<'a> {
    store: &'a Store,
    /// The modules that the write is for, which must not be evicted to make room for it.
    keep: &'a [Digest],
    lock: Option<&'a StoreLock<'a>>,
    may_wait: bool,
}

impl Store {
    pub(super) fn writer<'a>(&'a self, keep: &'a [Digest]) -> Writer<'a> {
        Writer { store: self, keep, lock: None, may_wait: true }
    }
}

impl<'a> Writer<'a> {
    /// For a caller that already has the cache's lock.
    pub(super) fn with_lock(self, lock: &'a StoreLock<'a>) -> Self {
        Self { lock: Some(lock), ..self }
    }

    /// Makes a write fail on a full volume, and not wait for a stopped process that has the cache's
    /// lock.
    pub(super) fn without_waiting(self) -> Self {
        Self { may_wait: false, ..self }
    }

    /// Writes `contents` to a new temporary file, and syncs the file.
    pub(super) fn write_temp(self, contents: &[u8]) -> Result<NamedTempFile, Error> {
        self.retry(contents.len() as u64, || {
            let file = temp::create(&self.store.paths)?;
            (file.as_file().write_all(contents).and_then(|()| file.as_file().sync_all()))
                .context("write", file.path())?;
            Ok(file)
        })
    }

    /// Appends `bytes`. After an eviction, the write resumes behind the last byte that fitted.
    pub(super) fn append(self, file: &NamedTempFile, mut bytes: &[u8]) -> Result<(), Error> {
        while !bytes.is_empty() {
            let write = || match file.as_file().write(bytes) {
                Ok(0) => Err(ErrorKind::WriteZero.into()),
                Err(cause) if cause.kind() == ErrorKind::Interrupted => Ok(0),
                other => other,
            };
            bytes = &bytes[self.retry(0, || write().context("write", file.path()))?..];
        }
        Ok(())
    }

    pub(super) fn rename(self, file: NamedTempFile, to: &Path) -> Result<File, Error> {
        self.retry(0, || fs::rename(file.path(), to).context("commit", to))?;
        file.keep().map(|(file, _)| file).map_err(|failed| failed.error).context("commit", to)
    }

    /// Repeats `write` for as long as it fails on a full volume and eviction frees space. `bytes`
    /// is the least that the write needs.
    pub(super) fn retry<T>(
        self,
        bytes: u64,
        mut write: impl FnMut() -> Result<T, Error>,
    ) -> Result<T, Error> {
        for round in 0..MAX_EVICTION_ROUNDS {
            match write() {
                Err(error) if is_volume_full(&error) => match self.evict_for_write(bytes, round) {
                    Ok(true) => {}
                    Err(locked @ Error::Locked { .. }) if self.may_wait => return Err(locked),
                    _ => return Err(error),
                },
                other => return other,
            }
        }
        write()
    }

    /// Evicts until the volume's reserve is free. Returns whether that succeeded.
    pub(super) fn keep_reserve(self) -> bool {
        let goal =
            || self.store.volume().map(|volume| volume.goal(0)).filter(|goal| goal.wanted > 0);
        let evict = |lock: &StoreLock<'_>| match goal() {
            Some(goal) => Ok(self.evict_towards(lock, goal, 0)? >= goal.wanted),
            None => Ok(true),
        };
        goal().is_none() || self.without_waiting().locked(evict).unwrap_or(false)
    }

    /// Evicts after a write has failed on a full volume. Returns whether the write is worth
    /// repeating.
    fn evict_for_write(self, bytes: u64, round: u32) -> Result<bool, Error> {
        self.locked(|lock| {
            let volume = self.store.volume();
            let (goal, minimum) = match volume.map(|volume| (volume.goal(bytes), volume.free)) {
                Some((goal, free)) if goal.needed > 0 => (goal, bytes.saturating_sub(free)),
                // Someone else has made room meanwhile.
                Some(_) if round == 0 => return Ok(true),
                // The volume reports enough free space, so a quota or a lack of inodes is the
                // cause.
                _ => {
                    let reserve = volume.map_or(MAX_RESERVE, |volume| volume.reserve);
                    (
                        EvictionGoal {
                            needed: bytes.max(1),
                            wanted: bytes.saturating_add(reserve),
                        },
                        bytes,
                    )
                }
            };
            Ok(self.evict_towards(lock, goal, minimum)? >= minimum.max(1))
        })
    }

    /// If `goal` is out of reach, evicts all that it can, provided that this frees `minimum` bytes.
    fn evict_towards(
        self,
        lock: &StoreLock<'_>,
        goal: EvictionGoal,
        minimum: u64,
    ) -> Result<u64, Error> {
        match self.store.evict(lock, goal, self.keep)? {
            found if (minimum.max(1)..goal.needed).contains(&found) => {
                self.store.evict(lock, EvictionGoal { needed: found, ..goal }, self.keep)
            }
            found => Ok(found),
        }
    }

    fn locked<T>(self, work: impl FnOnce(&StoreLock<'_>) -> Result<T, Error>) -> Result<T, Error> {
        match self.lock {
            Some(lock) => work(lock),
            None if self.may_wait => work(&self.store.lock()?),
            None => work(&self.store.lock_within(SHORT_LOCK_TIMEOUT)?),
        }
    }
}

/// Leaves out `FileTooLarge`, since eviction does not help against a limit on the size of files.
fn is_volume_full(error: &Error) -> bool {
    use ErrorKind::{QuotaExceeded, StorageFull};
    matches!(error, Error::Disk { cause, .. } if matches!(cause.kind(), StorageFull | QuotaExceeded))
}

/// Removing files frees nothing while a snapshot of the volume has them. This limit keeps a write
/// from emptying the cache in that case.
const MAX_EVICTION_ROUNDS: u32 = 8;
/// Long enough for another commit to finish.
const SHORT_LOCK_TIMEOUT: Duration = Duration::from_millis(250);
