//! Runs trials in child processes, which cannot hurt their parent.

use std::{
    io,
    os::unix::process::ExitStatusExt,
    path::{Path, PathBuf},
    process::Stdio,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use bytesize::ByteSize;
use rustix::process::Signal;
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    process::{Child, Command},
    sync::{OnceCell, Semaphore},
    task::spawn_blocking,
    time::timeout,
};

use crate::{
    Plugin, Report, Stage, Target, Verdict,
    child::{Finding, MARK, Message, Order},
    container,
    trial::{out_of_memory, out_of_time},
    verdicts::Slot,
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

/// Runs trials, as many at once as memory allows and at most four. Clones share that bound.
#[derive(Clone)]
pub struct Runner {
    program: PathBuf,
    target: Target,
    limits: Limits,
    dir: Option<PathBuf>,
    reads_stored: bool,
    turns: Arc<OnceCell<Semaphore>>,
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
            turns: Arc::default(),
            is_queued: Arc::default(),
        }
    }

    /// Keeps verdicts in a directory of their own, so that no trial is run twice.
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
    /// caller can leave that time out of a deadline. Use it for one trial at a time.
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
        let (runner, path, owned) = (self.clone(), module.to_owned(), plugin.clone());
        let (slot, known) = spawn_blocking(move || {
            let Self { program, target, limits, dir, reads_stored, .. } = runner;
            let slot = dir.map(|dir| Slot::new(&dir, &program, &path, (&target, &owned, limits)));
            let slot = slot.transpose()?;
            let known = slot.as_ref().filter(|_| reads_stored).and_then(Slot::read);
            io::Result::Ok((slot, known))
        })
        .await??;
        if let Some(Finding { report, .. }) = known {
            return Ok(Report { stored: true, ..report });
        }

        let turns = self.turns.get_or_init(async || {
            let fitting = spare_memory().await / self.limits.memory.max(1);
            Semaphore::new(fitting.clamp(1, MAX_PARALLEL) as usize)
        });
        let queued = QueuedFlag::raise(&self.is_queued);
        let _turn = turns.await.acquire().await;
        drop(queued);
        let order = Order {
            module: module.to_owned(),
            target: self.target.clone(),
            plugin: plugin.clone(),
            memory: self.limits.memory.min(spare_memory().await),
            timeout: self.limits.timeout,
        };
        let mut finding = self.run(&order).await?;
        if order.memory < self.limits.memory && finding.limited {
            // Not stored, so that a larger container tries again.
            let spare = ByteSize(order.memory);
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

    async fn run(&self, order: &Order) -> io::Result<Finding> {
        let mut stage = Stage::Start;
        let limited = |stage, reason| Finding {
            report: Report::new(Verdict::Inconclusive, stage, reason),
            limited: true,
        };
        if order.memory < MIN_MEMORY {
            return Ok(limited(stage, out_of_memory(order.memory)));
        }
        let mut child = Command::new(&self.program)
            .arg0("larder-trial")
            .env_clear()
            .env(MARK, "1")
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .kill_on_drop(true)
            .spawn()?;
        let deadline = order.timeout.saturating_mul(WALL_CLOCK_FACTOR).max(MIN_WALL_CLOCK);
        let ended = timeout(deadline, converse(&mut child, order, &mut stage)).await;
        // Its memory must be free before the next trial takes the turn.
        child.kill().await?;
        let starved = |_| {
            io::Error::other(format!(
                "the machine is too busy: in {deadline:?} it got less than {:?} of processor time",
                order.timeout
            ))
        };
        let reason = match ended.map_err(starved)?? {
            Some(Message::Done(finding)) => return Ok(finding),
            Some(Message::OutOfTime) => out_of_time(order.timeout),
            Some(Message::OutOfMemory) => out_of_memory(order.memory),
            Some(Message::Panicked) => "the trial's runtime crashed on it".to_owned(),
            _ if has_aborted_itself(&mut child).await? => out_of_memory(order.memory),
            _ => {
                let status = child.wait().await?;
                return Err(io::Error::other(format!("its process ended early, {status}")));
            }
        };
        Ok(limited(stage, reason))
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

/// Gives the child's last message, or `None` if it ended without one.
async fn converse(
    child: &mut Child,
    order: &Order,
    stage: &mut Stage,
) -> io::Result<Option<Message>> {
    let (Some(mut stdin), Some(stdout)) = (child.stdin.take(), child.stdout.take()) else {
        return Ok(None);
    };
    let silent = |_| io::Error::other(format!("its process did not run for {MAX_SILENCE:?}"));
    let line = serde_json::to_string(order)? + "\n";
    timeout(MAX_SILENCE, stdin.write_all(line.as_bytes())).await.map_err(silent)??;
    let mut stdout = BufReader::new(stdout);
    loop {
        let (mut line, mut next) = (String::new(), (&mut stdout).take(MAX_MESSAGE));
        if timeout(MAX_SILENCE, next.read_line(&mut line)).await.map_err(silent)?? == 0 {
            return child.wait().await.map(|_| None);
        }
        match serde_json::from_str(&line)? {
            Message::Alive => {}
            Message::Reached(reached) => *stage = reached,
            last => return Ok(Some(last)),
        }
    }
}

/// Rust says why before it aborts over memory or stack. A signal from outside comes with no word.
async fn has_aborted_itself(child: &mut Child) -> io::Result<bool> {
    let is_abort = child.wait().await?.signal() == Some(Signal::ABORT.as_raw());
    match &mut child.stderr {
        Some(stderr) if is_abort => Ok(stderr.read_u8().await.is_ok()),
        _ => Ok(false),
    }
}

async fn spare_memory() -> u64 {
    let spare = spawn_blocking(|| container::spare_memory(Path::new("/"))).await;
    spare.ok().flatten().unwrap_or(u64::MAX)
}

const MAX_PARALLEL: u64 = 4;
const MAX_MESSAGE: u64 = 1 << 20;
/// What the child needs for the smallest plugin.
const MIN_MEMORY: u64 = 12 << 20;
/// On the wall clock a trial may take this many times its limit. At its low priority, it gets a
/// tenth of a core that it shares with one busy process.
const WALL_CLOCK_FACTOR: u32 = 50;
const MIN_WALL_CLOCK: Duration = Duration::from_secs(300);
const MAX_SILENCE: Duration = Duration::from_secs(30);

#[cfg(test)]
mod tests;
