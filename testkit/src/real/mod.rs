//! Real services on loopback. `scripts/test` puts their programs on `PATH`.

mod distribution;
mod envoy;
mod kubernetes;
mod mesh;
mod node;
mod plugin_run;
mod pod;
mod test_run;
mod token_service;

pub(crate) use self::envoy::http;
pub use distribution::{Distribution, NEXT_PASSWORD, Protection};
pub use envoy::{CONNECTION_MANAGER_KEYS, Envoy, TOP_LEVEL_KEYS};
pub use kubernetes::ApiServer;
pub use mesh::{GATEWAY, HIGRESS, ISTIO, POLICY, ResourceKind, TRAFFIC_EXTENSION};
pub use node::Node;
pub use plugin_run::PluginRun;
pub use pod::Pod;
pub use test_run::run_tests_in_envoy;

/// A free port below the ephemeral range, so that no other test is given it during a restart.
pub fn free_port() -> u16 {
    std::iter::repeat_with(|| fastrand::u16(20_000..32_000))
        .find(|port| std::net::TcpListener::bind(("127.0.0.1", *port)).is_ok())
        .unwrap()
}
