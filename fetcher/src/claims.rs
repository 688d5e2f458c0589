//! Keeps tasks and processes that share a cache from doing the same work at once.
//!
//! The holder of a claim gives two signs. It beats the claim when its work moves. It also beats a
//! second claim, the heartbeat, every second, which tells a slow holder from a stopped process.

use std::{convert::Infallible, sync::Arc, time::Duration};

use larder_cache::{Claim, Digest};
use tokio::{
    task::spawn_blocking,
    time::{Instant, sleep},
};

use crate::{
    Error,
    pull::Pull,
    queue::{beside, on_each},
};

impl Pull<'_> {
    /// Runs `work` while no other task or process works on `key`.
    ///
    /// The claim only saves effort. So `work` also runs if the directory is
    /// read-only, or if the holder's process has stopped.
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
            let (claim, mut heartbeat) = (Arc::new(claim), None);
            let work = beside(work, on_each(self.patience.progress(), || beat(&claim)));
            let output = beside(work, self.keep_beating(key, &mut heartbeat)).await;
            let _ = spawn_blocking(move || {
                heartbeat.iter().chain([&claim]).for_each(|it| it.release())
            })
            .await;
            output
        }
    }

    async fn keep_beating(&self, key: Digest, heartbeat: &mut Option<Arc<Claim>>) -> Infallible {
        loop {
            // First, so that a quick pull needs no second file.
            sleep(HEARTBEAT_INTERVAL).await;
            if heartbeat.is_none() {
                let claim = self.on_store(move |store| Ok(store.try_claim(&heartbeat_key(key))?));
                *heartbeat = claim.await.ok().flatten().map(Arc::new);
            }
            heartbeat.iter().for_each(beat);
        }
    }

    async fn claim(&self, key: Digest) -> Result<Option<Claim>, Error> {
        let _waiting = self.patience.waiting();
        let (mut last_sign, mut last_beats) = (Instant::now(), None);
        let mut pause = Duration::from_millis(2);
        loop {
            // Taken before the look, so that a wait for a thread does not count against the holder.
            let is_overdue = last_sign.elapsed() > STOPPED_AFTER;
            let (claim, beats) = self
                .on_store(move |store| {
                    let claim = store.try_claim(&key)?;
                    Ok((claim, [key, heartbeat_key(key)].map(|key| store.last_beat(&key))))
                })
                .await?;
            let before = last_beats.replace(beats).unwrap_or(beats);
            if claim.is_some() || (is_overdue && beats == before) {
                return Ok(claim);
            }
            if beats != before {
                last_sign = Instant::now();
            }
            if beats[0] != before[0] {
                self.patience.advance();
            }
            sleep(pause).await;
            pause = (pause * 2).min(Duration::from_millis(50));
        }
    }
}

fn beat(claim: &Arc<Claim>) {
    let claim = claim.clone();
    spawn_blocking(move || claim.beat());
}

fn heartbeat_key(key: Digest) -> Digest {
    Digest::of(format!("heartbeat of {key}"))
}

const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(1);
const STOPPED_AFTER: Duration = Duration::from_secs(5);
