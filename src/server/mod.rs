//! `larder serve`: start-up, upkeep and shutdown.

mod browser;
mod listener;
mod module_bytes;
mod query;
mod routes;

use std::{
    process::ExitCode,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::{Duration, Instant},
};

use anyhow::Context;
use larder_cache::Store;
use larder_credentials::Secrets;
use larder_fetcher::Fetcher;
use tokio::signal::unix::{Signal, SignalKind, signal};

use self::listener::Listener;
use crate::{config::Config, metrics::Metrics};

/// What the routes share.
struct Sidecar {
    fetcher: Fetcher,
    secrets: Secrets,
    metrics: Arc<Metrics>,
    stopping: AtomicBool,
}

/// Does the part of start-up that blocks, and returns the rest.
pub(crate) fn prepare(
    config: Config,
) -> anyhow::Result<impl Future<Output = anyhow::Result<ExitCode>>> {
    let started = Instant::now();
    let metrics = Arc::new(Metrics::new());
    let observer = metrics.clone();
    let (fetcher, secrets) = config.fetcher(Arc::new(move |_, event| observer.observe(event)))?;
    std::fs::create_dir_all(&config.cache_dir)
        .with_context(|| format!("cannot create cacheDir {}", config.cache_dir.display()))?;
    // Not fatal: what is cached must be served even while a Secret is broken.
    for error in config.docker_config().load().1 {
        tracing::warn!(%error, "a docker config cannot be used");
    }
    let api = Listener::bind(&config.listen)?;
    let probes = config.probe_listen.as_ref().map(Listener::bind).transpose()?;
    let sidecar = Arc::new(Sidecar { fetcher, secrets, metrics, stopping: AtomicBool::new(false) });

    Ok(async move {
        let mut stop = Stop([signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?]);
        let (listen, probe_listen) = (api.address(), probes.as_ref().map(Listener::address));
        let api = api.serve(routes::api(sidecar.clone()))?;
        // Probes are answered until the very end.
        let _probes =
            probes.map(|probes| probes.serve(routes::probes(sidecar.clone()))).transpose()?;
        tokio::spawn(sidecar.secrets.run());
        tokio::spawn(sweep(sidecar.fetcher.store().clone()));
        sidecar.metrics.started(started.elapsed());
        tracing::info!(
            %listen,
            probe_listen = probe_listen.map(tracing::field::display),
            cache_dir = ?config.cache_dir,
            version = env!("CARGO_PKG_VERSION"),
            "serving"
        );

        stop.requested().await;
        sidecar.stopping.store(true, Ordering::Relaxed);
        tracing::info!("finishing what is in flight");
        let drained = async {
            api.drain().await;
            sidecar.fetcher.settle().await;
        };
        tokio::select! {
            () = drained => tracing::info!("stopped"),
            () = tokio::time::sleep(config.shutdown_timeout) => tracing::warn!("stopped at the deadline"),
            () = stop.requested() => tracing::warn!("stopped by a second signal"),
        }
        Ok(ExitCode::SUCCESS)
    })
}

struct Stop([Signal; 2]);

impl Stop {
    async fn requested(&mut self) {
        let [terminate, interrupt] = &mut self.0;
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    }
}

async fn sweep(store: Store) {
    loop {
        let store = store.clone();
        match tokio::task::spawn_blocking(move || store.sweep()).await {
            Ok(Err(error)) if error.is_read_only() => {
                return tracing::warn!(%error, "the cache is read-only, so it serves only what it holds");
            }
            Ok(Err(error)) => tracing::warn!(%error, "cannot sweep the cache"),
            _ => {}
        }
        tokio::time::sleep(SWEEP_INTERVAL).await;
    }
}

const SWEEP_INTERVAL: Duration = Duration::from_secs(30);
