//! Opens a tenant when it is first needed, and removes it with its files once it is not.

use std::{
    collections::BTreeMap,
    fs,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    time::Duration,
};

use anyhow::ensure;
use larder_plugins::{DynamicConfig, Supervisor, propagate_panic, text::error_text};
use tokio::{sync::Mutex, task::spawn_blocking, time::Instant};

use super::{Tenant, TenantKey};
use crate::{
    cluster::Triggers,
    options::Options,
    resource::{Resource, is_namespace_name},
};

pub(crate) struct Tenants {
    options: Arc<Options>,
    triggers: Triggers,
    supervisor: Supervisor,
    state: Mutex<State>,
    rules_version: AtomicU64,
}

#[derive(Default)]
struct State {
    /// Each tenant, with the time at which it was last in use.
    open: BTreeMap<TenantKey, (Arc<Tenant>, Instant)>,
    /// The denied digests and the signature rules, which apply to all tenants.
    config: DynamicConfig,
}

impl Tenants {
    pub(crate) fn new(options: Arc<Options>, triggers: Triggers, supervisor: Supervisor) -> Self {
        Self { options, triggers, supervisor, state: Mutex::default(), rules_version: 0.into() }
    }

    pub(crate) async fn of(&self, resource: &Resource) -> Result<Arc<Tenant>, String> {
        let key = TenantKey::of(resource);
        let open = async {
            let mut state = self.state.lock().await;
            if let Some((tenant, used_at)) = state.open.get_mut(&key) {
                *used_at = Instant::now();
                return Ok(tenant.clone());
            }
            ensure!(is_namespace_name(&key.namespace), "that is no namespace");
            let (dir, tasks) = (self.options.dir.join(key.dir_name()), self.supervisor.group());
            let tenant = Tenant::open(
                &key,
                &dir,
                &self.options,
                &state.config,
                self.triggers.clone(),
                tasks,
            );
            let tenant = Arc::new(Box::pin(tenant).await?);
            state.open.insert(key.clone(), (tenant.clone(), Instant::now()));
            Ok(tenant)
        };
        open.await
            .map_err(|error| format!("cannot open the namespace's cache: {}", error_text(&error)))
    }

    pub(crate) async fn restrict(&self, config: &DynamicConfig) -> anyhow::Result<()> {
        let mut state = self.state.lock().await;
        state.config = config.without_plugins();
        for (tenant, _) in state.open.values() {
            tenant.plugins.restrict(config).await?;
        }
        self.rules_version.fetch_add(1, Ordering::Relaxed);
        Ok(())
    }

    /// Counts the calls of [`Self::restrict`].
    pub(crate) fn rules_version(&self) -> u64 {
        self.rules_version.load(Ordering::Relaxed)
    }

    /// Sweeps each cache, and removes the tenants that nothing uses. The next team to get a
    /// namespace's name must not inherit its modules. Call this only once all resources are known.
    pub(crate) async fn sweep(&self, resources: &[Arc<Resource>]) {
        let mut state = self.state.lock().await;
        state.open.retain(|_, (tenant, used_at)| {
            Arc::strong_count(tenant) > 1 || used_at.elapsed() < UNUSED_TIME
        });
        let wanted = state.open.keys().cloned().chain(resources.iter().map(|it| TenantKey::of(it)));
        let (kept, root): (Vec<_>, _) =
            (wanted.map(|key| key.dir_name()).collect(), self.options.dir.clone());
        let remove_others = move || {
            for entry in fs::read_dir(root).into_iter().flatten().flatten() {
                if !kept.iter().any(|name| entry.file_name() == **name)
                    && let Err(error) = fs::remove_dir_all(entry.path())
                {
                    tracing::warn!(%error, "cannot remove the cache of a namespace");
                }
            }
        };
        propagate_panic(spawn_blocking(remove_others).await);
        let stores: Vec<_> = state.open.values().map(|(tenant, _)| tenant.store.clone()).collect();
        drop(state);
        let sweep = move || {
            for error in stores.iter().filter_map(|store| store.sweep().err()) {
                tracing::warn!(%error, "cannot sweep the cache of a namespace");
            }
        };
        propagate_panic(spawn_blocking(sweep).await);
    }
}

/// A resource is created just after its review, and should find the module still cached.
const UNUSED_TIME: Duration = Duration::from_secs(10);
