//! The Prometheus metrics. Each label comes from a fixed set or from the configured plugins,
//! resources and registries, never from an API request, which keeps the number of series bounded.

mod controller;
mod plugins;

use std::{
    fmt,
    sync::atomic::AtomicU64,
    time::{Duration, Instant, UNIX_EPOCH},
};

use larder_envoy::Conversion;
use larder_fetcher::{Code, Event, Expiry, Outcome};
use parking_lot::Mutex;
use prometheus_client::{
    encoding::text,
    metrics::{
        counter::Counter,
        family::Family,
        gauge::Gauge,
        histogram::{Histogram, exponential_buckets},
    },
    registry::{Metric, Registry},
};

use self::{controller::ControllerMetrics, plugins::PluginMetrics};
use super::{AppState, gate};

type Counters = Family<[(&'static str, &'static str); 1], Counter>;

pub(crate) struct Metrics {
    /// The lock keeps two concurrent scrapes from both adding the same evictions.
    registry: Mutex<Registry>,
    lookups: Counters,
    pulls: Counters,
    mirror_failures: Counter,
    conversions: Counters,
    gate_requests: Counters,
    gate_up: Gauge,
    streams: Gauge<u64, AtomicU64>,
    upstream_up: Gauge,
    pull_duration: Histogram,
    pulled_bytes: Counter,
    cache_bytes: Gauge<u64, AtomicU64>,
    cache_modules: Gauge<u64, AtomicU64>,
    evictions: Counter,
    startup: Gauge<f64, AtomicU64>,
    startup_pulls: Gauge<f64, AtomicU64>,
    /// When the earliest pull began, if any has. The outer option is `None` once start-up is over.
    first_pull: Mutex<Option<Option<Instant>>>,
    plugins: PluginMetrics,
    controller: Option<ControllerMetrics>,
    watch_up: Gauge,
    config_ok: Gauge,
    expiries: Family<[(&'static str, String); 2], Gauge<u64, AtomicU64>>,
}

impl Metrics {
    pub(crate) fn new(has_controller: bool) -> Self {
        let mut registry = Registry::with_prefix("larder");
        let r = &mut registry;
        let build = [("version", env!("CARGO_PKG_VERSION")), ("commit", env!("BUILD_COMMIT"))];
        let builds = Family::<_, Gauge>::default();
        add(r, "build_info", "The version that runs", builds).get_or_create(&build).set(1);
        let buckets = exponential_buckets(0.005, 2.0, 15);
        let metrics = Self {
            lookups: add(r, "lookups", "Lookups by URL", Family::default()),
            pulls: add(r, "pulls", "Times that a source was asked", Family::default()),
            mirror_failures: add(
                r,
                "mirror_failures",
                "Times that a mirror was passed over",
                Counter::default(),
            ),
            conversions: add(
                r,
                "relay_conversions",
                "ECDS resources from the control plane",
                Family::default(),
            ),
            gate_requests: add(r, "gate_requests", "Requests to the gate", Family::default()),
            gate_up: add(
                r,
                "gate_up",
                "0 while the gate lacks its login or certificate",
                Gauge::default(),
            ),
            streams: add(r, "relay_streams", "Streams to the control plane", Gauge::default()),
            upstream_up: add(
                r,
                "relay_upstream_up",
                "0 while the control plane is failing",
                Gauge::default(),
            ),
            pull_duration: add(
                r,
                "pull_duration_seconds",
                "How long pulls took",
                Histogram::new(buckets),
            ),
            pulled_bytes: add(
                r,
                "pulled_bytes",
                "Bytes of layers and files downloaded",
                Counter::default(),
            ),
            cache_bytes: add(r, "cache_bytes", "Bytes of all cached modules", Gauge::default()),
            cache_modules: add(r, "cache_modules", "Cached modules", Gauge::default()),
            evictions: add(r, "evictions", "Modules that this process evicted", Counter::default()),
            startup: add(r, "startup_seconds", "Time from start until ready", Gauge::default()),
            startup_pulls: add(
                r,
                "startup_pull_seconds",
                "Time from the first pull's start to the last one's end, until ready",
                Gauge::default(),
            ),
            first_pull: Mutex::new(Some(None)),
            plugins: PluginMetrics::new(r),
            controller: has_controller.then(|| ControllerMetrics::new(r)),
            watch_up: add(
                r,
                "secret_watch_up",
                "0 while a watch on Secrets is failing",
                Gauge::default(),
            ),
            config_ok: add(
                r,
                "config_ok",
                "0 while the configuration file cannot be reloaded",
                Gauge::default(),
            ),
            expiries: add(
                r,
                "certificate_expiry_timestamp_seconds",
                "When a configured certificate expires",
                Family::default(),
            ),
            registry: Mutex::new(registry),
        };
        // A series that starts at zero lets `rate` see its first event.
        for outcome in ["hit", "pulled", "revalidated", "stale", "error"] {
            drop(metrics.lookups.get_or_create(&[("outcome", outcome)]));
        }
        for result in ["pulled", "revalidated"].into_iter().chain(PULL_ERRORS.map(Code::as_str)) {
            drop(metrics.pulls.get_or_create(&[("result", result)]));
        }
        for result in gate::RESULTS {
            drop(metrics.gate_requests.get_or_create(&[("result", result)]));
        }
        for conversion in Conversion::ALL {
            drop(metrics.conversions.get_or_create(&[("result", conversion.as_str())]));
        }
        metrics
    }

    pub(crate) fn on_conversion(&self, conversion: Conversion) {
        self.conversions.get_or_create(&[("result", conversion.as_str())]).inc();
    }

    pub(super) fn on_gate_request(&self, result: &'static str) {
        self.gate_requests.get_or_create(&[("result", result)]).inc();
    }

    pub(super) fn on_review(&self, result: &'static str) {
        self.controller
            .iter()
            .for_each(|it| _ = it.reviews.get_or_create(&[("result", result)]).inc());
    }

    pub(crate) fn on_ready(&self, elapsed: Duration) {
        self.startup.set(elapsed.as_secs_f64());
        *self.first_pull.lock() = None;
    }

    pub(crate) fn on_lookup(&self, outcome: Option<Outcome>) {
        self.lookups.get_or_create(&[("outcome", outcome.map_or("error", Outcome::as_str))]).inc();
    }

    pub(crate) fn on_fetch_event(&self, event: Event) {
        match event {
            Event::Received { bytes, .. } => drop(self.pulled_bytes.inc_by(bytes)),
            Event::MirrorFailed { .. } => drop(self.mirror_failures.inc()),
            Event::Finished { result, elapsed, .. } => {
                let result = result.map_or_else(|code| code.as_str(), Outcome::as_str);
                self.pulls.get_or_create(&[("result", result)]).inc();
                self.pull_duration.observe(elapsed.as_secs_f64());
                if let (Some(first), Some(began)) =
                    (&mut *self.first_pull.lock(), Instant::now().checked_sub(elapsed))
                {
                    let earliest = first.insert(first.map_or(began, |first| first.min(began)));
                    self.startup_pulls.set(earliest.elapsed().as_secs_f64());
                }
            }
            _ => {}
        }
    }

    /// Updates the gauges and encodes all metrics. The cache is measured on disk, since other
    /// processes change it too. This blocks.
    pub(crate) fn render(&self, state: &AppState) -> Result<String, fmt::Error> {
        let (AppState { fetcher, secrets, .. }, overview) = (state, state.overview());
        let (registry, store) = (self.registry.lock(), fetcher.store());
        self.watch_up.set(secrets.is_watch_up().unwrap_or(true).into());
        self.config_ok.set(overview.config_error.is_none().into());
        let upstream = overview.upstream.as_ref();
        self.streams.set(upstream.map_or(0, |upstream| upstream.streams as u64));
        self.upstream_up.set(upstream.is_none_or(|upstream| upstream.error.is_none()).into());
        self.expiries.clear();
        self.gate_up.set(overview.gate.as_ref().is_none_or(|gate| gate.error.is_none()).into());
        let of_registries = fetcher
            .expiries()
            .into_iter()
            .map(|Expiry { registry, kind, at, .. }| (registry, kind, at));
        let of_gate = state.gate.as_ref().and_then(|gate| gate.certificate.as_ref()?.expiry());
        let of_webhook = state.webhook.as_ref().and_then(|webhook| webhook.certificate.expiry());
        let of_listeners = [("gate", of_gate), ("webhook", of_webhook)]
            .into_iter()
            .filter_map(|(name, at)| Some((name.into(), "server", at?)));
        for (registry, kind, at) in of_registries.chain(of_listeners) {
            let seconds = at.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs();
            self.expiries
                .get_or_create(&[("registry", registry), ("kind", kind.into())])
                .set(seconds);
        }
        self.plugins.update(overview.all_plugins());
        if let Some((metrics, status)) = self.controller.as_ref().zip(overview.controller.as_ref())
        {
            metrics.update(status);
        }
        match store.usage() {
            Ok(usage) => {
                self.cache_bytes.set(usage.bytes);
                self.cache_modules.set(usage.modules);
            }
            Err(error) => tracing::warn!(%error, "cannot measure the cache"),
        }
        self.evictions.inc_by(store.evictions().saturating_sub(self.evictions.get()));
        let mut rendered = String::new();
        text::encode(&mut rendered, &registry).map(|()| rendered)
    }
}

fn add<M: Metric + Clone>(registry: &mut Registry, name: &str, help: &str, metric: M) -> M {
    registry.register(name, help, metric.clone());
    metric
}

const PULL_ERRORS: [Code; 12] = [
    Code::ForbiddenSource,
    Code::AccessDenied,
    Code::NotFound,
    Code::ChecksumMismatch,
    Code::NoModule,
    Code::InvalidModule,
    Code::IncompatibleModule,
    Code::UntrustedModule,
    Code::TooLarge,
    Code::Unavailable,
    Code::CacheFull,
    Code::DiskError,
];
