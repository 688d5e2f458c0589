//! Runs a program that prints credentials.

use std::{process::Stdio, time::Duration};

use rustix::process::{Pid, Signal, kill_process_group};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    process::{Child, Command},
};

use crate::error::Problem;

pub(crate) struct Output {
    pub(crate) status: std::process::ExitStatus,
    pub(crate) stdout: Vec<u8>,
}

impl Output {
    /// Parses the program's output. The error never quotes the output, which may hold a secret.
    pub(crate) fn json<T: serde::de::DeserializeOwned>(&self) -> Result<T, Problem> {
        if !self.status.success() {
            return Err(format!("failed with {}; run it by hand to see why", self.status).into());
        }
        serde_json::from_slice(&self.stdout)
            .map_err(|_| "did not print the JSON that its protocol asks for".into())
    }
}

/// Runs the program, and kills it after `timeout`.
pub(crate) async fn run(
    command: &mut Command,
    input: &str,
    timeout: Duration,
) -> Result<Output, Problem> {
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).process_group(0);
    let mut group = ProcessGroup(
        command.spawn().map_err(|error| Problem::with_cause("cannot be started", error))?,
    );
    let child = &mut group.0;
    let communicate = async {
        if let Some(mut stdin) = child.stdin.take() {
            // A program may exit without reading its input, which is no failure.
            let _ = stdin.write_all(input.as_bytes()).await;
        }
        let mut stdout = Vec::new();
        if let Some(pipe) = child.stdout.take() {
            pipe.take(MAX_OUTPUT + 1).read_to_end(&mut stdout).await?;
        }
        if stdout.len() as u64 > MAX_OUTPUT {
            return Err(std::io::Error::other("it printed more than 1 MiB"));
        }
        Ok(Output { status: child.wait().await?, stdout })
    };
    match tokio::time::timeout(timeout, communicate).await {
        Ok(output) => output.map_err(|error| Problem::with_cause("failed", error)),
        Err(_) => Err(format!("timed out after {timeout:?}").into()),
    }
}

/// Kills the child's process group when dropped. Plugins are often scripts, and the processes that
/// they start must end with them.
struct ProcessGroup(Child);

impl Drop for ProcessGroup {
    fn drop(&mut self) {
        // `id` is `None` once the child has been reaped, when another process may reuse the id.
        if let Some(leader) = self.0.id().and_then(|id| Pid::from_raw(id.try_into().ok()?)) {
            let _ = kill_process_group(leader, Signal::KILL);
        }
    }
}

const MAX_OUTPUT: u64 = 1 << 20;
