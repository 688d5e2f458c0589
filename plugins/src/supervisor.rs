//! Notices when a background task panics. The process then ends, because it would otherwise go on
//! showing a status that nothing updates. Envoy keeps its plugins, and a restart loses nothing.

use std::panic::AssertUnwindSafe;

use anyhow::anyhow;
use futures_util::FutureExt;
use tokio::{sync::watch, task::JoinHandle};

/// Starts background tasks, and remembers the name of the first one that panics. Clones share their
/// tasks.
#[derive(Clone, Default)]
pub struct Supervisor {
    first_panic: watch::Sender<Option<String>>,
    is_stopped: watch::Sender<bool>,
}

impl Supervisor {
    /// Runs `task` on the current runtime. `job` completes "the task that …".
    pub fn spawn(
        &self,
        job: impl Into<String>,
        task: impl Future + Send + 'static,
    ) -> JoinHandle<()> {
        let (job, Self { first_panic, is_stopped }) = (job.into(), self.clone());
        // The task is boxed, since the future below would hold it twice.
        let task = Box::pin(AssertUnwindSafe(task).catch_unwind());
        tokio::spawn(async move {
            let mut is_stopped = is_stopped.subscribe();
            tokio::select! {
                ending = task => if ending.is_err() {
                    first_panic.send_modify(|first| *first = first.take().or(Some(job)));
                },
                Ok(_) = is_stopped.wait_for(|is_stopped| *is_stopped) => {}
            }
        })
    }

    /// A supervisor whose tasks can be stopped on their own. Their panics count as this one's.
    pub fn group(&self) -> Self {
        Self { first_panic: self.first_panic.clone(), is_stopped: watch::Sender::default() }
    }

    /// Cancels the tasks of this supervisor and its clones.
    pub fn stop(&self) {
        self.is_stopped.send_replace(true);
    }

    /// Runs `work` until it ends, or until a task panics.
    pub async fn unless_panicked<T>(
        &self,
        work: impl Future<Output = anyhow::Result<T>>,
    ) -> anyhow::Result<T> {
        let mut panics = self.first_panic.subscribe();
        let panicked = async { panics.wait_for(Option::is_some).await.ok()?.clone() };
        tokio::select! {
            biased;
            Some(job) = panicked => {
                Err(anyhow!("the task that {job} has panicked; this is a bug, so please report it"))
            }
            result = work => result,
        }
    }
}

/// Returns the result of a spawned task, or `None` if it was cancelled. If it panicked, the caller
/// panics too.
pub fn propagate_panic<T>(result: Result<T, tokio::task::JoinError>) -> Option<T> {
    result.map_err(|error| error.try_into_panic().map(std::panic::resume_unwind)).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_panic_ends_the_work_and_names_the_task_even_from_a_nested_one() {
        let supervisor = Supervisor::default();
        supervisor.spawn("ends well", async {}).await.unwrap();
        assert_eq!(supervisor.unless_panicked(async { Ok(1) }).await.unwrap(), 1);

        supervisor.spawn("runs auth", async {
            propagate_panic::<()>(tokio::task::spawn_blocking(|| panic!("on purpose")).await);
        });
        let error = supervisor.unless_panicked::<()>(std::future::pending()).await.unwrap_err();
        assert!(error.to_string().starts_with("the task that runs auth has panicked"), "{error}");
    }
}
