//! Reconciles one resource: declares its plugins to its tenant, and reports what comes of them.
//!
//! No step waits for a pull or a trial. When a plugin's status changes, its resource is queued again.

mod context;
mod finding;
mod follow;
mod plugin;
mod second_pull;
mod specs;
mod switchover;

use std::{sync::Arc, time::Duration};

use kube::runtime::{controller::Action, reflector::ObjectRef};

pub(crate) use self::{
    context::{Context, GateRoute},
    finding::{Finding, Reason},
    plugin::TrackedPlugin,
    specs::PluginInputs,
};
use crate::resource::Resource;

/// Why a resource must be reconciled again later. Until then, nothing of it changes.
#[derive(Debug)]
pub(crate) struct Retry(String);

impl std::fmt::Display for Retry {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Retry {}

impl From<larder_credentials::api_server::ApiError> for Retry {
    fn from(error: larder_credentials::api_server::ApiError) -> Self {
        Self(error.message().into())
    }
}

pub(crate) async fn reconcile(
    resource: Arc<Resource>,
    context: Arc<Context>,
) -> Result<Action, Retry> {
    let reference = resource.to_reference();
    if resource.plugins.is_empty() {
        forget(&context, &reference);
        return Ok(Action::await_change());
    }
    let tenant = context.tenants.of(&resource).await.map_err(Retry)?;
    let mut inputs = Vec::new();
    for plugin in resource.plugins.iter() {
        inputs.push(PluginInputs::read(&context.inputs, &resource, plugin, false).await?);
    }
    // The queue never runs two reconciliations of one resource at once, so this copy stays current.
    let mut earlier =
        context.tracked.lock().get(&reference).map(|it| it.plugins.clone()).unwrap_or_default();
    let mut plugins = Vec::new();
    for (index, inputs) in inputs.into_iter().enumerate() {
        let name = TrackedPlugin::name_for(&resource, index);
        let known = earlier.extract_if(.., |plugin| plugin.name == name).next();
        let mut plugin =
            known.unwrap_or_else(|| TrackedPlugin::new(name, tenant.clone(), &reference));
        plugin.declare(&context, &resource, &resource.plugins[index], inputs).await;
        plugins.push(plugin);
    }
    earlier.iter().for_each(TrackedPlugin::forget);
    // The gate and the status are brought up to date first, since the writes may fail or be slow.
    context.track(&resource, &plugins);

    let mut result = Ok(());
    for (tracked, plugin) in plugins.iter_mut().zip(resource.plugins.iter()) {
        result = result.and(tracked.write(&context, &resource, plugin).await);
    }
    context.track(&resource, &plugins);
    result.map(|()| next_action(&resource))
}

/// When to reconcile a resource again if nothing changes.
fn next_action(resource: &Resource) -> Action {
    let record = resource.following().map(|following| &following.record);
    let time_left = record.and_then(|it| switchover::time_left(it).or(second_pull::time_left(it)));
    time_left.map_or_else(Action::await_change, Action::requeue)
}

pub(crate) fn retry_later(resource: Arc<Resource>, error: &Retry, _: Arc<Context>) -> Action {
    tracing::warn!(resource = resource.gate_name(), %error, "cannot reconcile a resource for now");
    // The jitter keeps the resources that failed together from returning together.
    Action::requeue(RETRY_INTERVAL.mul_f64(0.5 + fastrand::f64()))
}

/// Drops the plugins of a resource that was deleted, or has none any more.
pub(crate) fn forget(context: &Context, reference: &ObjectRef<Resource>) {
    if let Some(tracked) = context.tracked.lock().remove(reference) {
        tracked.plugins.iter().for_each(TrackedPlugin::forget);
    }
}

const RETRY_INTERVAL: Duration = Duration::from_secs(10);
