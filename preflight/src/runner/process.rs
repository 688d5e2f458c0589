//! One run of a trial, in a child process.

use std::{io, os::unix::process::ExitStatusExt, path::Path, process::Stdio, time::Duration};

use rustix::process::Signal;
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    process::{Child, Command},
    time::timeout,
};

use super::queue::{Turn, Usage};
use crate::{
    Report, Stage, Verdict,
    child::{Finding, MARK, Message, Order},
    trial::{out_of_memory, out_of_time},
};

pub(super) struct Run<'a> {
    /// Its plugin lacks the configurations.
    pub(super) order: &'a Order,
    pub(super) configurations: [&'a [u8]; 2],
    pub(super) turn: Turn,
    pub(super) usage: &'a mut Usage,
}

impl Run<'_> {
    /// Gives `None` if the run was ended for another trial.
    pub(super) async fn execute(mut self, program: &Path) -> io::Result<Option<Finding>> {
        let (order, mut stage) = (self.order, Stage::Start);
        let limited = |stage, reason| {
            let report = Report::new(Verdict::Inconclusive, stage, reason);
            Some(Finding { report, limited: true })
        };
        if order.memory < MIN_MEMORY {
            return Ok(limited(stage, out_of_memory(order.memory)));
        }
        let mut child = Command::new(program)
            .arg0("larder-trial")
            .env_clear()
            .env(MARK, "1")
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .kill_on_drop(true)
            .spawn()?;
        let deadline = order.timeout.saturating_mul(WALL_CLOCK_FACTOR).max(MIN_WALL_CLOCK);
        let ended = timeout(deadline, self.converse(&mut child, &mut stage)).await;
        // Its memory must be free before the next trial takes the turn.
        child.kill().await?;
        let starved = |_| {
            io::Error::other(format!(
                "the machine is too busy: in {deadline:?} it got less than {:?} of processor time",
                order.timeout
            ))
        };
        let reason = match ended.map_err(starved)?? {
            Some(Message::Used(_)) => return Ok(None),
            Some(Message::Done(finding)) => return Ok(Some(finding)),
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

    /// Gives the child's last message, or `None` if it ended without one. That message is
    /// [`Message::Used`] if the run must give up its turn.
    async fn converse(
        &mut self,
        child: &mut Child,
        stage: &mut Stage,
    ) -> io::Result<Option<Message>> {
        let (Some(mut stdin), Some(stdout)) = (child.stdin.take(), child.stdout.take()) else {
            return Ok(None);
        };
        let silent = |_| io::Error::other(format!("its process did not run for {MAX_SILENCE:?}"));
        let head = (self.order, self.configurations.map(<[u8]>::len));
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
                Message::Used(used) => {
                    self.usage.used = used;
                    // A run that is out of time is about to give its verdict.
                    if used < self.order.timeout
                        && self.usage.may_be_interrupted(self.order.timeout)
                        && self.turn.yield_after(used)
                    {
                        return Ok(Some(Message::Used(used)));
                    }
                }
                Message::Reached(reached) => {
                    self.usage.compile_time.get_or_insert(self.usage.used);
                    *stage = reached;
                }
                last => return Ok(Some(last)),
            }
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

const MAX_MESSAGE: u64 = 1 << 20;
/// What the child needs for the smallest plugin.
const MIN_MEMORY: u64 = 12 << 20;
/// On the wall clock a trial may take this many times its limit. At its low priority, it gets a
/// tenth of a core that it shares with one busy process.
const WALL_CLOCK_FACTOR: u32 = 50;
const MIN_WALL_CLOCK: Duration = Duration::from_secs(300);
const MAX_SILENCE: Duration = Duration::from_secs(30);
