//! All that the controller writes besides its Lease: Events and annotations, and never a spec.

use std::{sync::atomic::Ordering, time::SystemTime};

use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use kube::{
    Api, ResourceExt,
    api::{ListParams, Patch, PatchParams, PostParams},
    core::{DynamicObject, Selector},
};
use larder_cache::Digest;
use larder_credentials::api_server::ApiError;
use larder_plugins::text::{short_digest, timestamp};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{Cluster, resources::api_resource};
use crate::resource::{Resource, is_object_name};

pub(crate) struct EventText<'a> {
    pub(crate) reason: &'a str,
    pub(crate) is_warning: bool,
    pub(crate) message: String,
}

impl Cluster {
    /// Creates an Event whose name comes from `id`. Returns false if that exists already, as it does
    /// when an earlier leader has reported the same.
    pub(crate) async fn create_event(
        &self,
        resource: &Resource,
        id: Digest,
        text: &EventText<'_>,
    ) -> Result<bool, ApiError> {
        let now = timestamp(SystemTime::now());
        let start: String = resource.name.chars().take(200).collect();
        let name = format!("{}.{}", start.trim_end_matches(['.', '-']), short_digest(&id.hex()));
        let kind = api_resource("v1", "Event", "events");
        let event = DynamicObject::new(&name, &kind).data(json!({
            "involvedObject": {
                "apiVersion": resource.api_version,
                "kind": resource.kind.name(),
                "namespace": resource.namespace,
                "name": resource.name,
                "uid": resource.uid,
            },
            "type": if text.is_warning { "Warning" } else { "Normal" },
            "reason": text.reason,
            "message": text.message,
            "source": {"component": MANAGER},
            "firstTimestamp": now,
            "lastTimestamp": now,
            "count": 1,
        }));
        let api = Api::<DynamicObject>::namespaced_with(self.client()?, &resource.namespace, &kind);
        match self.counted(api.create(&PostParams::default(), &event).await) {
            Err(ApiError::Conflict) => Ok(false),
            other => other.map(|_| true),
        }
    }

    /// Fails with a conflict if the resource has changed, so a former leader cannot overwrite what a
    /// later one wrote.
    pub(crate) async fn annotate(
        &self,
        resource: &Resource,
        annotations: Value,
    ) -> Result<(), ApiError> {
        let kind =
            api_resource(&resource.api_version, resource.kind.name(), resource.kind.plural());
        let api = Api::namespaced_with(self.client()?, &resource.namespace, &kind);
        let metadata =
            json!({"resourceVersion": resource.resource_version, "annotations": annotations});
        self.patch_metadata(&api, &resource.name, metadata).await
    }

    /// Envoy Gateway reads a policy again only after a change of its spec, or of the annotations of
    /// a Gateway or a route.
    pub(crate) async fn annotate_targets(
        &self,
        policy: &Resource,
        value: &str,
    ) -> Result<(), ApiError> {
        // The part of a key after the slash has at most 63 characters.
        let name = match policy.name.len() {
            ..=63 => policy.name.clone(),
            _ => short_digest(&Digest::of(&policy.name).hex()).into(),
        };
        let metadata = json!({"annotations": {format!("release.wasm-larder/{name}"): value}});
        let lists = policy.targets.as_array().into_iter().flatten();
        let targets =
            lists.flat_map(|it| it.as_array().map_or(std::slice::from_ref(it), Vec::as_slice));
        for target in targets.take(MAX_TARGETS) {
            let kind = target["kind"].as_str().unwrap_or_default();
            let Some((_, plural)) = TARGET_KINDS.iter().find(|(known, _)| *known == kind) else {
                continue;
            };
            let kind = api_resource("gateway.networking.k8s.io/v1", kind, plural);
            let api = Api::namespaced_with(self.client()?, &policy.namespace, &kind);
            for name in self.names_of(&api, target).await? {
                match self.patch_metadata(&api, &name, metadata.clone()).await {
                    Err(ApiError::NotFound) => {}
                    other => other?,
                }
            }
        }
        Ok(())
    }

    /// One name is enough for a selector, since any change makes Envoy Gateway read the policy.
    async fn names_of(
        &self,
        api: &Api<DynamicObject>,
        target: &Value,
    ) -> Result<Vec<String>, ApiError> {
        if let Some(name) = target["name"].as_str() {
            return Ok(Vec::from_iter(is_object_name(name).then(|| name.into())));
        }
        let selector =
            LabelSelector::deserialize(target).ok().and_then(|it| Selector::try_from(it).ok());
        let Some(selector) = selector else { return Ok(Vec::new()) };
        let listed =
            api.list_metadata(&ListParams::default().labels_from(&selector).limit(1)).await;
        Ok(self.counted(listed)?.iter().map(ResourceExt::name_any).collect())
    }

    async fn patch_metadata(
        &self,
        api: &Api<DynamicObject>,
        name: &str,
        metadata: Value,
    ) -> Result<(), ApiError> {
        let params = PatchParams { field_manager: Some(MANAGER.into()), ..PatchParams::default() };
        let patch = Patch::Merge(json!({"metadata": metadata}));
        self.counted(api.patch_metadata(name, &params, &patch).await).map(drop)
    }

    fn counted<T>(&self, result: kube::Result<T>) -> Result<T, ApiError> {
        result.map_err(ApiError::from).inspect_err(|error| {
            if !matches!(error, ApiError::Conflict | ApiError::NotFound) {
                self.write_errors.fetch_add(1, Ordering::Relaxed);
            }
        })
    }
}

const MANAGER: &str = "wasm-larder";
const TARGET_KINDS: [(&str, &str); 3] =
    [("Gateway", "gateways"), ("HTTPRoute", "httproutes"), ("GRPCRoute", "grpcroutes")];
const MAX_TARGETS: usize = 64;
