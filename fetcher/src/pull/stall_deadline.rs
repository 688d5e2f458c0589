//! Tracks whether a pull is making progress. Once it stalls, callers who have a stale copy stop
//! waiting for it.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
    time::Duration,
};

use parking_lot::Mutex;
use tokio::{sync::watch, time::Instant};

/// The time at which a pull counts as stalled, unless it makes progress before then.
#[derive(Clone)]
pub(crate) struct StallDeadline {
    deadline: Arc<Mutex<Instant>>,
    progress: watch::Sender<()>,
    waits: Arc<AtomicUsize>,
}

/// Marks a pull as waiting for a permit or a lock, until this guard is dropped.
pub(crate) struct WaitGuard<'a>(&'a AtomicUsize);

impl StallDeadline {
    pub(crate) fn new(source_is_failing: bool) -> Self {
        let initial = if source_is_failing { STALL_TIMEOUT_AFTER_FAILURE } else { STALL_TIMEOUT };
        Self {
            deadline: Arc::new(Mutex::new(Instant::now() + initial)),
            progress: watch::Sender::new(()),
            waits: Arc::default(),
        }
    }

    pub(crate) fn instant(&self) -> Instant {
        *self.deadline.lock()
    }

    /// Records progress, which moves the deadline back.
    pub(crate) fn extend(&self) {
        *self.deadline.lock() = Instant::now() + STALL_TIMEOUT;
        self.progress.send_replace(());
    }

    /// Returns a receiver that is notified of each [`extend`](Self::extend).
    pub(crate) fn progress(&self) -> watch::Receiver<()> {
        self.progress.subscribe()
    }

    pub(crate) fn waiting(&self) -> WaitGuard<'_> {
        self.waits.fetch_add(1, Ordering::Relaxed);
        WaitGuard(&self.waits)
    }

    /// Whether the pull has made progress recently.
    pub(crate) fn is_moving(&self) -> bool {
        Instant::now() < self.instant()
    }

    /// Whether the pull is waiting for a permit or a lock behind pulls that are making progress.
    pub(crate) fn is_queued(&self) -> bool {
        self.waits.load(Ordering::Relaxed) > 0 && self.is_moving()
    }
}

impl Drop for WaitGuard<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Ordering::Relaxed);
    }
}

/// Leaves time to answer `stale` within five seconds.
const STALL_TIMEOUT: Duration = Duration::from_millis(3500);
const STALL_TIMEOUT_AFTER_FAILURE: Duration = Duration::from_millis(500);
