//! Builds the store, the fetcher, the plugin manager and the controller from the configuration. All
//! of this blocks.

use std::{io, sync::Arc};

use larder_cache::Store;
use larder_controller::Controller;
use larder_credentials::{Provider, Secrets};
use larder_envoy::EnvoyDelivery;
use larder_fetcher::{Fetcher, Observer, Options};
use larder_plugins::{Plugins, PreflightOptions, Supervisor};
use larder_preflight::Runner;

use crate::{
    config::{Config, ControllerConfig, parse_untrusted},
    error::UsageError,
};

pub(crate) fn store(config: &Config) -> Result<Store, larder_cache::Error> {
    Store::open(&config.cache_dir, config.limits)
}

/// Reads the files that the configuration names, so that a wrong path fails now and not at some
/// later pull. The caller has to spawn `Secrets::run`.
pub(crate) fn fetcher(config: &Config, observer: Observer) -> anyhow::Result<(Fetcher, Secrets)> {
    let mut options = fetcher_options(config)?;
    options.observer = Some(observer);
    let secrets = options.secrets.clone();
    for dir in options.seed_dirs.iter().filter(|dir| !dir.join("v1").is_dir()) {
        tracing::warn!(
            dir = &*dir.to_string_lossy(),
            "this entry of seedDirs holds no cache; `warm` and `import` fill one with --cache-dir"
        );
    }
    let fetcher = with_rules(config, Fetcher::new(store(config)?, options))?;
    fetcher.check_tls_files().map_err(|error| UsageError(error.to_string()))?;
    Ok((fetcher, secrets))
}

/// Builds a fetcher without credentials, for commands that contact no source.
pub(crate) fn local_fetcher(config: &Config) -> anyhow::Result<Fetcher> {
    Ok(with_rules(config, Fetcher::new(store(config)?, config.fetcher_options.clone()))?)
}

/// Makes `fetcher` enforce `denyDigests` and the signature rules.
pub(crate) fn with_rules(config: &Config, fetcher: Fetcher) -> Result<Fetcher, UsageError> {
    fetcher.deny(&config.dynamic.denied);
    fetcher.require(&config.dynamic.rules).map_err(|error| UsageError(error.to_string()))?;
    Ok(fetcher)
}

/// Returns the fetcher's options with the credentials added.
pub(crate) fn fetcher_options(config: &Config) -> Result<Options, UsageError> {
    let mut options = config.fetcher_options.clone();
    options.secrets = Secrets::new(config.credentials.secrets.clone());
    options.docker_config = config.credentials.docker_config.clone();
    if let Some((provider_config, bin_dir)) = &config.credentials.providers {
        options.providers = Provider::load_all(provider_config, bin_dir)
            .map_err(|error| UsageError(format!("credentials.providerConfig: {error}")))?;
    }
    Ok(options)
}

/// Returns `None` under `host: none`.
pub(crate) fn runner(config: &Config) -> io::Result<Option<Runner>> {
    config.preflight.as_ref().map(PreflightOptions::runner).transpose()
}

pub(crate) fn plugins(
    config: &Config,
    fetcher: Fetcher,
    secrets: Secrets,
    delivery: EnvoyDelivery,
    runner: Option<Runner>,
    supervisor: Supervisor,
) -> Plugins {
    let registries = config.fetcher_options.registries.values();
    let options = larder_plugins::Options {
        state_dir: config.state_dir.clone(),
        envoy_dir: config.envoy.dir.clone(),
        serves_grpc: config.envoy.xds_listen.is_some() && config.is_serving(),
        has_gate: config.gate.is_some(),
        is_relay: config.envoy.upstream.is_some(),
        registry_secrets: registries
            .flat_map(|registry| [registry.pull_secret.clone(), registry.tls_secret.clone()])
            .flatten()
            .collect(),
        preflight: config.preflight.clone(),
        runner,
    };
    Plugins::new(options, fetcher, secrets, Arc::new(delivery), supervisor)
}

/// Returns `None` unless the configuration has the key `controller`.
pub(crate) fn controller(
    config: &Config,
    secrets: &Secrets,
    observer: Observer,
    runner: Option<Runner>,
    supervisor: Supervisor,
) -> Option<Controller> {
    let ControllerConfig { namespaces, lease_name, .. } = config.controller.as_ref()?;
    // Of the Secrets, a tenant's pull uses only the authorities in a registry's `tlsSecret`.
    let mut fetcher = config.fetcher_options.clone();
    (fetcher.secrets, fetcher.observer) = (secrets.clone(), Some(observer));
    let options = larder_controller::Options {
        namespaces: namespaces.clone(),
        lease_name: lease_name.clone(),
        dir: config.cache_dir.join("tenants"),
        limits: config.limits,
        fetcher,
        preflight: config.preflight.clone(),
        runner,
        has_gate: config.gate.is_some(),
        gate_needs_login: config.gate.as_ref().is_some_and(|gate| gate.login_secret.is_some()),
        parse_tests: parse_untrusted,
    };
    Some(Controller::new(options, supervisor))
}
