//! Runs `larder serve`: starts the listeners and background tasks, and drains them at the end.

use std::{
    process::ExitCode,
    sync::{Arc, atomic::Ordering},
    time::{Duration, Instant},
};

use anyhow::Context;
use futures_util::future::join_all;
use larder_cache::Store;
use larder_credentials::Secrets;
use larder_envoy::{EnvoyDelivery, Relay};
use larder_plugins::text::error_text;
use larder_plugins::{Supervisor, propagate_panic};
use tokio::signal::unix::{Signal, SignalKind, signal};

use super::{build, reload, systemd};
use crate::{
    config::{Config, GateConfig},
    error::UsageError,
    http::{
        AppState, Certificate, Listener, Metrics, Protocol,
        gate::{self, Gate},
        routes,
    },
};

/// Does the part of start-up that blocks, and returns the future that runs the sidecar.
pub(crate) fn prepare(
    config: Config,
) -> anyhow::Result<impl Future<Output = anyhow::Result<ExitCode>>> {
    let started = Instant::now();
    config.check_for_serving()?;
    let metrics = Arc::new(Metrics::new());
    let observer = metrics.clone();
    let (fetcher, secrets) =
        build::fetcher(&config, Arc::new(move |_, event| observer.on_fetch_event(event)))?;
    std::fs::create_dir_all(&config.cache_dir)
        .with_context(|| format!("cannot create cacheDir {}", config.cache_dir.display()))?;
    // This is not fatal, since cached modules must be served even while a Secret is broken.
    for error in config.credentials.docker_config.load().1 {
        tracing::warn!(%error, "a docker config cannot be used");
    }
    let relay = relay(&config, metrics.clone())?;
    let api = Listener::bind(&config.listen)?;
    let probes = config.probe_listen.as_ref().map(Listener::bind).transpose()?;
    let xds = config.envoy.xds_listen.as_ref().map(Listener::bind).transpose()?;
    let gate = config.gate.clone().map(|gate| open_gate(gate, &secrets)).transpose()?;
    let (supervisor, delivery) = (Supervisor::default(), EnvoyDelivery::default());
    let plugins = build::plugins(
        &config,
        fetcher.clone(),
        secrets.clone(),
        delivery.clone(),
        supervisor.clone(),
    )?;
    let state = Arc::new(AppState::new(
        fetcher,
        secrets,
        plugins,
        relay,
        gate.as_ref().map(|(gate, _)| gate.clone()),
        metrics,
    ));
    let is_reloadable = config.loader.is_reloadable();

    let tasks = supervisor.clone();
    let serve = async move {
        let mut stop =
            StopSignals([signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?]);
        // SIGHUP is caught even if there is no file to reload, so that it never ends the process.
        let hangup = signal(SignalKind::hangup())?;
        tasks.spawn("watches Secrets", state.secrets.run());
        // This comes before the listeners, so that Envoy's files exist once `/healthz` answers.
        state.plugins.apply(&config.dynamic).await?;
        tasks.spawn("times the start", record_startup_time(state.clone(), started));

        let [probe_listen, xds_listen] =
            [&probes, &xds].map(|listener| listener.as_ref().map(Listener::address));
        let listen = api.address();
        let api = api.serve(routes::api(state.clone()), Protocol::Http1, &tasks)?;
        let gate_listen = gate.as_ref().map(|(_, listener)| listener.address());
        let gate = gate
            .map(|(gate, listener)| {
                gate.follow_credentials(&tasks);
                let tls = gate.certificate.as_ref().map(Certificate::server_config).transpose()?;
                anyhow::Ok(listener.serve(
                    gate::router(gate, state.clone()),
                    Protocol::Remote(tls),
                    &tasks,
                )?)
            })
            .transpose()?;
        // The probe and xDS listeners are not drained. They answer until the process ends.
        let _probes = probes
            .map(|listener| listener.serve(routes::probes(state.clone()), Protocol::Http1, &tasks))
            .transpose()?;
        let _xds = xds
            .map(|listener| {
                let router = larder_envoy::router(
                    state.plugins.clone(),
                    &delivery,
                    state.relay.clone(),
                    &tasks,
                );
                listener.serve(router, Protocol::Grpc, &tasks)
            })
            .transpose()?;
        tasks.spawn(
            "tells systemd of the start",
            systemd::notify_when_started(state.plugins.clone()),
        );
        tasks.spawn("sweeps the cache", sweep_periodically(state.fetcher.store().clone()));
        if is_reloadable {
            tasks.spawn(
                "reloads the configuration",
                reload::watch(state.clone(), Arc::new(config.loader), hangup),
            );
        }
        tracing::info!(
            %listen,
            probe_listen = probe_listen.map(tracing::field::display),
            xds_listen = xds_listen.map(tracing::field::display),
            gate_listen = gate_listen.map(tracing::field::display),
            cache_dir = &*config.cache_dir.to_string_lossy(),
            version = crate::VERSION,
            "serving"
        );

        stop.requested().await;
        state.is_stopping.store(true, Ordering::Relaxed);
        tracing::info!("finishing what is in flight");
        let drained = async {
            join_all([api].into_iter().chain(gate).map(|server| server.drain())).await;
            state.fetcher.wait_for_downloads().await;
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

fn open_gate(config: GateConfig, secrets: &Secrets) -> anyhow::Result<(Arc<Gate>, Listener)> {
    let listener = Listener::bind(&config.listen)?;
    let gate = Gate::new(config, listener.address(), secrets);
    Ok((Arc::new(gate.map_err(|error| UsageError(format!("gate: {error}")))?), listener))
}

/// Builds the relay to the control plane, if `envoy.upstream` is set.
fn relay(config: &Config, metrics: Arc<Metrics>) -> Result<Option<Arc<Relay>>, UsageError> {
    let Some(options) = config.envoy.upstream.clone() else { return Ok(None) };
    let relay = Relay::new(options, Arc::new(move |conversion| metrics.on_conversion(conversion)))
        .map_err(|error| UsageError(format!("envoy.upstream: {}", error_text(&error))))?;
    Ok(Some(Arc::new(relay)))
}

/// SIGTERM and SIGINT.
struct StopSignals([Signal; 2]);

impl StopSignals {
    async fn requested(&mut self) {
        let [terminate, interrupt] = &mut self.0;
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    }
}

async fn record_startup_time(state: Arc<AppState>, started: Instant) {
    state.plugins.until_ready().await;
    state.metrics.on_ready(started.elapsed());
}

async fn sweep_periodically(store: Store) {
    let mut was_read_only = false;
    loop {
        let store = store.clone();
        let swept = tokio::task::spawn_blocking(move || store.sweep()).await;
        let error = propagate_panic(swept).and_then(Result::err);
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
