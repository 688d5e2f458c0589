//! Moves disk and CPU work off the async threads.

use crate::error::Error;

/// Runs `work` on Tokio's blocking pool. A panic in `work` becomes an error.
pub(crate) async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, Error> + Send + 'static,
) -> Result<T, Error> {
    tokio::task::spawn_blocking(work).await?
}
