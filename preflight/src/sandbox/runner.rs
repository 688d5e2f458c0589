//! The public entry point for trials: returns a stored result, or queues a child process.

use std::{
    io,
    num::NonZeroUsize,
    path::{Path, PathBuf},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    thread::available_parallelism,
    time::Duration,
};

use bytesize::ByteSize;
use tokio::{
    sync::{OnceCell, Semaphore},
    task::spawn_blocking,
};

use super::{
    container_memory,
    module_digests::ModuleDigests,
    parent::ChildRun,
    queue::{CpuUsage, Queue, count_permits},
    result_file::{ResultFile, hash_settings},
};
use crate::{
    trial::{TrialRequest, TrialResult},
    types::{Plugin, Report, Stage, Target, Verdict},
};

/// Bounds on one trial.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct Limits {
    /// Bytes, for compiling and running. The default is 512 MiB. A trial gets less if its
    /// container cannot spare that.
    pub memory: u64,
    /// Processor time, for compiling and running. The default is 30 s.
    pub timeout: Duration,
}

impl Default for Limits {
    fn default() -> Self {
        Self { memory: 512 << 20, timeout: Duration::from_secs(30) }
    }
}

/// Runs trials in child processes, as many at once as memory and cores allow and at most four.
/// Clones share that bound. A slow trial is ended in favour of waiting ones, and starts again
/// later.
#[derive(Clone)]
pub struct Runner {
    program: PathBuf,
    target: Target,
    limits: Limits,
    dir: Option<PathBuf>,
    reads_stored: bool,
    queue: Arc<OnceCell<Arc<Queue>>>,
    /// Bounds how many of this runner's trials are in `queue` at once.
    share: Option<Arc<Semaphore>>,
    lookups: Arc<Semaphore>,
    digests: Arc<ModuleDigests>,
    is_queued: Arc<AtomicBool>,
}

impl Runner {
    /// `program` must call [`serve_if_child`](super::serve_if_child) first.
    pub fn new(program: impl Into<PathBuf>, target: Target, limits: Limits) -> Self {
        Self {
            program: program.into(),
            target,
            limits,
            dir: None,
            reads_stored: true,
            queue: Arc::default(),
            share: None,
            lookups: Arc::new(Semaphore::new(MAX_LOOKUPS)),
            digests: Arc::default(),
            is_queued: Arc::default(),
        }
    }

    /// Keeps verdicts in a directory of their own, so that no trial is run twice. Nothing is
    /// stored while the directory's parent is missing.
    pub fn storing_in(self, dir: impl Into<PathBuf>) -> Self {
        Self { dir: Some(dir.into()), ..self }
    }

    /// A runner for another proxy, which shares this one's bound and stored verdicts.
    pub fn with_target(self, target: Target) -> Self {
        Self { target, ..self }
    }

    /// A runner that takes turns with the others that come from this one, however many trials each
    /// is given. Its own clones share its turns.
    pub fn with_own_share(self) -> Self {
        Self { share: Some(Arc::new(Semaphore::new(SHARE))), ..self }
    }

    /// A runner that runs each trial even if its verdict is stored, and stores the new verdict.
    pub fn ignoring_stored(self) -> Self {
        Self { reads_stored: false, ..self }
    }

    /// A runner that keeps `is_queued` true while its trial waits to start, so that the caller can
    /// leave that time out of a deadline. A trial that is preempted before its module is compiled
    /// counts as waiting again. Use the runner for one trial at a time.
    pub fn reporting_queue_to(self, is_queued: Arc<AtomicBool>) -> Self {
        Self { is_queued, ..self }
    }

    /// Starts and configures a module that passed [`Target::check`], and passes traffic through it.
    /// If the child cannot start, gets too little of the processor, or is stopped or killed, the
    /// report has [`Report::could_not_run`]. Dropping the future ends the child.
    pub async fn trial(&self, module: &Path, plugin: &Plugin) -> Report {
        self.load_or_run(module, plugin).await.unwrap_or_else(|error| {
            let reason = format!("the trial could not be run: {error}");
            Report {
                could_not_run: true,
                ..Report::new(Verdict::Inconclusive, Stage::Start, reason)
            }
        })
    }

    async fn load_or_run(&self, module: &Path, plugin: &Plugin) -> io::Result<Report> {
        let queued = QueuedFlag::set(&self.is_queued);
        let (result_file, stored) = self.lookup(module, plugin).await?;
        if let Some(TrialResult { report, .. }) = stored {
            return Ok(Report { stored: true, ..report });
        }

        let (mut result, memory) = self.run(module, plugin, queued).await?;
        if memory < self.limits.memory && result.hit_limit {
            // The result is not stored, so that the trial runs again in a larger container.
            let spare = ByteSize(memory);
            result.report.reason += &format!("; the container has only {spare} to spare");
            return Ok(result.report);
        }
        // Any other report may repeat what the plugin logged or answered.
        if plugin.secret_revision.is_some() && result.report.verdict != Verdict::Pass {
            return Ok(result.report);
        }
        Ok(spawn_blocking(move || {
            if let Some(Err(error)) = result_file.map(|result_file| result_file.write(&result)) {
                tracing::debug!(%error, "the verdict is not stored");
            }
            result.report
        })
        .await?)
    }

    /// Returns the file for this trial's result, and the result if one is stored there.
    async fn lookup(
        &self,
        module: &Path,
        plugin: &Plugin,
    ) -> io::Result<(Option<ResultFile>, Option<TrialResult>)> {
        let Some(dir) = self.dir.clone() else { return Ok((None, None)) };
        let settings = hash_settings(&self.target, plugin, self.limits).await?;
        let (runner, module) = (self.clone(), module.to_owned());
        let _permit = self.lookups.acquire().await;
        spawn_blocking(move || {
            let result_file =
                ResultFile::new(dir, &runner.program, runner.digests.get(&module)?, settings)?;
            let stored = runner.reads_stored.then(|| result_file.read()).flatten();
            Ok((Some(result_file), stored))
        })
        .await?
    }

    /// Runs the trial, again after each preemption. Also returns the memory limit of the last run.
    async fn run(
        &self,
        module: &Path,
        plugin: &Plugin,
        queued: QueuedFlag<'_>,
    ) -> io::Result<(TrialResult, u64)> {
        let queue = self.queue.get_or_init(async || {
            let cores = spawn_blocking(available_parallelism).await.ok().and_then(Result::ok);
            let cores = cores.map_or(1, NonZeroUsize::get);
            Queue::new(count_permits(spare_memory().await, self.limits.memory, cores))
        });
        let (queue, mut queued, mut usage) = (queue.await, Some(queued), CpuUsage::default());
        let _turn = match &self.share {
            Some(share) => Some(share.acquire().await),
            None => None,
        };
        let mut has_compiled = false;
        loop {
            let permit = queue.join(usage.longest_run).await.map_err(io::Error::other)?;
            drop(queued);
            let (plugin, configurations) = plugin.split();
            let request = TrialRequest {
                module: module.to_owned(),
                target: self.target.clone(),
                plugin,
                memory: self.limits.memory.min(spare_memory().await),
                timeout: self.limits.timeout,
            };
            let run = ChildRun { request: &request, configurations, permit, usage: &mut usage };
            if let Some(result) = run.execute(&self.program).await? {
                return Ok((result, request.memory));
            }
            // A large module may be preempted while it compiles. That is not the plugin's fault, so
            // the new wait does not count against the caller's deadline either.
            has_compiled |= usage.compile_time.is_some();
            queued = (!has_compiled).then(|| QueuedFlag::set(&self.is_queued));
            usage.restart();
        }
    }
}

/// Sets a flag, and clears it on drop, which includes a cancelled trial.
struct QueuedFlag<'a>(&'a AtomicBool);

impl<'a> QueuedFlag<'a> {
    fn set(flag: &'a AtomicBool) -> Self {
        flag.store(true, Ordering::Relaxed);
        Self(flag)
    }
}

impl Drop for QueuedFlag<'_> {
    fn drop(&mut self) {
        self.0.store(false, Ordering::Relaxed);
    }
}

async fn spare_memory() -> u64 {
    let spare = spawn_blocking(|| container_memory::spare_memory(Path::new("/"))).await;
    spare.ok().flatten().unwrap_or(u64::MAX)
}

/// Without this bound, 1,000 plugins that start together would each take a blocking thread.
const MAX_LOOKUPS: usize = 4;
const SHARE: usize = 2;

#[cfg(test)]
mod tests;
