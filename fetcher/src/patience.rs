//! How long callers who could take a stale copy wait for a pull.

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::{sync::watch, time::Instant};

#[derive(Clone)]
pub(crate) struct Patience {
    deadline: Arc<Mutex<Instant>>,
    progress: watch::Sender<()>,
}

impl Patience {
    pub(crate) fn new(source_is_failing: bool) -> Self {
        let initial = if source_is_failing { WHEN_FAILING } else { USUAL };
        Self {
            deadline: Arc::new(Mutex::new(Instant::now() + initial)),
            progress: watch::Sender::new(()),
        }
    }

    pub(crate) fn deadline(&self) -> Instant {
        *self.deadline.lock()
    }

    /// The pull is nearer to its end, so it is worth waiting for.
    pub(crate) fn advance(&self) {
        *self.deadline.lock() = Instant::now() + USUAL;
        self.progress.send_replace(());
    }

    /// Hears of each [`advance`](Self::advance).
    pub(crate) fn progress(&self) -> watch::Receiver<()> {
        self.progress.subscribe()
    }
}

/// Leaves time to answer `stale` within five seconds.
const USUAL: Duration = Duration::from_millis(3500);
const WHEN_FAILING: Duration = Duration::from_millis(500);
