//! Limits how many pulls and downloads run at once. The rest wait in the order of arrival.
//!
//! A waiting pull counts as making progress while the pulls ahead of it do, so that queuing is not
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

use super::{Pull, StallDeadline};

pub(crate) struct ConcurrencyLimits {
    pulls: HostLimit,
    downloads: HostLimit,
    /// Lookups pass these lower limits first, so that they never take all the permits of the two
    /// limits above.
    lookup_pulls: HostLimit,
    lookup_downloads: HostLimit,
}

impl ConcurrencyLimits {
    /// `is_small` is for one of many fetchers in a process, which must leave threads for the others.
    pub(crate) fn new(is_small: bool) -> Self {
        Self {
            // Each pull holds a few file descriptors, of which a process often has 1,024.
            pulls: if is_small { HostLimit::new(4, 8) } else { HostLimit::new(20, 128) },
            downloads: if is_small { HostLimit::new(2, 3) } else { HostLimit::new(6, 16) },
            lookup_pulls: HostLimit::new(16, 96),
            lookup_downloads: HostLimit::new(5, 12),
        }
    }

    pub(crate) async fn downloads_ended(&self) {
        drop(self.downloads.all.permits.acquire_many(self.downloads.total.into()).await);
    }
}

impl Pull<'_> {
    /// Runs a whole pull once it has a permit. `start` is called only then, so that a waiting pull
    /// takes little memory.
    pub(crate) async fn with_pull_permit<Work: Future>(
        &self,
        start: impl FnOnce() -> Work,
    ) -> Work::Output {
        let limits = &self.context.concurrency;
        self.run_limited(&limits.lookup_pulls, &limits.pulls, async { Box::pin(start()).await })
            .await
    }

    /// Runs a download and its commit once it has a permit. Shutdown waits for these permits.
    ///
    /// A download keeps a blocking thread, so the runtime needs more of those than there are
    /// permits, or stalled downloads would hold up cache hits.
    pub(crate) fn with_download_permit<T>(
        &self,
        work: impl Future<Output = T>,
    ) -> impl Future<Output = T> {
        let limits = &self.context.concurrency;
        // Box the future, since each nested async function would otherwise hold two copies of it.
        self.run_limited(&limits.lookup_downloads, &limits.downloads, Box::pin(work))
    }

    async fn run_limited<T>(
        &self,
        lookups: &HostLimit,
        limit: &HostLimit,
        work: impl Future<Output = T>,
    ) -> T {
        let (host, stall_deadline) = (self.request.source.host(), &self.stall_deadline);
        let work = Box::pin(limit.run(host, stall_deadline, work));
        if self.is_lookup { lookups.run(host, stall_deadline, work).await } else { work.await }
    }
}

/// A limit for each host and one for all hosts. Work queues for its host first, so that a busy host
/// has only a few entries in the common queue.
struct HostLimit {
    per_host: u16,
    total: u16,
    hosts: Mutex<HashMap<String, Weak<Queue>>>,
    all: Queue,
}

impl HostLimit {
    fn new(per_host: u16, total: u16) -> Self {
        Self { per_host, total, hosts: Mutex::default(), all: Queue::new(total) }
    }

    async fn run<T>(
        &self,
        host: &str,
        stall_deadline: &StallDeadline,
        work: impl Future<Output = T>,
    ) -> T {
        let queue = self.queue_of(host);
        queue.run(stall_deadline, Box::pin(self.all.run(stall_deadline, work))).await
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
    /// Tells waiting pulls that a holder of a permit has made progress.
    progress: watch::Sender<()>,
}

impl Queue {
    fn new(permits: u16) -> Self {
        Self { permits: Semaphore::new(permits.into()), progress: watch::Sender::new(()) }
    }

    async fn run<T>(&self, stall_deadline: &StallDeadline, work: impl Future<Output = T>) -> T {
        let waiting = stall_deadline.waiting();
        let follow = on_progress(self.progress.subscribe(), || stall_deadline.extend());
        let _permit = run_alongside(self.permits.acquire(), follow).await;
        drop(waiting);
        let report = || self.progress.send_replace(());
        let output = run_alongside(work, on_progress(stall_deadline.progress(), report)).await;
        // Quick work ends before it has reported anything.
        if stall_deadline.is_moving() {
            report();
        }
        output
    }
}

/// Polls `background_task` until `work` is done.
pub(super) async fn run_alongside<T>(
    work: impl Future<Output = T>,
    background_task: impl Future<Output = Infallible>,
) -> T {
    tokio::select! {
        output = work => output,
        never = background_task => match never {},
    }
}

/// Calls `callback` after progress, at most ten times a second, and never for a quick pull.
pub(super) async fn on_progress(
    mut progress: watch::Receiver<()>,
    callback: impl Fn(),
) -> Infallible {
    while progress.changed().await.is_ok() {
        sleep(Duration::from_millis(100)).await;
        callback();
    }
    std::future::pending().await
}
