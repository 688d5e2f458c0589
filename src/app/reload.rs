//! Reloads the configuration file when it or a tests file changes, or on SIGHUP. The file is polled, which also
//! notices when kubelet swaps the symlinks of a mounted ConfigMap.

use std::{sync::Arc, time::Duration};

use larder_plugins::{propagate_panic, text::error_text};
use tokio::{
    signal::unix::Signal,
    task::spawn_blocking,
    time::{Instant, sleep},
};

use crate::{
    config::Loader,
    http::{AppState, ReloadStatus},
};

pub(super) async fn watch(state: Arc<AppState>, loader: Arc<Loader>, mut hangup: Signal) {
    let (mut applied, mut last_read) = (Ok(loader.text.clone()), Ok(loader.text.clone()));
    // A failed reload is retried, since a key file that the configuration names may appear later.
    let mut retry_at = None;
    let mut last_tests_changes = Vec::new();
    loop {
        let got_sighup = tokio::select! {
            _ = hangup.recv() => true,
            () = sleep(POLL_INTERVAL) => false,
        };
        let reader = loader.clone();
        let read = move || (reader.read().map_err(|error| error.0), reader.tests_files.changes());
        let Some((text, tests_changes)) = propagate_panic(spawn_blocking(read).await) else {
            continue;
        };
        // A change applies only once two reads in a row agree, since a half-written file may look
        // like one with no plugins and nothing denied.
        let is_retry = text == applied && retry_at.is_some_and(|at| at <= Instant::now());
        let is_stable = text == last_read && tests_changes == last_tests_changes;
        if got_sighup || is_retry || is_stable && (text != applied || !tests_changes.is_empty()) {
            applied = text.clone();
            let outcome = reload(&state, loader.clone(), text.clone()).await;
            retry_at = outcome.is_err().then(|| Instant::now() + RETRY_INTERVAL);
            let mut status = state.reload_status.lock();
            match outcome {
                Ok(restart_needed) => {
                    tracing::info!("reloaded the configuration");
                    if !restart_needed.is_empty() {
                        tracing::warn!(
                            keys = restart_needed.join(", "),
                            "these changes need a restart"
                        );
                    }
                    *status = ReloadStatus { error: None, restart_needed };
                }
                Err(error) => {
                    let error = error_text(&error);
                    if status.error.replace(error.clone()).as_ref() != Some(&error) || !is_retry {
                        tracing::error!(
                            error,
                            "the configuration was not reloaded, and all runs as before"
                        );
                    }
                }
            }
        }
        (last_read, last_tests_changes) = (text, tests_changes);
    }
}

/// Applies `text`, and returns the changed keys that need a restart.
async fn reload(
    state: &AppState,
    loader: Arc<Loader>,
    text: Result<String, String>,
) -> anyhow::Result<Vec<String>> {
    let text = text.map_err(anyhow::Error::msg)?;
    let (dynamic, restart_needed) = spawn_blocking(move || loader.reparse(&text)).await??;
    state.plugins.apply(&dynamic).await?;
    if let Some(controller) = &state.controller {
        controller.restrict(&dynamic).await?;
    }
    Ok(restart_needed)
}

const POLL_INTERVAL: Duration = Duration::from_millis(250);
const RETRY_INTERVAL: Duration = Duration::from_secs(2);
