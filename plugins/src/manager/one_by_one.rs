//! Lets a caller with many plugins declare them one at a time, at a cost that does not grow with
//! their number. It calls [`Plugins::apply`] only once, with no plugin.

use std::sync::Arc;

use futures_util::future::join_all;
use tokio::task::spawn_blocking;

use super::Plugins;
use crate::{
    machine::Event,
    model::{DynamicConfig, PluginSpec, SavedState, Status},
    reconciler::{Reconciler, signatures},
};

impl Plugins {
    /// Adds or changes one plugin. Returns once its status reflects `spec`.
    pub async fn declare(&self, spec: Arc<PluginSpec>) {
        let Some(context) = self.context.get() else { return };
        let name = spec.name.clone();
        let handled = {
            let mut table = context.table.lock();
            let denied = table.denied.clone();
            table.declared.insert(name.clone());
            if !table.inboxes.contains_key(&name) {
                let (state, spec) = (SavedState::default(), Some(spec.clone()));
                let reconciler =
                    Reconciler::new(name.clone(), context.clone(), state, spec, denied.clone());
                reconciler.spawn(table.register(&name));
            }
            table.notify(&name, Event::Configured(Some(spec), denied))
        };
        handled.await;
    }

    /// Removes a plugin at once, with its saved versions.
    pub fn forget(&self, name: &str) {
        let mut table = self.startup.table.lock();
        table.declared.remove(name);
        table.forget(name);
    }

    /// Puts the denied digests and the signature rules of `config` in force, and ignores its plugins.
    pub async fn restrict(&self, config: &DynamicConfig) -> anyhow::Result<()> {
        let (fetcher, rules) = (self.startup.fetcher.clone(), config.without_plugins());
        spawn_blocking(move || signatures::apply_rules(&fetcher, &rules)).await??;
        self.startup.fetcher.deny(&config.denied);
        let notified = {
            let mut table = self.startup.table.lock();
            table.denied = config.denied.clone();
            let notify = |name: &String| table.notify(name, Event::Denied(config.denied.clone()));
            join_all(table.inboxes.keys().map(notify))
        };
        notified.await;
        Ok(())
    }

    /// Waits until the plugin's first attempt has ended, and returns its status.
    pub async fn status_once_tried(&self, name: &str) -> Option<Status> {
        let mut statuses = self.startup.statuses.subscribe();
        let tried = statuses.wait_for(|all| all.get(name).is_none_or(|it| it.has_tried_all));
        tried.await.ok()?.get(name).cloned()
    }
}
