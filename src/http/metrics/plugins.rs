//! The metrics of each plugin. They are read from its status at every scrape.

use larder_plugins::{Harm, ProxyRuns, State, Status};
use prometheus_client::{
    metrics::{counter::Counter, family::Family, gauge::Gauge},
    registry::Registry,
};

use super::add;

type Labels = Vec<(&'static str, String)>;
type Gauges = Family<Labels, Gauge>;

pub(super) struct PluginMetrics {
    states: Gauges,
    modules: Gauges,
    proxies: Gauges,
    silent_proxies: Gauges,
    crashes: Family<Labels, Counter>,
    rollbacks: Gauges,
    shares: Gauges,
    canaries: Gauges,
}

impl PluginMetrics {
    pub(super) fn new(registry: &mut Registry) -> Self {
        let crashes =
            add(registry, "plugin_crashes", "Crashes that Envoy has reported", Family::default());
        let mut gauges = |name, help| add(registry, name, help, Gauges::default());
        Self {
            crashes,
            states: gauges("plugin_state", "1 for the state that a plugin is in"),
            modules: gauges("plugin_info", "The module that a plugin runs"),
            proxies: gauges(
                "plugin_proxies",
                "Subscribed Envoys, by whether they run the published version",
            ),
            silent_proxies: gauges(
                "plugin_proxies_without_reports",
                "Subscribed Envoys that send no reports",
            ),
            rollbacks: gauges(
                "plugin_automatic_rollback",
                "1 while a version runs that the sidecar went back to by itself",
            ),
            shares: gauges(
                "plugin_traffic_percent",
                "The share of a plugin's requests that its published version gets",
            ),
            canaries: gauges(
                "canary_samples",
                "What each version did with the sampled requests of a canary's step",
            ),
        }
    }

    pub(super) fn update<'a>(&self, plugins: impl Iterator<Item = &'a Status>) {
        let Self { states, modules, proxies, silent_proxies, crashes, rollbacks, shares, canaries } =
            self;
        [states, modules, proxies, silent_proxies, rollbacks, shares, canaries]
            .into_iter()
            .for_each(Family::clear);
        crashes.clear();
        plugins.for_each(|plugin| self.add_plugin(plugin));
    }

    fn add_plugin(&self, plugin: &Status) {
        let labels = |more: &[(&'static str, &str)]| -> Labels {
            let all = [("name", &*plugin.name)].into_iter().chain(more.iter().copied());
            all.map(|(key, value)| (key, value.to_owned())).collect()
        };
        let set = |gauges: &Gauges, more: &[(&'static str, &str)], value: u64| {
            gauges.get_or_create(&labels(more)).set(value.cast_signed());
        };
        for state in State::ALL {
            set(&self.states, &[("state", &state.to_string())], (state == plugin.state).into());
        }
        let is_as_published = |runs| matches!(runs, ProxyRuns::Published | ProxyRuns::Disabled);
        let published = plugin.proxies.iter().filter(|proxy| is_as_published(proxy.runs)).count();
        set(&self.proxies, &[("runs", "published")], published as u64);
        set(&self.proxies, &[("runs", "other")], (plugin.proxies.len() - published) as u64);
        let silent = plugin.proxies.iter().filter(|proxy| proxy.reports == Some(false));
        set(&self.silent_proxies, &[], silent.count() as u64);
        if let Some(module) = &plugin.sha256 {
            set(&self.modules, &[("sha256", module)], 1);
        }
        self.crashes.get_or_create(&labels(&[])).inc_by(plugin.crashes);
        for harm in Harm::ALL {
            let is_cause = plugin.automatic_rollback == Some(harm);
            set(&self.rollbacks, &[("cause", harm.as_str())], is_cause.into());
        }
        let canary = plugin.canary();
        let percent = if plugin.disabled { 0 } else { canary.map_or(100, |canary| canary.percent) };
        set(&self.shares, &[], percent.into());
        let versions = canary
            .into_iter()
            .flat_map(|it| [("canary", it.counts), ("baseline", it.baseline_counts)]);
        for (version, counts) in versions {
            for (count, value) in counts.columns() {
                set(&self.canaries, &[("version", version), ("count", count)], value);
            }
        }
    }
}
