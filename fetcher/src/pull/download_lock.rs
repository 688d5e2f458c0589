//! File locks that keep tasks and processes which share a cache from doing the same work at once.
//!
//! The holder shows in two ways that it is alive. It touches ("beats") the lock whenever its download makes
//! progress, and a second lock, the heartbeat, every second. So a waiting process can tell a slow
//! holder from one that is stopped.

use std::{convert::Infallible, sync::Arc, time::Duration};

use larder_cache::{Digest, DownloadLock};
use tokio::{
    task::spawn_blocking,
    time::{Instant, sleep},
};

use super::{
    Pull,
    concurrency::{on_progress, run_alongside},
};
use crate::error::Error;

impl Pull<'_> {
    /// Runs `work` while no other task or process works on `key`.
    ///
    /// The lock only avoids duplicate work. So `work` also runs without the lock if the directory
    /// is read-only, or if the holder's process is stopped.
    pub(crate) fn with_lock<T>(
        &self,
        key: Digest,
        work: impl Future<Output = T>,
    ) -> impl Future<Output = T> {
        let work = Box::pin(work);
        async move {
            let Ok(Some(lock)) = self.acquire_lock(key).await else {
                return work.await;
            };
            let (lock, mut heartbeat) = (Arc::new(lock), None);
            let work =
                run_alongside(work, on_progress(self.stall_deadline.progress(), || touch(&lock)));
            let output = run_alongside(work, self.send_heartbeats(key, &mut heartbeat)).await;
            let _ =
                spawn_blocking(move || heartbeat.iter().chain([&lock]).for_each(|it| it.release()))
                    .await;
            output
        }
    }

    async fn send_heartbeats(
        &self,
        key: Digest,
        heartbeat: &mut Option<Arc<DownloadLock>>,
    ) -> Infallible {
        loop {
            // Sleep first, so that a quick pull never creates the heartbeat's file.
            sleep(HEARTBEAT_INTERVAL).await;
            if heartbeat.is_none() {
                let lock =
                    self.with_store(move |store| Ok(store.try_lock_download(&heartbeat_key(key))?));
                *heartbeat = lock.await.ok().flatten().map(Arc::new);
            }
            heartbeat.iter().for_each(touch);
        }
    }

    async fn acquire_lock(&self, key: Digest) -> Result<Option<DownloadLock>, Error> {
        let _waiting = self.stall_deadline.waiting();
        let (mut last_change, mut last_beats) = (Instant::now(), None);
        let mut pause = Duration::from_millis(2);
        loop {
            // Measure before reading the lock, so that waiting for a thread does not count against
            // the holder.
            let is_overdue = last_change.elapsed() > STOPPED_AFTER;
            let (lock, beats) = self
                .with_store(move |store| {
                    let lock = store.try_lock_download(&key)?;
                    Ok((lock, [key, heartbeat_key(key)].map(|key| store.last_heartbeat(&key))))
                })
                .await?;
            let before = last_beats.replace(beats).unwrap_or(beats);
            if lock.is_some() || (is_overdue && beats == before) {
                return Ok(lock);
            }
            if beats != before {
                last_change = Instant::now();
            }
            if beats[0] != before[0] {
                self.stall_deadline.extend();
            }
            sleep(pause).await;
            pause = (pause * 2).min(Duration::from_millis(50));
        }
    }
}

fn touch(lock: &Arc<DownloadLock>) {
    let lock = lock.clone();
    spawn_blocking(move || lock.heartbeat());
}

fn heartbeat_key(key: Digest) -> Digest {
    Digest::of(format!("heartbeat of {key}"))
}

const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(1);
const STOPPED_AFTER: Duration = Duration::from_secs(5);
