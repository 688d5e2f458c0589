//! `larder serve`: start-up, upkeep and shutdown.

mod browser;
mod listener;
mod module_bytes;
mod module_list;
mod page;
mod plugin_routes;
mod query;
mod recent;
mod reload;
mod routes;
mod seats;
mod systemd;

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
use parking_lot::Mutex;
use tokio::{
    runtime::Handle,
    signal::unix::{Signal, SignalKind, signal},
    sync::Semaphore,
};

use self::listener::{Listener, Role};
use crate::{
    config::{Config, Invalid},
    envoy::xds::{self, Relay},
    metrics::Metrics,
    plugins::Plugins,
    supervisor::{Supervisor, joined},
};

/// What the routes share.
struct Sidecar {
    fetcher: Fetcher,
    bodies: module_bytes::Bodies,
    recent: recent::Recent,
    secrets: Secrets,
    plugins: Arc<Plugins>,
    refreshes: Semaphore,
    relay: Option<Arc<Relay>>,
    reloaded: Mutex<reload::Outcome>,
    metrics: Arc<Metrics>,
    stopping: AtomicBool,
}

/// Does the part of start-up that blocks, and returns the rest. The API answers on `api_runtime`.
pub(crate) fn prepare(
    config: Config,
    api_runtime: Handle,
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
    let relay = match (config.envoy.upstream.clone(), &config.envoy.xds_listen) {
        (Some(_), None) => {
            return Err(Invalid(
                "envoy.upstream needs envoy.xdsListen, for Envoy to connect to".into(),
            )
            .into());
        }
        (upstream, _) => {
            upstream.map(|it| Relay::new(it, metrics.clone()).map(Arc::new)).transpose()?
        }
    };
    let api = Listener::bind(&config.listen)?;
    let probes = config.probe_listen.as_ref().map(Listener::bind).transpose()?;
    let xds = config.envoy.xds_listen.as_ref().map(Listener::bind).transpose()?;
    let supervisor = Supervisor::default();
    let sidecar = Arc::new(Sidecar {
        plugins: Arc::new(Plugins::new(
            &config,
            fetcher.clone(),
            secrets.clone(),
            supervisor.clone(),
        )?),
        refreshes: Semaphore::new(seats::FOR_REFRESHES),
        relay,
        bodies: module_bytes::Bodies::new(fetcher.store().clone()),
        recent: recent::Recent::new(),
        fetcher: fetcher.with_max_waiting(seats::FOR_JOINING_PULLS),
        secrets,
        reloaded: Mutex::default(),
        metrics,
        stopping: AtomicBool::new(false),
    });
    let is_reloadable = config.origin.can_be_followed();

    let tasks = supervisor.clone();
    let serve = async move {
        let mut stop = Stop([signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?]);
        // Caught in any case, so that it never ends the process.
        let hangup = signal(SignalKind::hangup())?;
        tasks.spawn("watches Secrets", sidecar.secrets.run());
        // Before any listener answers, so that Envoy's files exist once the sidecar is healthy.
        sidecar.plugins.apply(&config.wishes).await?;
        tasks.spawn("times the start", time_start_up(sidecar.clone(), started));

        let [probe_listen, xds_listen] =
            [&probes, &xds].map(|it| it.as_ref().map(Listener::address));
        let listen = api.address();
        let api = api.serve(routes::api(sidecar.clone()), Role::Api, &api_runtime, &tasks)?;
        // These two are answered until the very end.
        let _probes = probes
            .map(|it| it.serve(routes::probes(sidecar.clone()), Role::Probes, &api_runtime, &tasks))
            .transpose()?;
        let _xds = xds
            .map(|it| {
                it.serve(
                    xds::router(sidecar.plugins.clone(), sidecar.relay.clone()),
                    Role::Xds,
                    &Handle::current(),
                    &tasks,
                )
            })
            .transpose()?;
        tasks.spawn(
            "tells systemd of the start",
            systemd::notify_when_started(sidecar.plugins.clone()),
        );
        tasks.spawn("sweeps the cache", sweep(sidecar.fetcher.store().clone()));
        if is_reloadable {
            tasks.spawn(
                "reloads the configuration",
                reload::follow(sidecar.clone(), Arc::new(config.origin), hangup),
            );
        }
        tracing::info!(
            %listen,
            probe_listen = probe_listen.map(tracing::field::display),
            xds_listen = xds_listen.map(tracing::field::display),
            cache_dir = &*config.cache_dir.to_string_lossy(),
            version = crate::VERSION,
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
    };
    Ok(async move { supervisor.unless_panicked(serve).await })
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

async fn time_start_up(sidecar: Arc<Sidecar>, started: Instant) {
    sidecar.plugins.until_ready().await;
    sidecar.metrics.started(started.elapsed());
}

async fn sweep(store: Store) {
    let mut was_read_only = false;
    loop {
        let store = store.clone();
        let swept = tokio::task::spawn_blocking(move || store.sweep()).await;
        let error = joined(swept).and_then(Result::err);
        let is_read_only = error.as_ref().is_some_and(larder_cache::Error::is_read_only);
        match error {
            Some(error) if !is_read_only => tracing::warn!(%error, "cannot sweep the cache"),
            Some(error) if !was_read_only => {
                tracing::warn!(%error, "the cache is read-only, so it serves only what it holds");
            }
            _ => {}
        }
        was_read_only = is_read_only;
        tokio::time::sleep(SWEEP_INTERVAL).await;
    }
}

const SWEEP_INTERVAL: Duration = Duration::from_secs(30);
