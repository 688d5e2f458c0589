//! Builds Envoy's filter configuration, from a plugin's settings or from a control plane's filter.

pub(crate) mod encode;
pub(crate) mod rewrite;
pub(crate) mod snippet;

use larder_plugins::FilterKind;

fn wasm_type_url(kind: FilterKind) -> &'static str {
    match kind {
        FilterKind::Http => "type.googleapis.com/envoy.extensions.filters.http.wasm.v3.Wasm",
        FilterKind::Network => "type.googleapis.com/envoy.extensions.filters.network.wasm.v3.Wasm",
    }
}

fn rbac_type_url(kind: FilterKind) -> &'static str {
    match kind {
        FilterKind::Http => "type.googleapis.com/envoy.extensions.filters.http.rbac.v3.RBAC",
        FilterKind::Network => "type.googleapis.com/envoy.extensions.filters.network.rbac.v3.RBAC",
    }
}
