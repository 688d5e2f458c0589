//! Makes modules fit the oldest connected Envoy, unless a version of Envoy is configured.

use std::sync::Arc;

use futures_util::future::join_all;
use larder_preflight::EnvoyVersion;

use super::Plugins;
use crate::{
    model::Node,
    reconciler::{Command, ReconcileContext},
};

impl Plugins {
    /// Counts a stream from this Envoy, until the result is dropped. Returns `None` if the Envoy's
    /// version is unknown or makes no difference.
    pub fn register_envoy(&self, node: &Node) -> Option<ConnectedEnvoy> {
        let context = self.context.get()?;
        context.options.preflight.as_ref().filter(|it| it.follows_connected_envoy())?;
        let envoy = ConnectedEnvoy { version: node.envoy_version()?, context: context.clone() };
        *context.envoy_versions.lock().streams.entry(envoy.version).or_default() += 1;
        require_oldest(context);
        Some(envoy)
    }

    /// Whether the plugins are being checked against an Envoy that has just connected. Streams must
    /// send nothing meanwhile, and are woken when the check is over.
    pub fn is_rechecking(&self) -> bool {
        self.context.get().is_some_and(|it| it.envoy_versions.lock().rechecks_under_way > 0)
    }
}

/// Counts one stream from an Envoy, until it is dropped.
pub struct ConnectedEnvoy {
    version: EnvoyVersion,
    context: Arc<ReconcileContext>,
}

impl Drop for ConnectedEnvoy {
    fn drop(&mut self) {
        let mut versions = self.context.envoy_versions.lock();
        versions.streams.entry(self.version).and_modify(|count| *count -= 1);
        versions.streams.retain(|_, count| *count > 0);
        drop(versions);
        // There is no runtime when the process ends.
        if tokio::runtime::Handle::try_current().is_ok() {
            require_oldest(&self.context);
        }
    }
}

/// Checks all plugins again if the oldest connected version has changed.
fn require_oldest(context: &Arc<ReconcileContext>) {
    let mut versions = context.envoy_versions.lock();
    let Some(&oldest) = versions.streams.keys().next() else { return };
    let oldest = Some(oldest).filter(|oldest| *oldest != EnvoyVersion::NEWEST);
    let Some(preflight) = &context.options.preflight else { return };
    if std::mem::replace(&mut versions.required, oldest) == oldest {
        return;
    }
    let envoy_version = oldest.unwrap_or(EnvoyVersion::NEWEST);
    tracing::info!(%envoy_version, "modules must now fit the oldest connected Envoy");
    context.fetcher.replace_admission(preflight.for_envoy(oldest).admission());
    versions.rechecks_under_way += 1;
    drop(versions);

    let table = context.table.lock();
    let checks =
        join_all(table.inboxes.keys().map(|name| table.send_command(name, Command::Recheck)));
    let owned = context.clone();
    context.supervisor.spawn("checks plugins against a new Envoy", async move {
        checks.await;
        owned.envoy_versions.lock().rechecks_under_way -= 1;
        owned.delivery.wake_streams();
    });
}
