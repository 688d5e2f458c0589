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
pub use crate::ports::free_port;
pub use distribution::{Distribution, NEXT_PASSWORD, Protection};
pub use envoy::{CONNECTION_MANAGER_KEYS, Envoy, TOP_LEVEL_KEYS};
pub use kubernetes::ApiServer;
pub use mesh::{GATEWAY, HIGRESS, ISTIO, POLICY, ResourceKind, TRAFFIC_EXTENSION};
pub use node::Node;
pub use plugin_run::PluginRun;
pub use pod::Pod;
pub use test_run::run_tests_in_envoy;
