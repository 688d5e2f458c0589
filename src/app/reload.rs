//! Follows the configuration file. It is polled, which sees a ConfigMap's swap of symlinks too.

use std::{sync::Arc, time::Duration};

use larder_plugins::propagate_panic;
use tokio::{
    signal::unix::Signal,
    task::spawn_blocking,
    time::{Instant, sleep},
};

use crate::{
    config::Loader,
    error::describe,
    http::{AppState, ReloadStatus},
};

pub(super) async fn follow(state: Arc<AppState>, loader: Arc<Loader>, mut hangup: Signal) {
    let (mut applied, mut seen) = (Ok(loader.text.clone()), Ok(loader.text.clone()));
    // A key file that it names may come later than the configuration.
    let mut retry_at = None;
    loop {
        let is_asked = tokio::select! {
            _ = hangup.recv() => true,
            () = sleep(INTERVAL) => false,
        };
        let source = loader.clone();
        let Some(text) =
            propagate_panic(spawn_blocking(move || source.read().map_err(|error| error.0)).await)
        else {
            continue;
        };
        // A file that is being written may look like one with no plugins and nothing denied.
        let is_retry = text == applied && retry_at.is_some_and(|at| at <= Instant::now());
        if is_asked || is_retry || (text == seen && text != applied) {
            applied = text.clone();
            let outcome = reload(&state, loader.clone(), text.clone()).await;
            retry_at = outcome.is_err().then(|| Instant::now() + RETRY);
            let mut shown = state.reload_status.lock();
            match outcome {
                Ok(restart_needed) => {
                    tracing::info!("reloaded the configuration");
                    if !restart_needed.is_empty() {
                        tracing::warn!(
                            keys = restart_needed.join(", "),
                            "these changes need a restart"
                        );
                    }
                    *shown = ReloadStatus { error: None, restart_needed };
                }
                Err(error) => {
                    let error = describe(&error);
                    if shown.error.replace(error.clone()).as_ref() != Some(&error) || !is_retry {
                        tracing::error!(
                            error,
                            "the configuration was not reloaded, and all runs as before"
                        );
                    }
                }
            }
        }
        seen = text;
    }
}

async fn reload(
    state: &AppState,
    loader: Arc<Loader>,
    text: Result<String, String>,
) -> anyhow::Result<Vec<String>> {
    let text = text.map_err(anyhow::Error::msg)?;
    let (dynamic, restart_needed) = spawn_blocking(move || loader.reinterpret(&text)).await??;
    state.plugins.apply(&dynamic).await?;
    Ok(restart_needed)
}

const INTERVAL: Duration = Duration::from_millis(250);
const RETRY: Duration = Duration::from_secs(2);
