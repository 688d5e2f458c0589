//! Waiting for other pulls: for the one that has the same work, or for a free slot.
//!
//! While those move, the waiting pull counts as moving too, so that queuing is
//! not mistaken for an outage.

use std::{
    collections::HashMap,
    convert::Infallible,
    sync::{Arc, Weak},
    time::Duration,
};

use larder_cache::{Claim, Digest};
use parking_lot::Mutex;
use tokio::{
    sync::{Semaphore, watch},
    task::spawn_blocking,
    time::{Instant, sleep},
};

use crate::{Error, pull::Pull};

/// Bounds parallel downloads, for each host too, so that a stalled one cannot take every slot.
pub(crate) struct Slots {
    all: Semaphore,
    hosts: Mutex<HashMap<String, Weak<Lane>>>,
}

struct Lane {
    slots: Semaphore,
    progress: watch::Sender<()>,
}

impl Default for Slots {
    fn default() -> Self {
        Self { all: Semaphore::new(DOWNLOADS as usize), hosts: Mutex::default() }
    }
}

impl Slots {
    pub(crate) async fn all_free(&self) {
        drop(self.all.acquire_many(DOWNLOADS).await);
    }

    fn lane(&self, host: &str) -> Arc<Lane> {
        let mut hosts = self.hosts.lock();
        hosts.retain(|_, lane| lane.strong_count() > 0);
        hosts.get(host).and_then(Weak::upgrade).unwrap_or_else(|| {
            let slots = Semaphore::new(DOWNLOADS_PER_HOST);
            let lane = Arc::new(Lane { slots, progress: watch::Sender::new(()) });
            hosts.insert(host.to_owned(), Arc::downgrade(&lane));
            lane
        })
    }
}

impl Pull<'_> {
    /// Runs a download and its commit in a slot, which is what shutdown waits for.
    pub(crate) fn in_slot<T>(&self, work: impl Future<Output = T>) -> impl Future<Output = T> {
        // An async function holds its arguments twice, and these calls nest.
        let work = Box::pin(work);
        async move {
            let (slots, patience) = (&self.shared.slots, &self.patience);
            let lane = slots.lane(self.request.source.host());
            let acquire =
                async { (lane.slots.acquire().await.ok(), slots.all.acquire().await.ok()) };
            let _held =
                beside(acquire, on_each(lane.progress.subscribe(), || patience.advance())).await;
            beside(work, on_each(patience.progress(), || lane.progress.send_replace(()))).await
        }
    }

    /// Runs `work` while no other task or process works on `key`.
    ///
    /// The claim only saves effort. So `work` also runs if the directory is
    /// read-only, or if the holder seems to be frozen.
    pub(crate) fn exclusively<T>(
        &self,
        key: Digest,
        work: impl Future<Output = T>,
    ) -> impl Future<Output = T> {
        let work = Box::pin(work);
        async move {
            let Ok(Some(claim)) = self.claim(key).await else {
                return work.await;
            };
            let claim = Arc::new(claim);
            let beat = || {
                let claim = claim.clone();
                spawn_blocking(move || claim.beat());
            };
            let output = beside(work, on_each(self.patience.progress(), beat)).await;
            let _ = spawn_blocking(move || claim.release()).await;
            output
        }
    }

    async fn claim(&self, key: Digest) -> Result<Option<Claim>, Error> {
        let (mut last_sign, mut last_beat) = (Instant::now(), None);
        let mut pause = Duration::from_millis(2);
        while last_sign.elapsed() < FROZEN_AFTER {
            let (claim, beat) = self
                .on_store(move |store| Ok((store.try_claim(&key)?, store.last_beat(&key))))
                .await?;
            if claim.is_some() {
                return Ok(claim);
            }
            if beat.is_some() && beat != last_beat {
                (last_sign, last_beat) = (Instant::now(), beat);
                self.patience.advance();
            }
            sleep(pause).await;
            pause = (pause * 2).min(Duration::from_millis(50));
        }
        Ok(None)
    }
}

async fn beside<T>(work: impl Future<Output = T>, chore: impl Future<Output = Infallible>) -> T {
    tokio::select! {
        output = work => output,
        never = chore => match never {},
    }
}

/// Passes signs of progress on, ten a second at most, and none for a quick pull.
async fn on_each(mut progress: watch::Receiver<()>, act: impl Fn()) -> Infallible {
    while progress.changed().await.is_ok() {
        sleep(Duration::from_millis(100)).await;
        act();
    }
    std::future::pending().await
}

const DOWNLOADS: u32 = 16;
const DOWNLOADS_PER_HOST: usize = 6;
const FROZEN_AFTER: Duration = Duration::from_secs(120);
