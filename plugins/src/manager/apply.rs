//! Applies the configuration file, at the start and after each edit.

use std::{
    collections::BTreeMap,
    sync::{Arc, atomic::Ordering},
};

use anyhow::bail;
use futures_util::{StreamExt, future::join_all, stream};
use tokio::task::spawn_blocking;

use super::Plugins;
use crate::{
    machine::Event,
    model::{DynamicConfig, SavedState, ValueOrigin},
    reconciler::{ReconcileContext, Reconciler, filter_file_path, restore_directories, signatures},
};

impl Plugins {
    /// Puts the configuration in force. Calls must not overlap. The first call publishes the saved
    /// versions without pulling anything.
    pub async fn apply(&self, config: &DynamicConfig) -> anyhow::Result<()> {
        let (fetcher, owned) = (self.startup.fetcher.clone(), config.clone());
        spawn_blocking(move || signatures::apply_rules(&fetcher, &owned)).await??;
        let (is_first, options) = (!self.context.initialized(), &self.startup.options);
        if self.is_configured.swap(true, Ordering::Relaxed) {
            let names = config.plugins.iter().map(|plugin| &plugin.name);
            self.readiness.on_edit(&self.startup.statuses.borrow(), names, options);
        }
        if is_first && config.plugins.is_empty() && !options.delivers() && !options.has_gate {
            self.startup.fetcher.deny(&config.denied);
            return Ok(());
        }
        let (context, mut saved_states) = self.open_once().await?;
        context.fetcher.deny(&config.denied);

        let declared = config.plugins.iter().flat_map(|it| it.module_specs());
        let saved = saved_states.values().flat_map(|it| &it.versions).map(|it| &it.settings);
        let sources =
            declared.map(|it| &it.settings).chain(saved).flat_map(|it| &it.configuration_from);
        context.secrets.keep_values(sources.filter_map(|source| match &source.origin {
            ValueOrigin::Secret { name, key } => Some((name.as_str(), key.as_str())),
            ValueOrigin::File(_) => None,
        }));

        let by_name: BTreeMap<_, _> =
            config.plugins.iter().map(|it| (it.name.as_str(), it)).collect();
        let declared = |name: &str| by_name.get(name).copied().cloned();
        let fetches = saved_states.iter_mut().map(|(name, saved)| {
            signatures::fetch_signatures_at_start(context, declared(name), &mut saved.versions)
        });
        join_all(fetches).await;

        let (mut notified, mut reconcilers) = (Vec::new(), Vec::new());
        {
            let mut table = context.table.lock();
            table.declared = config.plugins.iter().map(|plugin| plugin.name.clone()).collect();
            table.denied = config.denied.clone();
            for name in table.inboxes.keys() {
                let event = Event::Configured(declared(name), config.denied.clone());
                notified.push(table.notify(name, event));
            }
            for name in table.declared.iter().filter(|name| !table.inboxes.contains_key(*name)) {
                saved_states.entry(name.clone()).or_default();
            }
            for (name, saved) in saved_states {
                if let Some(origin) = &saved.relayed {
                    table.relayed.entry(name.clone()).or_default().node = origin.node.clone();
                }
                let (spec, denied) = (declared(&name), config.denied.clone());
                let reconciler =
                    Reconciler::new(name.clone(), context.clone(), saved, spec, denied);
                reconcilers.push((table.register(&name), name, reconciler));
            }
            table.relayed.retain(|name, _| declared(name).is_none());
        }
        join_all(notified).await;

        let starts: Vec<_> = reconcilers.iter_mut().map(|(_, _, it)| it.publish_saved()).collect();
        let errors: Vec<_> = stream::iter(starts).buffered(PARALLEL_STARTS).collect().await;
        for ((_, name, _), error) in reconcilers.iter().zip(&errors) {
            // Any other failure is retried later, but Envoy cannot even start without its file.
            if let (Some(error), Some(dir), true) =
                (error, &options.envoy_dir, is_first && declared(name).is_some())
                && !tokio::fs::try_exists(filter_file_path(dir, name)).await.unwrap_or_default()
            {
                bail!("plugin {name}: {error}");
            }
        }
        for (inbox, _, reconciler) in reconcilers {
            reconciler.spawn(inbox);
        }
        // Relayed streams must now ask their control plane for the names that are not declared.
        context.delivery.wake_streams();
        Ok(())
    }

    /// The first call opens `stateDir`, and returns the saved states. Later calls return none.
    async fn open_once(
        &self,
    ) -> anyhow::Result<(&Arc<ReconcileContext>, BTreeMap<String, SavedState>)> {
        let mut saved_states = BTreeMap::new();
        let open = async || {
            let startup = self.startup.clone();
            let context;
            (context, saved_states) = spawn_blocking(move || startup.open()).await??;
            let context = Arc::new(context);
            let (fetcher, generation) = (context.fetcher.clone(), context.rules_generation.clone());
            let tasks = &context.supervisor;
            tasks
                .spawn("follows the signature rules", signatures::watch_rules(fetcher, generation));
            tasks.spawn("restores directories", restore_directories(context.clone()));
            anyhow::Ok(context)
        };
        let context = self.context.get_or_try_init(open).await?;
        Ok((context, saved_states))
    }
}

/// Each start mostly waits for the disk.
const PARALLEL_STARTS: usize = 16;
