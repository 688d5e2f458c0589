//! Writes that evict and go on when the volume is full.

use std::{
    fs::{self, File},
    io::{ErrorKind, Write},
    path::Path,
    time::Duration,
};

use tempfile::NamedTempFile;

use crate::{
    Digest, Error, Store, error::DiskResult, evict::Goal, lock::StoreLock, room::MAX_RESERVE, temp,
};

#[derive(Clone, Copy)]
pub(crate) struct Writer<'a> {
    store: &'a Store,
    /// The modules that the write is about, which must not give way to it.
    keep: &'a [Digest],
    lock: Option<&'a StoreLock<'a>>,
    may_wait: bool,
}

impl Store {
    pub(crate) fn writer<'a>(&'a self, keep: &'a [Digest]) -> Writer<'a> {
        Writer { store: self, keep, lock: None, may_wait: true }
    }
}

impl<'a> Writer<'a> {
    /// For a caller that has the lock already.
    pub(crate) fn under(self, lock: &'a StoreLock<'a>) -> Self {
        Self { lock: Some(lock), ..self }
    }

    /// Reports a full volume rather than wait for a stopped process.
    pub(crate) fn without_waiting(self) -> Self {
        Self { may_wait: false, ..self }
    }

    /// A file that holds `contents` durably.
    pub(crate) fn write_temp(self, contents: &[u8]) -> Result<NamedTempFile, Error> {
        self.retry(contents.len() as u64, || {
            let file = temp::create(&self.store.layout)?;
            (file.as_file().write_all(contents).and_then(|()| file.as_file().sync_all()))
                .doing("write", file.path())?;
            Ok(file)
        })
    }

    /// Goes on after the last byte that fitted.
    pub(crate) fn append(self, file: &NamedTempFile, mut bytes: &[u8]) -> Result<(), Error> {
        while !bytes.is_empty() {
            let write = || match file.as_file().write(bytes) {
                Ok(0) => Err(ErrorKind::WriteZero.into()),
                Err(cause) if cause.kind() == ErrorKind::Interrupted => Ok(0),
                other => other,
            };
            bytes = &bytes[self.retry(0, || write().doing("write", file.path()))?..];
        }
        Ok(())
    }

    pub(crate) fn rename(self, file: NamedTempFile, to: &Path) -> Result<File, Error> {
        self.retry(0, || fs::rename(file.path(), to).doing("commit", to))?;
        file.keep().map(|(file, _)| file).map_err(|failed| failed.error).doing("commit", to)
    }

    /// Repeats a `write` of at least so many bytes for as long as eviction makes room for it.
    pub(crate) fn retry<T>(
        self,
        bytes: u64,
        mut write: impl FnMut() -> Result<T, Error>,
    ) -> Result<T, Error> {
        for round in 0..MAX_ROUNDS {
            match write() {
                Err(error) if is_volume_full(&error) => match self.free(bytes, round) {
                    Ok(true) => {}
                    Err(locked @ Error::Locked { .. }) if self.may_wait => return Err(locked),
                    _ => return Err(error),
                },
                other => return other,
            }
        }
        write()
    }

    /// Evicts so that the volume's reserve stays free. Returns whether it is.
    pub(crate) fn keep_reserve(self) -> bool {
        let goal = || self.store.volume().map(|it| it.goal(0)).filter(|goal| goal.wanted > 0);
        let evict = |lock: &StoreLock<'_>| match goal() {
            Some(goal) => Ok(self.evict_towards(lock, goal, 0)? >= goal.wanted),
            None => Ok(true),
        };
        goal().is_none() || self.without_waiting().locked(evict).unwrap_or(false)
    }

    /// Returns whether the write is worth repeating.
    fn free(self, bytes: u64, round: u32) -> Result<bool, Error> {
        self.locked(|lock| {
            let volume = self.store.volume();
            let (goal, least) = match volume.map(|volume| (volume.goal(bytes), volume.free)) {
                Some((goal, free)) if goal.needed > 0 => (goal, bytes.saturating_sub(free)),
                // Someone else has made room meanwhile.
                Some(_) if round == 0 => return Ok(true),
                // The free space does not show a quota, or a lack of inodes.
                _ => {
                    let reserve = volume.map_or(MAX_RESERVE, |volume| volume.reserve);
                    (Goal { needed: bytes.max(1), wanted: bytes.saturating_add(reserve) }, bytes)
                }
            };
            Ok(self.evict_towards(lock, goal, least)? >= least.max(1))
        })
    }

    /// Settles for the `least` if the goal is out of reach.
    fn evict_towards(self, lock: &StoreLock<'_>, goal: Goal, least: u64) -> Result<u64, Error> {
        match self.store.evict(lock, goal, self.keep)? {
            found if (least.max(1)..goal.needed).contains(&found) => {
                self.store.evict(lock, Goal { needed: found, ..goal }, self.keep)
            }
            found => Ok(found),
        }
    }

    fn locked<T>(self, work: impl FnOnce(&StoreLock<'_>) -> Result<T, Error>) -> Result<T, Error> {
        match self.lock {
            Some(lock) => work(lock),
            None if self.may_wait => work(&self.store.lock()?),
            None => work(&self.store.lock_within(BRIEF_TIMEOUT)?),
        }
    }
}

/// No eviction helps against a limit on the size of files.
fn is_volume_full(error: &Error) -> bool {
    use ErrorKind::{QuotaExceeded, StorageFull};
    matches!(error, Error::Disk { cause, .. } if matches!(cause.kind(), StorageFull | QuotaExceeded))
}

/// Removing files frees nothing while a snapshot has them, and must then not empty the cache.
const MAX_ROUNDS: u32 = 8;
/// Long enough for another commit to finish.
const BRIEF_TIMEOUT: Duration = Duration::from_millis(250);
