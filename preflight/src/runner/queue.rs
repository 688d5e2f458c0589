//! Decides which trial runs. A turn is the right to have one child process.
//!
//! Trials are served in the order of the processor time that each has needed so far. A slow one
//! gives its turn to a waiting one and later starts again, since a suspended process would keep
//! its memory.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::sync::oneshot;

pub(super) struct Queue(Mutex<State>);

struct State {
    free_turns: usize,
    /// By the time that each trial has needed so far, and then by arrival.
    waiting: BTreeMap<(Duration, u64), oneshot::Sender<Turn>>,
    arrivals: u64,
    /// Turns that are about to be given up. Each already serves one of the first waiters.
    yielding: usize,
}

impl Queue {
    pub(super) fn new(turns: usize) -> Arc<Self> {
        let state = State { free_turns: turns, waiting: BTreeMap::new(), arrivals: 0, yielding: 0 };
        Arc::new(Self(Mutex::new(state)))
    }

    /// The trial has its place from this call on. `needed` is the time of its longest run so far.
    pub(super) fn join(self: &Arc<Self>, needed: Duration) -> oneshot::Receiver<Turn> {
        let (sender, receiver) = oneshot::channel();
        let mut state = self.0.lock();
        state.arrivals += 1;
        let place = (needed, state.arrivals);
        state.waiting.insert(place, sender);
        drop(state);
        self.hand_out();
        receiver
    }

    fn hand_out(self: &Arc<Self>) {
        let mut state = self.0.lock();
        state.waiting.retain(|_, waiter| !waiter.is_closed());
        if state.free_turns > 0
            && let Some((_, waiter)) = state.waiting.pop_first()
        {
            state.free_turns -= 1;
            drop(state);
            // If the waiter has just left, the turn is dropped and goes to the next one.
            drop(waiter.send(Turn { queue: self.clone(), is_yielding: false }));
        }
    }
}

pub(super) struct Turn {
    queue: Arc<Queue>,
    is_yielding: bool,
}

impl Turn {
    /// Whether a run that has used this much time must end for a waiting trial. It may use twice
    /// what the waiter has needed, so slow trials double their runs and all reach their end.
    pub(super) fn yield_after(&mut self, used: Duration) -> bool {
        let mut state = self.queue.0.lock();
        let mut waiting = state.waiting.iter().filter(|(_, waiter)| !waiter.is_closed());
        let next = waiting.nth(state.yielding);
        if !self.is_yielding && next.is_some_and(|((needed, _), _)| used > *needed * 2) {
            self.is_yielding = true;
            state.yielding += 1;
        }
        self.is_yielding
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        let mut state = self.queue.0.lock();
        state.free_turns += 1;
        state.yielding -= usize::from(self.is_yielding);
        drop(state);
        self.queue.hand_out();
    }
}

/// The processor time of one trial, over all of its runs.
#[derive(Default)]
pub(super) struct Usage {
    /// By the current run.
    pub(super) used: Duration,
    /// What compiling took in the current run, once that is done.
    pub(super) compile_time: Option<Duration>,
    /// By the longest run that was ended for another trial.
    pub(super) needed: Duration,
    wasted: Duration,
}

impl Usage {
    /// Whether the run has had what a healthy plugin needs. The time of compiling tells how large
    /// the plugin is and how fast the machine is.
    pub(super) fn may_be_interrupted(&self, timeout: Duration) -> bool {
        let assured = self.compile_time.map_or(ASSURED_TO_COMPILE, |it| it * 2 + ASSURED_TO_RUN);
        // Without this bound, a steady flow of new trials would keep a slow one from ever ending.
        self.used > assured && self.wasted < timeout.saturating_mul(MAX_WASTED_TIMEOUTS)
    }

    pub(super) fn restart(&mut self) {
        let (needed, wasted) = (self.needed.max(self.used), self.wasted + self.used);
        *self = Self { needed, wasted, ..Self::default() };
    }
}

/// More trials than cores would only slow each other down.
pub(super) fn count_turns(spare_memory: u64, memory_per_trial: u64, cores: usize) -> usize {
    let fitting = usize::try_from(spare_memory / memory_per_trial.max(1)).unwrap_or(usize::MAX);
    fitting.min(cores).clamp(1, MAX_TURNS)
}

const MAX_TURNS: usize = 4;
const ASSURED_TO_COMPILE: Duration = Duration::from_secs(5);
const ASSURED_TO_RUN: Duration = Duration::from_millis(500);
/// Slow trials that only take turns with each other waste less than two timeouts each.
const MAX_WASTED_TIMEOUTS: u32 = 3;

#[cfg(test)]
mod tests;
