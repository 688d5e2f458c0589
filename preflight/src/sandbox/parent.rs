//! The parent's side of a trial: starts one child process, sends the request and reads the
//! messages.

use std::{io, os::unix::process::ExitStatusExt, path::Path, process::Stdio, time::Duration};

use rustix::process::Signal;
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    process::{Child, Command},
    time::timeout,
};

use super::{
    child::{CHILD_ENV_VAR, ChildMessage},
    queue::{CpuUsage, Permit},
};
use crate::{
    trial::{TrialRequest, TrialResult, out_of_memory, out_of_time},
    types::{Report, Stage, Verdict},
};

pub(super) struct ChildRun<'a> {
    /// The plugin's two configurations are left out of this, and sent after it as raw bytes.
    pub(super) request: &'a TrialRequest,
    pub(super) configurations: [&'a [u8]; 2],
    pub(super) permit: Permit,
    pub(super) usage: &'a mut CpuUsage,
}

impl ChildRun<'_> {
    /// Returns `None` if the run was preempted by another trial.
    pub(super) async fn execute(mut self, program: &Path) -> io::Result<Option<TrialResult>> {
        let (request, mut stage) = (self.request, Stage::Start);
        let limit_result = |stage, reason| {
            let report = Report::new(Verdict::Inconclusive, stage, reason);
            Some(TrialResult { report, hit_limit: true })
        };
        if request.memory < MIN_MEMORY {
            return Ok(limit_result(stage, out_of_memory(request.memory)));
        }
        let mut child = Command::new(program)
            .arg0("larder-trial")
            .env_clear()
            .env(CHILD_ENV_VAR, "1")
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .kill_on_drop(true)
            .spawn()?;
        let deadline = request.timeout.saturating_mul(WALL_CLOCK_FACTOR).max(MIN_WALL_CLOCK);
        let ended = timeout(deadline, self.exchange_messages(&mut child, &mut stage)).await;
        // The child's memory must be free before the next trial gets the permit.
        child.kill().await?;
        let starved = |_| {
            io::Error::other(format!(
                "the machine is too busy: in {deadline:?} it got less than {:?} of processor time",
                request.timeout
            ))
        };
        let reason = match ended.map_err(starved)?? {
            Some(ChildMessage::Used(_)) => return Ok(None),
            Some(ChildMessage::Done(result)) => return Ok(Some(result)),
            Some(ChildMessage::OutOfTime) => out_of_time(request.timeout),
            Some(ChildMessage::OutOfMemory) => out_of_memory(request.memory),
            Some(ChildMessage::Panicked) => "the trial's runtime crashed on it".to_owned(),
            _ if has_aborted_itself(&mut child).await? => out_of_memory(request.memory),
            _ => {
                let status = child.wait().await?;
                return Err(io::Error::other(format!("its process ended early, {status}")));
            }
        };
        Ok(limit_result(stage, reason))
    }

    /// Returns the child's last message, or `None` if the child ended without one. That message is
    /// [`ChildMessage::Used`] if the run is preempted.
    async fn exchange_messages(
        &mut self,
        child: &mut Child,
        stage: &mut Stage,
    ) -> io::Result<Option<ChildMessage>> {
        let (Some(mut stdin), Some(stdout)) = (child.stdin.take(), child.stdout.take()) else {
            return Ok(None);
        };
        let silent = |_| io::Error::other(format!("its process did not run for {MAX_SILENCE:?}"));
        let head = (self.request, self.configurations.map(<[u8]>::len));
        let line = serde_json::to_string(&head)? + "\n";
        for bytes in [line.as_bytes()].into_iter().chain(self.configurations) {
            timeout(MAX_SILENCE, stdin.write_all(bytes)).await.map_err(silent)??;
        }
        let mut stdout = BufReader::new(stdout);
        loop {
            let (mut line, mut next) = (String::new(), (&mut stdout).take(MAX_MESSAGE));
            if timeout(MAX_SILENCE, next.read_line(&mut line)).await.map_err(silent)?? == 0 {
                return child.wait().await.map(|_| None);
            }
            match serde_json::from_str(&line)? {
                ChildMessage::Used(used) => {
                    self.usage.used = used;
                    // A run that is out of time is about to report its result, so let it finish.
                    if used < self.request.timeout
                        && self.usage.may_be_preempted(self.request.timeout)
                        && self.permit.should_yield(used)
                    {
                        return Ok(Some(ChildMessage::Used(used)));
                    }
                }
                ChildMessage::Reached(reached) => {
                    self.usage.compile_time.get_or_insert(self.usage.used);
                    *stage = reached;
                }
                last => return Ok(Some(last)),
            }
        }
    }
}

/// Whether the child aborted because it ran out of memory or stack. Rust writes to stderr before
/// such an abort, while a signal from outside leaves stderr empty.
async fn has_aborted_itself(child: &mut Child) -> io::Result<bool> {
    let is_abort = child.wait().await?.signal() == Some(Signal::ABORT.as_raw());
    match &mut child.stderr {
        Some(stderr) if is_abort => Ok(stderr.read_u8().await.is_ok()),
        _ => Ok(false),
    }
}

/// The largest report has the failures of 200 tests.
const MAX_MESSAGE: u64 = 16 << 20;
/// The memory that the child needs for the smallest plugin.
const MIN_MEMORY: u64 = 12 << 20;
/// In wall-clock time a trial may take this many times its limit. At its low priority, it gets only
/// a tenth of a core that it shares with one busy process.
const WALL_CLOCK_FACTOR: u32 = 50;
const MIN_WALL_CLOCK: Duration = Duration::from_secs(300);
const MAX_SILENCE: Duration = Duration::from_secs(30);
