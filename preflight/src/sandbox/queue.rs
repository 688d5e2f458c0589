//! Decides which trials run. A trial needs a [`Permit`] to have a child process.
//!
//! The trial that has needed the least processor time so far goes first. A slow trial is preempted:
//! it gives its permit to a waiting trial and later starts from the beginning, since a suspended
//! process would keep its memory.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::sync::oneshot;

pub(super) struct Queue(Mutex<QueueState>);

struct QueueState {
    free_permits: usize,
    /// Ordered by the processor time that each trial has needed so far, and then by arrival.
    waiting: BTreeMap<(Duration, u64), oneshot::Sender<Permit>>,
    arrivals: u64,
    /// How many permits are about to be given up. Each will go to one of the first waiters.
    yielding: usize,
}

impl Queue {
    pub(super) fn new(permits: usize) -> Arc<Self> {
        let state = QueueState {
            free_permits: permits,
            waiting: BTreeMap::new(),
            arrivals: 0,
            yielding: 0,
        };
        Arc::new(Self(Mutex::new(state)))
    }

    /// Queues a trial at once, without waiting for the receiver to be polled. `longest_run` is the
    /// processor time of the trial's longest preempted run.
    pub(super) fn join(self: &Arc<Self>, longest_run: Duration) -> oneshot::Receiver<Permit> {
        let (sender, receiver) = oneshot::channel();
        let mut state = self.0.lock();
        state.arrivals += 1;
        let place = (longest_run, state.arrivals);
        state.waiting.insert(place, sender);
        drop(state);
        self.grant_next();
        receiver
    }

    fn grant_next(self: &Arc<Self>) {
        let mut state = self.0.lock();
        state.waiting.retain(|_, waiter| !waiter.is_closed());
        if state.free_permits > 0
            && let Some((_, waiter)) = state.waiting.pop_first()
        {
            state.free_permits -= 1;
            drop(state);
            // If the waiter has just left, the permit is dropped and goes to the next waiter.
            drop(waiter.send(Permit { queue: self.clone(), is_yielding: false }));
        }
    }
}

pub(super) struct Permit {
    queue: Arc<Queue>,
    is_yielding: bool,
}

impl Permit {
    /// Whether a run that has used this much time must end for a waiting trial. A run may use twice
    /// the waiter's longest run, so the runs of slow trials double in length until they finish.
    pub(super) fn should_yield(&mut self, used: Duration) -> bool {
        let mut state = self.queue.0.lock();
        let mut waiting = state.waiting.iter().filter(|(_, waiter)| !waiter.is_closed());
        let next = waiting.nth(state.yielding);
        if !self.is_yielding && next.is_some_and(|((longest_run, _), _)| used > *longest_run * 2) {
            self.is_yielding = true;
            state.yielding += 1;
        }
        self.is_yielding
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        let mut state = self.queue.0.lock();
        state.free_permits += 1;
        state.yielding -= usize::from(self.is_yielding);
        drop(state);
        self.queue.grant_next();
    }
}

/// The processor time of one trial, over all of its runs.
#[derive(Default)]
pub(super) struct CpuUsage {
    /// The time that the current run has used.
    pub(super) used: Duration,
    /// What compiling took in the current run, once that is done.
    pub(super) compile_time: Option<Duration>,
    /// The time of the longest run that was preempted.
    pub(super) longest_run: Duration,
    /// The total time of all runs that were preempted.
    wasted: Duration,
}

impl CpuUsage {
    /// Whether the run has had as much time as a healthy plugin needs. The compile time shows how
    /// large the plugin is and how fast the machine is.
    pub(super) fn may_be_preempted(&self, timeout: Duration) -> bool {
        let guaranteed =
            self.compile_time.map_or(GUARANTEED_COMPILE_TIME, |it| it * 2 + GUARANTEED_RUN_TIME);
        // Without this bound, a steady flow of new trials would keep a slow one from ever ending.
        self.used > guaranteed && self.wasted < timeout.saturating_mul(MAX_WASTED_TIMEOUTS)
    }

    pub(super) fn restart(&mut self) {
        let (longest_run, wasted) = (self.longest_run.max(self.used), self.wasted + self.used);
        *self = Self { longest_run, wasted, ..Self::default() };
    }
}

/// More trials than cores would only slow each other down.
pub(super) fn count_permits(spare_memory: u64, memory_per_trial: u64, cores: usize) -> usize {
    let fitting = usize::try_from(spare_memory / memory_per_trial.max(1)).unwrap_or(usize::MAX);
    fitting.min(cores).clamp(1, MAX_PERMITS)
}

const MAX_PERMITS: usize = 4;
const GUARANTEED_COMPILE_TIME: Duration = Duration::from_secs(5);
const GUARANTEED_RUN_TIME: Duration = Duration::from_millis(500);
/// Slow trials that only preempt each other waste less than two timeouts each.
const MAX_WASTED_TIMEOUTS: u32 = 3;

#[cfg(test)]
mod tests;
