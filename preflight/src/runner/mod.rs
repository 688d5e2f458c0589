//! Runs trials in child processes, which cannot hurt their parent.

mod process;
mod queue;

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

use self::{
    process::Run,
    queue::{Queue, Usage, count_turns},
};
use crate::{
    Plugin, Report, Stage, Target, Verdict,
    child::{Finding, Order},
    container,
    digests::ModuleDigests,
    verdicts::{Slot, hash_settings},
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

/// Runs trials, as many at once as memory and cores allow and at most four. Clones share that bound.
/// A slow trial gives way to waiting ones, and starts again later.
#[derive(Clone)]
pub struct Runner {
    program: PathBuf,
    target: Target,
    limits: Limits,
    dir: Option<PathBuf>,
    reads_stored: bool,
    queue: Arc<OnceCell<Arc<Queue>>>,
    lookups: Arc<Semaphore>,
    digests: Arc<ModuleDigests>,
    is_queued: Arc<AtomicBool>,
}

impl Runner {
    /// `program` must call [`serve_if_child`](crate::serve_if_child) first.
    pub fn new(program: impl Into<PathBuf>, target: Target, limits: Limits) -> Self {
        Self {
            program: program.into(),
            target,
            limits,
            dir: None,
            reads_stored: true,
            queue: Arc::default(),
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

    /// A runner that runs each trial even if its verdict is stored, and stores the new verdict.
    pub fn ignoring_stored(self) -> Self {
        Self { reads_stored: false, ..self }
    }

    /// A runner whose trial keeps `is_queued` true while it waits for its first turn, so that the
    /// caller can leave that time out of a deadline. A turn that ends before the module is compiled
    /// does not count as the first. Use the runner for one trial at a time.
    pub fn reporting_queue_to(self, is_queued: Arc<AtomicBool>) -> Self {
        Self { is_queued, ..self }
    }

    /// Starts and configures a module that passed [`Target::check`], and passes traffic through it.
    /// If the child cannot start, gets too little of the processor, or is stopped or killed, the
    /// report has [`Report::could_not_run`]. Dropping the future ends the child.
    pub async fn trial(&self, module: &Path, plugin: &Plugin) -> Report {
        self.recall_or_run(module, plugin).await.unwrap_or_else(|error| {
            let reason = format!("the trial could not be run: {error}");
            Report {
                could_not_run: true,
                ..Report::new(Verdict::Inconclusive, Stage::Start, reason)
            }
        })
    }

    async fn recall_or_run(&self, module: &Path, plugin: &Plugin) -> io::Result<Report> {
        let queued = QueuedFlag::raise(&self.is_queued);
        let (slot, known) = self.look_up(module, plugin).await?;
        if let Some(Finding { report, .. }) = known {
            return Ok(Report { stored: true, ..report });
        }

        let (mut finding, memory) = self.run(module, plugin, queued).await?;
        if memory < self.limits.memory && finding.limited {
            // Not stored, so that a larger container tries again.
            let spare = ByteSize(memory);
            finding.report.reason += &format!("; the container has only {spare} to spare");
            return Ok(finding.report);
        }
        Ok(spawn_blocking(move || {
            if let Some(Err(error)) = slot.map(|slot| slot.write(&finding)) {
                tracing::debug!(%error, "the verdict is not stored");
            }
            finding.report
        })
        .await?)
    }

    /// Where the verdict belongs, and what is stored there.
    async fn look_up(
        &self,
        module: &Path,
        plugin: &Plugin,
    ) -> io::Result<(Option<Slot>, Option<Finding>)> {
        let Some(dir) = self.dir.clone() else { return Ok((None, None)) };
        let settings = hash_settings(&self.target, plugin, self.limits).await?;
        let (runner, module) = (self.clone(), module.to_owned());
        let _permit = self.lookups.acquire().await;
        spawn_blocking(move || {
            let slot = Slot::new(dir, &runner.program, runner.digests.get(&module)?, settings)?;
            let known = runner.reads_stored.then(|| slot.read()).flatten();
            Ok((Some(slot), known))
        })
        .await?
    }

    /// Also gives the memory that the last run had.
    async fn run(
        &self,
        module: &Path,
        plugin: &Plugin,
        queued: QueuedFlag<'_>,
    ) -> io::Result<(Finding, u64)> {
        let queue = self.queue.get_or_init(async || {
            let cores = spawn_blocking(available_parallelism).await.ok().and_then(Result::ok);
            let cores = cores.map_or(1, NonZeroUsize::get);
            Queue::new(count_turns(spare_memory().await, self.limits.memory, cores))
        });
        let (queue, mut queued, mut usage) = (queue.await, Some(queued), Usage::default());
        let mut has_compiled = false;
        loop {
            let turn = queue.join(usage.needed).await.map_err(io::Error::other)?;
            drop(queued);
            let (plugin, configurations) = plugin.split();
            let order = Order {
                module: module.to_owned(),
                target: self.target.clone(),
                plugin,
                memory: self.limits.memory.min(spare_memory().await),
                timeout: self.limits.timeout,
            };
            let run = Run { order: &order, configurations, turn, usage: &mut usage };
            if let Some(finding) = run.execute(&self.program).await? {
                return Ok((finding, order.memory));
            }
            // A module that is merely large has done nothing to lose its deadline in the queue.
            has_compiled |= usage.compile_time.is_some();
            queued = (!has_compiled).then(|| QueuedFlag::raise(&self.is_queued));
            usage.restart();
        }
    }
}

/// Clears the flag when it is dropped, so also when the trial is cancelled.
struct QueuedFlag<'a>(&'a AtomicBool);

impl<'a> QueuedFlag<'a> {
    fn raise(flag: &'a AtomicBool) -> Self {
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
    let spare = spawn_blocking(|| container::spare_memory(Path::new("/"))).await;
    spare.ok().flatten().unwrap_or(u64::MAX)
}

/// Else 1,000 plugins that start together would each take a thread.
const MAX_LOOKUPS: usize = 4;

#[cfg(test)]
mod tests;
