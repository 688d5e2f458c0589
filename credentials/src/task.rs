//! Passes the panic of a spawned task on to the task that waits for it.

use std::{future::pending, panic::resume_unwind};

use tokio::task::JoinError;

/// Returns the output of a task, or resumes its panic. A task is cancelled only when the runtime
/// shuts down, which also drops the caller, so this then waits forever.
pub(crate) async fn output_or_panic<T>(joined: Result<T, JoinError>) -> T {
    match joined.map_err(JoinError::try_into_panic) {
        Ok(output) => output,
        Err(Ok(panic)) => resume_unwind(panic),
        Err(Err(_cancelled)) => pending().await,
    }
}

/// Runs `work` on the blocking pool. If `work` panics, so does the caller.
pub(crate) async fn blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    output_or_panic(tokio::task::spawn_blocking(work).await).await
}
