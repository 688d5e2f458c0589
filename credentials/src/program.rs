//! Runs a program that prints credentials.

use std::{process::Stdio, time::Duration};

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    process::Command,
};

pub(crate) struct Output {
    pub(crate) status: std::process::ExitStatus,
    pub(crate) stdout: Vec<u8>,
}

impl Output {
    /// What it printed, on either stream, may hold a secret and is never shown.
    pub(crate) fn json<T: serde::de::DeserializeOwned>(&self) -> Result<T, String> {
        if !self.status.success() {
            return Err(format!("failed with {}; run it by hand to see why", self.status));
        }
        serde_json::from_slice(&self.stdout)
            .map_err(|_| "did not print the JSON that its protocol asks for".to_owned())
    }
}

/// Kills the program at the deadline. The error completes a sentence about it.
pub(crate) async fn run(
    command: &mut Command,
    input: &str,
    deadline: Duration,
) -> Result<Output, String> {
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).kill_on_drop(true);
    let mut child = command.spawn().map_err(|error| format!("cannot be started: {error}"))?;
    let converse = async {
        if let Some(mut stdin) = child.stdin.take() {
            // It may answer without reading.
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
    match tokio::time::timeout(deadline, converse).await {
        Ok(output) => output.map_err(|error| format!("failed: {error}")),
        Err(_) => Err(format!("timed out after {deadline:?}")),
    }
}

const MAX_OUTPUT: u64 = 1 << 20;
