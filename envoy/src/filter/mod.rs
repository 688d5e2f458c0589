//! Builds Envoy's filter configuration, from a plugin's settings or from a control plane's filter.

pub(crate) mod composite;
pub(crate) mod encode;
mod predicate;
pub(crate) mod rewrite;
mod scope;

use larder_plugins::FilterKind;

pub(crate) fn wasm_type_url(kind: FilterKind) -> &'static str {
    match kind {
        FilterKind::Http => "type.googleapis.com/envoy.extensions.filters.http.wasm.v3.Wasm",
        FilterKind::Network => "type.googleapis.com/envoy.extensions.filters.network.wasm.v3.Wasm",
    }
}

pub(crate) fn rbac_type_url(kind: FilterKind) -> &'static str {
    match kind {
        FilterKind::Http => "type.googleapis.com/envoy.extensions.filters.http.rbac.v3.RBAC",
        FilterKind::Network => "type.googleapis.com/envoy.extensions.filters.network.rbac.v3.RBAC",
    }
}
