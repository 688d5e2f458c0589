//! Runs `larder serve`: starts the listeners and background tasks, and drains them at the end.

use std::{
    process::ExitCode,
    sync::{Arc, atomic::Ordering},
    time::{Duration, Instant},
};

use anyhow::Context;
use futures_util::future::{OptionFuture, join_all};
use larder_cache::Store;
use larder_controller::Controller;
use larder_credentials::Secrets;
use larder_envoy::{EnvoyDelivery, Relay};
use larder_fetcher::Observer;
use larder_plugins::text::error_text;
use larder_plugins::{Supervisor, propagate_panic};
use tokio::signal::unix::{Signal, SignalKind, signal};

use super::{build, listeners::Listeners, reload, systemd};
use crate::{
    config::Config,
    error::UsageError,
    http::{AppState, Metrics, Roles, Server, gate::Gate, webhook::Webhook},
};

/// Does the part of start-up that blocks, and returns the future that runs the sidecar.
pub(crate) fn prepare(
    config: Config,
) -> anyhow::Result<impl Future<Output = anyhow::Result<ExitCode>>> {
    let started = Instant::now();
    config.check_for_serving()?;
    let metrics = Arc::new(Metrics::new(config.controller.is_some()));
    let observed = metrics.clone();
    let observer: Observer = Arc::new(move |_, event| observed.on_fetch_event(event));
    let (fetcher, secrets) = build::fetcher(&config, observer.clone())?;
    std::fs::create_dir_all(&config.cache_dir)
        .with_context(|| format!("cannot create cacheDir {}", config.cache_dir.display()))?;
    // This is not fatal, since cached modules must be served even while a Secret is broken.
    for error in config.credentials.docker_config.load().1 {
        tracing::warn!(%error, "a docker config cannot be used");
    }
    let relay = relay(&config, metrics.clone())?;
    let listeners = Listeners::bind(&config)?;
    let (supervisor, delivery) = (Supervisor::default(), EnvoyDelivery::default());
    let runner = build::runner(&config)?;
    let controller =
        build::controller(&config, &secrets, observer, runner.clone(), supervisor.clone())
            .map(Arc::new);
    let gate = gate(&config, &listeners, &secrets)?;
    let webhook = webhook(&config, controller.clone(), &secrets)?;
    let plugins = build::plugins(
        &config,
        fetcher.clone(),
        secrets.clone(),
        delivery.clone(),
        runner,
        supervisor.clone(),
    );
    let roles = Roles { relay, gate, controller, webhook };
    let state = Arc::new(AppState::new(fetcher, secrets, plugins, roles, metrics));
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

        if let Some(controller) = &state.controller {
            controller.restrict(&config.dynamic).await?;
            controller.start();
            let task = await_reachable_gate(state.clone(), controller.clone());
            tasks.spawn("waits until the gate can be reached", task);
        }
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
        let servers =
            listeners.serve(&state, &delivery, &tasks, &config.cache_dir.to_string_lossy())?;

        stop.requested().await;
        state.is_stopping.store(true, Ordering::Relaxed);
        tracing::info!("finishing what is in flight");
        let drained = async {
            let resigned = OptionFuture::from(state.controller.as_ref().map(|it| it.resign()));
            tokio::join!(resigned, join_all(servers.drained.into_iter().map(Server::drain)));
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

fn gate(
    config: &Config,
    listeners: &Listeners,
    secrets: &Secrets,
) -> Result<Option<Arc<Gate>>, UsageError> {
    let parts = config.gate.clone().zip(listeners.gate.as_ref());
    let gate = parts
        .map(|(config, listener)| Gate::new(config, listener.address(), secrets).map(Arc::new));
    gate.transpose().map_err(|error| UsageError(format!("gate: {error}")))
}

fn webhook(
    config: &Config,
    controller: Option<Arc<Controller>>,
    secrets: &Secrets,
) -> Result<Option<Arc<Webhook>>, UsageError> {
    let parts = config.controller.as_ref().and_then(|it| it.webhook.clone()).zip(controller);
    let webhook =
        parts.map(|(config, controller)| Webhook::new(config, controller, secrets).map(Arc::new));
    webhook.transpose().map_err(|error| UsageError(format!("controller.webhook: {error}")))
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

/// A Service sends pulls to a pod only some time after the pod has become ready.
async fn await_reachable_gate(state: Arc<AppState>, controller: Arc<Controller>) {
    while state.unready_reason().is_some() {
        tokio::time::sleep(READINESS_INTERVAL).await;
    }
    if state.gate.as_ref().is_some_and(|gate| !gate.is_local()) {
        tokio::time::sleep(SERVICE_DELAY).await;
    }
    controller.on_gate_reachable();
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
const READINESS_INTERVAL: Duration = Duration::from_millis(100);
/// The kubelet probes every ten seconds, and the nodes then have to learn of the endpoint.
const SERVICE_DELAY: Duration = Duration::from_secs(20);
