//! What users see of the controller. Scripts depend on these names.

use std::sync::{Arc, atomic::Ordering};

use larder_plugins::{Plugins, State};
use serde::{Deserialize, Serialize};

use super::Controller;
use crate::{
    reconcile::{Reason, TrackedPlugin},
    resource::{Plugin, Resource},
};

/// The controller and its resources.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ControllerStatus {
    /// Whether this replica is the one that follows tags and writes.
    pub leader: bool,
    /// Why watches on the API server are failing.
    pub problems: Vec<String>,
    /// How many writes to the API server have failed.
    pub write_errors: u64,
    /// One for each plugin of each resource, sorted by name.
    pub resources: Vec<ResourceStatus>,
}

/// One plugin of a resource. It holds nothing of the plugin's settings.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ResourceStatus {
    /// The kind, the namespace, the name and any entry, with slashes between them.
    pub resource: String,
    /// The tag that is followed, or else the URL that the mesh pulls.
    pub url: Option<String>,
    /// Whether the resource follows a tag through the gate.
    pub follows: bool,
    /// Whether the plugin is as it should be.
    pub state: State,
    /// The module that the gate serves, or else the one that was checked, in bare hex.
    pub sha256: Option<String>,
    /// The reason of an Event with the present finding.
    pub reason: Option<String>,
    /// That Event's message.
    pub message: Option<String>,
}

impl Controller {
    /// Describes the controller and every resource.
    pub fn status(&self) -> ControllerStatus {
        let mut resources = Vec::new();
        for tracked in self.context.tracked.lock().values() {
            let plugins = tracked.resource.plugins.iter().zip(&tracked.plugins);
            resources
                .extend(plugins.map(|(plugin, it)| resource_status(&tracked.resource, plugin, it)));
        }
        resources.sort_by(|a, b| a.resource.cmp(&b.resource));
        ControllerStatus {
            leader: self.context.election.is_leader(),
            problems: self.context.cluster.problems(),
            write_errors: self.context.cluster.write_errors.load(Ordering::Relaxed),
            resources,
        }
    }

    /// Finds a resource's plugin by its name in the status, or by its name at the gate. Returns its
    /// tenant's plugins, and its name among them.
    pub fn find_plugin(&self, name: &str) -> Option<(Arc<Plugins>, String)> {
        self.context.tracked.lock().values().find_map(|tracked| {
            let is_named = |plugin: &Plugin| {
                label(&tracked.resource, plugin) == name
                    || plugin.following.is_some() && tracked.resource.gate_name() == name
            };
            let found = &tracked.plugins[tracked.resource.plugins.iter().position(is_named)?];
            Some((found.tenant.plugins.clone(), found.name.clone()))
        })
    }
}

fn resource_status(
    resource: &Resource,
    plugin: &Plugin,
    tracked: &TrackedPlugin,
) -> ResourceStatus {
    let served = plugin.following.as_ref().and_then(|it| Some(it.record.served()?.module.hex()));
    let (url, sha256) = match &plugin.following {
        Some(following) => {
            (following.tag.as_ref().ok().map(|tag| tag.request().url()), served.clone())
        }
        None => (
            plugin.request.as_ref().ok().map(|it| it.url()),
            tracked.status().and_then(|it| it.sha256),
        ),
    };
    let finding = tracked.finding.as_ref();
    ResourceStatus {
        resource: label(resource, plugin),
        url,
        follows: plugin.following.is_some(),
        state: match finding.map(|finding| finding.reason) {
            None => State::Pending,
            Some(Reason::PluginReady) => State::Ready,
            Some(Reason::PluginRefused) if served.is_none() => State::Failed,
            Some(_) => State::Degraded,
        },
        sha256,
        reason: finding.map(|finding| finding.reason.as_str().into()),
        message: finding.map(|finding| finding.text(None)),
    }
}

fn label(resource: &Resource, plugin: &Plugin) -> String {
    let entry = plugin.entry.as_ref().map(|entry| format!("/{entry}")).unwrap_or_default();
    format!("{}/{}{entry}", resource.kind.label(), resource.gate_name())
}
