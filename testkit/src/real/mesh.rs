//! The kinds of resource that meshes add to a cluster, and the controller's rights to them.

use serde_json::{Value, json};

use super::ApiServer;
use crate::{eventually, server::Response};

#[derive(Clone, Copy, PartialEq)]
pub struct ResourceKind {
    pub group: &'static str,
    pub version: &'static str,
    pub kind: &'static str,
    pub plural: &'static str,
}

pub const ISTIO: ResourceKind = ResourceKind {
    group: "extensions.istio.io",
    version: "v1alpha1",
    kind: "WasmPlugin",
    plural: "wasmplugins",
};
pub const TRAFFIC_EXTENSION: ResourceKind =
    ResourceKind { kind: "TrafficExtension", plural: "trafficextensions", ..ISTIO };
pub const HIGRESS: ResourceKind = ResourceKind { group: "extensions.higress.io", ..ISTIO };
pub const POLICY: ResourceKind = ResourceKind {
    group: "gateway.envoyproxy.io",
    kind: "EnvoyExtensionPolicy",
    plural: "envoyextensionpolicies",
    ..ISTIO
};
pub const GATEWAY: ResourceKind = ResourceKind {
    group: "gateway.networking.k8s.io",
    version: "v1",
    kind: "Gateway",
    plural: "gateways",
};

impl ResourceKind {
    /// The path of `namespace/name`, or with an empty name that of the namespace's collection.
    pub fn path(self, name: &str) -> String {
        let (namespace, name) = name.split_once('/').unwrap();
        let Self { group, version, plural, .. } = self;
        format!("/apis/{group}/{version}/namespaces/{namespace}/{plural}/{name}")
            .trim_end_matches('/')
            .into()
    }
}

impl ApiServer {
    /// Installs a kind whose schema takes any spec.
    pub fn install(&self, kind: ResourceKind) {
        let ResourceKind { group, version, plural, .. } = kind;
        let schema = json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
        let definition = json!({
            "metadata": {"name": format!("{plural}.{group}"), "annotations": {"api-approved.kubernetes.io": "unapproved"}},
            "spec": {
                "group": group,
                "scope": "Namespaced",
                "names": {"kind": kind.kind, "plural": plural},
                "versions": [{"name": version, "served": true, "storage": true, "schema": schema}],
            },
        });
        self.create("/apis/apiextensions.k8s.io/v1/customresourcedefinitions", definition);
        eventually("the kind is served", || {
            (self.send("GET", &kind.path("team/"), &Value::Null).status == 200).then_some(())
        });
    }

    /// Tries to create `namespace/name`.
    pub fn submit(
        &self,
        kind: ResourceKind,
        name: &str,
        annotations: Value,
        spec: Value,
    ) -> Response {
        let (namespace, name) = name.split_once('/').unwrap();
        let object = json!({
            "apiVersion": format!("{}/{}", kind.group, kind.version),
            "kind": kind.kind,
            "metadata": {"name": name, "annotations": annotations},
            "spec": spec,
        });
        self.send("POST", &kind.path(&format!("{namespace}/")), &object)
    }

    /// Gives the service account `larder` what the controller needs, in all namespaces.
    pub fn grant_controller(&self) {
        let kinds = [ISTIO, TRAFFIC_EXTENSION, HIGRESS, POLICY];
        let rules = json!([
            {"apiGroups": kinds.map(|it| it.group), "resources": kinds.map(|it| it.plural), "verbs": ["list", "watch", "patch"]},
            {"apiGroups": [""], "resources": ["secrets", "configmaps"], "verbs": ["get", "list", "watch"]},
            {"apiGroups": [""], "resources": ["events"], "verbs": ["create"]},
            {"apiGroups": [GATEWAY.group], "resources": [GATEWAY.plural], "verbs": ["list", "patch"]},
            {"apiGroups": ["coordination.k8s.io"], "resources": ["leases"], "verbs": ["create", "get", "update"]},
        ]);
        let (rbac, metadata) = ("/apis/rbac.authorization.k8s.io/v1", json!({"name": "larder"}));
        self.create(&format!("{rbac}/clusterroles"), json!({"metadata": metadata, "rules": rules}));
        let binding = json!({
            "metadata": metadata,
            "roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": "larder"},
            "subjects": [{"kind": "ServiceAccount", "name": "larder", "namespace": "team"}],
        });
        self.create(&format!("{rbac}/clusterrolebindings"), binding);
    }
}
