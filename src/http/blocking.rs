//! Keeps reads of the cache off the async thread.

use std::fmt::Display;

use larder_fetcher::Code;

use super::api_types::Problem;

/// Runs `work`, which reads the cache, on a blocking thread.
pub(super) async fn run_blocking<T: Send + 'static, E: Display + Send + 'static>(
    work: impl FnOnce() -> Result<T, E> + Send + 'static,
) -> Result<T, Problem> {
    let failed = |error: &dyn Display| {
        Problem::new(Code::Unavailable, format_args!("reading the cache: {error}"))
    };
    tokio::task::spawn_blocking(work)
        .await
        .map_err(|error| failed(&error))?
        .map_err(|error| failed(&error))
}
