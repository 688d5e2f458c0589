//! What all reconciliations share, and what they leave for the gate and the status.

use std::{
    collections::HashMap,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
};

use kube::runtime::reflector::ObjectRef;
use larder_cache::Digest;
use larder_credentials::LoginHash;
use larder_plugins::GateModule;
use parking_lot::Mutex;

use super::{Finding, plugin::TrackedPlugin};
use crate::{
    cluster::{Cluster, Election, Inputs, ResourceStore},
    options::Options,
    resource::{Kind, Resource},
    tenant::Tenants,
};

pub(crate) struct Context {
    pub(crate) options: Arc<Options>,
    pub(crate) cluster: Arc<Cluster>,
    pub(crate) resources: ResourceStore,
    pub(crate) inputs: Inputs,
    pub(crate) election: Election,
    pub(crate) tenants: Tenants,
    pub(crate) tracked: Mutex<HashMap<ObjectRef<Resource>, Tracked>>,
    pub(crate) is_gate_reachable: AtomicBool,
}

/// A resource as it was last reconciled.
pub(crate) struct Tracked {
    pub(crate) resource: Arc<Resource>,
    /// One for each of the resource's plugins.
    pub(crate) plugins: Vec<TrackedPlugin>,
}

/// How the gate serves a plugin that follows a tag.
#[derive(Clone)]
pub(crate) struct GateRoute {
    /// The logins that may pull it. With `None` it is public, and the gate's own rule applies.
    pub(crate) logins: Option<Arc<[LoginHash]>>,
    /// The module that the record named when the plugin was last declared.
    pub(crate) declared_for: Option<Digest>,
    /// A marked copy of that module, if there has been a switchover to it.
    pub(crate) copy: Option<GateModule>,
}

impl Context {
    /// The resource that has this name at the gate. Among those of several kinds, the oldest has it.
    pub(crate) fn owner_of(&self, namespace: &str, name: &str) -> Option<Arc<Resource>> {
        let namesakes = Kind::ALL
            .map(|kind| self.resources.reader.get(&Resource::reference(kind, namespace, name)));
        let following = namesakes.into_iter().flatten().filter(|it| it.following().is_some());
        following.min_by_key(|resource| (resource.created_at, resource.kind))
    }

    /// A mesh whose pull fails refuses traffic and never tries again, so it is made to pull only when
    /// it can reach the gate.
    pub(super) fn may_make_the_mesh_pull(&self) -> bool {
        self.is_gate_reachable.load(Ordering::Relaxed)
    }

    /// Why the gate cannot serve this resource at all.
    pub(crate) fn refusal_to_follow(&self, resource: &Resource) -> Option<Finding> {
        if !self.options.has_gate {
            return Some(Finding::invalid(
                "wasm-larder/source needs a gate, and this larder has none",
            ));
        }
        let owner = self
            .owner_of(&resource.namespace, &resource.name)
            .filter(|it| it.kind != resource.kind)?;
        let (kind, name) = (owner.kind.label(), resource.gate_name());
        Some(Finding::invalid(format_args!(
            "the gate already serves a {kind} as {name}; rename this resource"
        )))
    }

    pub(super) fn track(&self, resource: &Arc<Resource>, plugins: &[TrackedPlugin]) {
        let tracked = Tracked { resource: resource.clone(), plugins: plugins.to_vec() };
        self.tracked.lock().insert(resource.to_reference(), tracked);
    }
}
