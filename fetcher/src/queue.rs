//! Bounds how many pulls and downloads run at once. The rest wait, first come first served.
//!
//! While the work ahead of it moves, a waiting pull counts as moving too, so that queuing is not
//! mistaken for an outage.

use std::{
    collections::HashMap,
    convert::Infallible,
    sync::{Arc, Weak},
    time::Duration,
};

use parking_lot::Mutex;
use tokio::{
    sync::{Semaphore, watch},
    time::sleep,
};

use crate::{patience::Patience, pull::Pull};

pub(crate) struct Queues {
    pulls: Limit,
    downloads: Limit,
    /// Lookups pass these lower limits first, so that they never take every permit above.
    lookup_pulls: Limit,
    lookup_downloads: Limit,
}

impl Default for Queues {
    fn default() -> Self {
        Self {
            // Each pull holds a few file descriptors, of which a process often has 1,024.
            pulls: Limit::new(20, 128),
            downloads: Limit::new(6, 16),
            lookup_pulls: Limit::new(16, 96),
            lookup_downloads: Limit::new(5, 12),
        }
    }
}

impl Queues {
    pub(crate) async fn downloads_ended(&self) {
        drop(self.downloads.all.permits.acquire_many(self.downloads.total.into()).await);
    }
}

impl Pull<'_> {
    /// Runs a whole pull in its turn. `start` is called only then, so a waiting pull stays small.
    pub(crate) async fn in_turn<Work: Future>(&self, start: impl FnOnce() -> Work) -> Work::Output {
        let queues = &self.shared.queues;
        self.within(&queues.lookup_pulls, &queues.pulls, async { Box::pin(start()).await }).await
    }

    /// Runs a download and its commit in a slot, which is what shutdown waits for.
    pub(crate) fn in_slot<T>(&self, work: impl Future<Output = T>) -> impl Future<Output = T> {
        let queues = &self.shared.queues;
        // An async function holds its arguments twice, and these calls nest.
        self.within(&queues.lookup_downloads, &queues.downloads, Box::pin(work))
    }

    async fn within<T>(&self, lookups: &Limit, limit: &Limit, work: impl Future<Output = T>) -> T {
        let (host, patience) = (self.request.source.host(), &self.patience);
        let work = Box::pin(limit.run(host, patience, work));
        if self.is_lookup { lookups.run(host, patience, work).await } else { work.await }
    }
}

/// Work first queues for its host, so a busy host has only a few entries in the common queue.
struct Limit {
    per_host: u16,
    total: u16,
    hosts: Mutex<HashMap<String, Weak<Queue>>>,
    all: Queue,
}

impl Limit {
    fn new(per_host: u16, total: u16) -> Self {
        Self { per_host, total, hosts: Mutex::default(), all: Queue::new(total) }
    }

    async fn run<T>(&self, host: &str, patience: &Patience, work: impl Future<Output = T>) -> T {
        let queue = self.queue_of(host);
        queue.run(patience, Box::pin(self.all.run(patience, work))).await
    }

    fn queue_of(&self, host: &str) -> Arc<Queue> {
        let mut hosts = self.hosts.lock();
        hosts.get(host).and_then(Weak::upgrade).unwrap_or_else(|| {
            hosts.retain(|_, queue| queue.strong_count() > 0);
            let queue = Arc::new(Queue::new(self.per_host));
            hosts.insert(host.to_owned(), Arc::downgrade(&queue));
            queue
        })
    }
}

struct Queue {
    /// Tokio hands these out in the order of asking.
    permits: Semaphore,
    /// Tells those who wait that a holder of a permit has moved.
    progress: watch::Sender<()>,
}

impl Queue {
    fn new(permits: u16) -> Self {
        Self { permits: Semaphore::new(permits.into()), progress: watch::Sender::new(()) }
    }

    async fn run<T>(&self, patience: &Patience, work: impl Future<Output = T>) -> T {
        let waiting = patience.waiting();
        let follow = on_each(self.progress.subscribe(), || patience.advance());
        let _permit = beside(self.permits.acquire(), follow).await;
        drop(waiting);
        let report = || self.progress.send_replace(());
        let output = beside(work, on_each(patience.progress(), report)).await;
        // Quick work ends before it has reported anything.
        if patience.is_moving() {
            report();
        }
        output
    }
}

pub(crate) async fn beside<T>(
    work: impl Future<Output = T>,
    chore: impl Future<Output = Infallible>,
) -> T {
    tokio::select! {
        output = work => output,
        never = chore => match never {},
    }
}

/// Passes signs of progress on, ten a second at most, and none for a quick pull.
pub(crate) async fn on_each(mut progress: watch::Receiver<()>, act: impl Fn()) -> Infallible {
    while progress.changed().await.is_ok() {
        sleep(Duration::from_millis(100)).await;
        act();
    }
    std::future::pending().await
}
