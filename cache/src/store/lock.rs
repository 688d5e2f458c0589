//! The cache's lock, which is taken only to add and remove modules.
//!
//! The threads of a process queue in order of arrival, and the first of them waits in `flock` with
//! the other processes. A wait fails only when one holder shows no progress for a while, so a long
//! queue causes no failure.

use std::{
    cell::Cell,
    collections::VecDeque,
    fs::{File, TryLockError},
    os::unix::fs::MetadataExt,
    path::Path,
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use parking_lot::{Condvar, Mutex, MutexGuard};

use super::Store;
use crate::{
    Error,
    disk::{
        lock_file::{CacheSize, LockFile},
        paths::{Paths, open_marker},
    },
    error::DiskResult,
};

pub(crate) struct StoreLock<'a> {
    file: File,
    paths: &'a Paths,
    size: Cell<Option<CacheSize>>,
    _ticket: Ticket<'a>,
}

impl Store {
    pub(crate) fn lock(&self) -> Result<StoreLock<'_>, Error> {
        self.lock_within(self.limits.lock_timeout)
    }

    /// Fails once one holder has shown no progress for `timeout`. All threads of the process share
    /// that timer, so later callers fail at once and tie up no thread.
    pub(crate) fn lock_within(&self, timeout: Duration) -> Result<StoreLock<'_>, Error> {
        let (queue, path) = (&self.lock_queue, &self.paths.lock);
        match self.paths.create() {
            // A full volume must not prevent eviction.
            Err(error) if !error.is_full() => return Err(error),
            _ => {}
        }
        let ticket = queue.join();
        let mut state = queue.state.lock();
        let mut has_queued = false;
        loop {
            if state.tickets.front() != Some(&ticket.number) {
                has_queued = true;
            } else {
                if std::mem::take(&mut has_queued) {
                    // Another thread has just released the lock. Pause so that a waiting process
                    // gets a turn.
                    MutexGuard::unlocked(&mut state, || thread::sleep(HANDOVER_PAUSE));
                }
                if let Some(file) = queue.acquire(&mut state, path)? {
                    state.observed = None;
                    drop(state);
                    return Ok(StoreLock::new(file, &self.paths, ticket));
                }
            }
            let observed = state.observe(path);
            if observed.last - observed.first >= timeout {
                let holder = observed.contents.holder();
                return Err(Error::Locked { path: path.clone(), holder, timeout });
            }
            queue.changed.wait_for(&mut state, POLL_INTERVAL);
        }
    }

    /// Returns `None` if another thread or process has the lock.
    pub(crate) fn try_lock(&self) -> Result<Option<StoreLock<'_>>, Error> {
        let queue = &self.lock_queue;
        let ticket = queue.join();
        if queue.state.lock().tickets.front() != Some(&ticket.number) {
            return Ok(None);
        }
        let file = open_marker(&self.paths.lock)?;
        Ok(file.try_lock().is_ok().then(|| StoreLock::new(file, &self.paths, ticket)))
    }
}

impl<'a> StoreLock<'a> {
    fn new(file: File, paths: &'a Paths, ticket: Ticket<'a>) -> Self {
        let size = Cell::new(LockFile::read(&paths.lock).current_size(paths));
        let lock = Self { file, paths, size, _ticket: ticket };
        lock.report_progress();
        lock
    }

    /// The bytes of all modules, if they are known without counting.
    pub(crate) fn size(&self) -> Option<u64> {
        self.size.get().map(|size| size.bytes)
    }

    /// Records the bytes of all modules, or that they are unknown. Call this after adding or
    /// removing a module.
    pub(crate) fn set_size(&self, bytes: Option<u64>) {
        self.size.set(bytes.and_then(|bytes| CacheSize::now(self.paths, bytes)));
    }

    /// Keeps waiters from timing out during long work.
    pub(crate) fn report_progress(&self) {
        LockFile::write(&self.file, self.size.get(), true);
    }
}

impl Drop for StoreLock<'_> {
    fn drop(&mut self) {
        LockFile::write(&self.file, self.size.get(), false);
        // Closing the file would not release the lock while a newly forked child shares the
        // descriptor.
        let _ = self.file.unlock();
    }
}

/// The threads of this process that have the lock or wait for it.
#[derive(Default)]
pub(crate) struct LockQueue {
    state: Mutex<QueueState>,
    changed: Condvar,
}

#[derive(Default)]
struct QueueState {
    /// The thread with the first ticket has the lock, or is the next to get it.
    tickets: VecDeque<u64>,
    next_ticket: u64,
    is_waiting_in_kernel: bool,
    /// The locked file, from when `flock` returns until the thread with the first ticket takes it.
    granted: Option<File>,
    observed: Option<Observation>,
}

/// The lock file had these contents from `first` to `last`.
struct Observation {
    contents: LockFile,
    first: Instant,
    last: Instant,
}

/// A thread's place in the queue. Dropping the ticket leaves the queue.
struct Ticket<'a> {
    queue: &'a LockQueue,
    number: u64,
}

impl LockQueue {
    fn join(&self) -> Ticket<'_> {
        let mut state = self.state.lock();
        let number = state.next_ticket;
        state.next_ticket += 1;
        state.tickets.push_back(number);
        Ticket { queue: self, number }
    }

    /// Returns the locked file, or `None` if the caller has to wait. `flock` has no timeout, and
    /// polling it would be unfair. So one extra thread blocks in `flock`, and keeps waiting even if
    /// the callers give up.
    fn acquire(
        self: &Arc<Self>,
        state: &mut QueueState,
        path: &Path,
    ) -> Result<Option<File>, Error> {
        let is_linked = |file: &File| file.metadata().is_ok_and(|metadata| metadata.nlink() > 0);
        if let Some(file) = state.granted.take().filter(is_linked) {
            return Ok(Some(file));
        }
        let file = open_marker(path)?;
        match file.try_lock() {
            Ok(()) => return Ok(Some(file)),
            Err(TryLockError::Error(cause)) => return Err(cause).context("lock", path),
            Err(TryLockError::WouldBlock) if state.is_waiting_in_kernel => return Ok(None),
            Err(TryLockError::WouldBlock) => {}
        }
        let queue = self.clone();
        let wait = move || {
            let locked = file.lock();
            let mut state = queue.state.lock();
            state.is_waiting_in_kernel = false;
            if locked.is_ok() {
                state.observed = None;
                state.granted = (!state.tickets.is_empty()).then_some(file);
                queue.changed.notify_all();
            }
        };
        thread::Builder::new().name("cache-lock".into()).spawn(wait).context("wait for", path)?;
        state.is_waiting_in_kernel = true;
        Ok(None)
    }
}

impl QueueState {
    fn observe(&mut self, path: &Path) -> &Observation {
        let now = Instant::now();
        let observation = match self.observed.take() {
            Some(recent) if now - recent.last < POLL_INTERVAL => recent,
            earlier => {
                let contents = LockFile::read(path);
                let first =
                    earlier.filter(|seen| seen.contents == contents).map_or(now, |seen| seen.first);
                Observation { contents, first, last: now }
            }
        };
        self.observed.insert(observation)
    }
}

impl Drop for Ticket<'_> {
    fn drop(&mut self) {
        let mut state = self.queue.state.lock();
        state.tickets.retain(|number| *number != self.number);
        if state.tickets.is_empty() {
            state.granted = None;
        }
        self.queue.changed.notify_all();
    }
}

const POLL_INTERVAL: Duration = Duration::from_millis(50);
const HANDOVER_PAUSE: Duration = Duration::from_micros(500);
