//! Gives each namespace its own fetcher, cache and plugins.
//!
//! Tenants share nothing that a pull has filled, so none can reach another's module by its URL or by
//! any digest. Each also has its own limits on downloads, and its own share of the trials.

mod delivery;
mod table;

use std::{path::Path, sync::Arc};

use larder_cache::Store;
use larder_credentials::Secrets;
use larder_fetcher::Fetcher;
use larder_plugins::{DynamicConfig, Plugins, PreflightOptions, Supervisor};
use larder_preflight::Runner;
use tokio::sync::Semaphore;

use self::delivery::TriggerDelivery;
pub(crate) use self::table::Tenants;
use crate::{
    cluster::Triggers,
    options::Options,
    resource::{Kind, Resource},
};

pub(crate) struct Tenant {
    pub(crate) plugins: Arc<Plugins>,
    pub(crate) store: Store,
    /// Each check for the webhook takes a permit.
    pub(crate) reviews: Arc<Semaphore>,
    pub(crate) delivery: Arc<TriggerDelivery>,
    tasks: Supervisor,
}

/// Higress's proxy takes other modules than Envoy, so its resources are a tenant of their own.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct TenantKey {
    namespace: String,
    is_higress: bool,
}

impl TenantKey {
    fn of(resource: &Resource) -> Self {
        Self {
            namespace: resource.namespace.clone(),
            is_higress: resource.kind == Kind::HigressWasmPlugin,
        }
    }

    /// A namespace's name has no dot.
    fn dir_name(&self) -> String {
        format!("{}{}", self.namespace, if self.is_higress { ".higress" } else { "" })
    }
}

impl Tenant {
    async fn open(
        key: &TenantKey,
        dir: &Path,
        options: &Options,
        config: &DynamicConfig,
        triggers: Triggers,
        tasks: Supervisor,
    ) -> anyhow::Result<Self> {
        let mut preflight = options.preflight.clone();
        if let Some(preflight) = preflight.as_mut().filter(|_| key.is_higress) {
            preflight.target = preflight.target.clone().for_higress();
        }
        let mut pulls = options.fetcher.clone();
        pulls.admission = preflight.as_ref().map(PreflightOptions::admission);
        (pulls.untrusted_urls, pulls.seed_dirs) = (true, Vec::new());
        // This cache may remember a tag from before another replica moved on. Taking that for the
        // source's answer would bring an old release back.
        pulls.stale_if_error = false;

        let store = Store::open(dir, options.limits)?;
        let delivery = Arc::new(TriggerDelivery::new(triggers));
        let settings = larder_plugins::Options {
            state_dir: dir.join("state"),
            envoy_dir: None,
            serves_grpc: false,
            has_gate: true,
            is_relay: false,
            registry_secrets: Vec::new(),
            preflight,
            runner: options.runner.clone().map(Runner::with_own_share),
        };
        let fetcher = Fetcher::new(store.clone(), pulls);
        let plugins =
            Plugins::new(settings, fetcher, Secrets::default(), delivery.clone(), tasks.clone());
        let reviews = Arc::new(Semaphore::new(MAX_REVIEWS));
        let tenant = Self { plugins: Arc::new(plugins), store, reviews, delivery, tasks };
        tenant.plugins.apply(config).await?;
        Ok(tenant)
    }
}

impl Drop for Tenant {
    fn drop(&mut self) {
        self.tasks.stop();
    }
}

const MAX_REVIEWS: usize = 8;
