//! `larder status --wait` polls the sidecar until Envoy runs every wanted version, or will not.

use std::time::Duration;

use axum::http::Method;
use larder_plugins::Progress;
use tokio::time::{Instant, sleep, timeout_at};

use super::client::call_api;
use crate::{config::Address, http::api_types::Overview};

/// The error says why the wait has ended without success. A sidecar that does not answer may be
/// starting, so the wait goes on.
pub(super) async fn wait_for_envoy(address: &Address, limit: Duration) -> Result<(), String> {
    let (began, mut awaited) = (Instant::now(), "the sidecar".to_owned());
    let poll = async {
        loop {
            // The sidecar may not yet have noticed an edit that was made just before this command.
            let is_current = began.elapsed() >= RELOAD_TIME;
            if let Ok(Ok(overview)) = call_api::<Overview>(address, Method::GET, "/v1/status").await
            {
                let names = |progress| {
                    let plugins =
                        overview.plugins.iter().filter(|it| it.progress == progress && !it.removed);
                    plugins.map(|plugin| &*plugin.name).collect::<Vec<_>>().join(", ")
                };
                let (under_way, stopped) = (names(Progress::UnderWay), names(Progress::Stopped));
                match overview.config_error {
                    _ if !is_current => {}
                    Some(_) => return Err("the configuration was not reloaded".into()),
                    None if !stopped.is_empty() => {
                        return Err(format!("{stopped} will not become ready without a change"));
                    }
                    None if under_way.is_empty() => return Ok(()),
                    None => awaited = under_way,
                }
            }
            sleep(POLL_INTERVAL).await;
        }
    };
    let result = timeout_at(began + RELOAD_TIME + limit, poll).await;
    result.unwrap_or_else(|_| {
        Err(format!("still waiting for {awaited} after {}", humantime::format_duration(limit)))
    })
}

const RELOAD_TIME: Duration = Duration::from_secs(1);
const POLL_INTERVAL: Duration = Duration::from_millis(100);
