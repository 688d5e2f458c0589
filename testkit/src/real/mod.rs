//! Real services on loopback. `scripts/test` puts their programs on `PATH`.

mod distribution;
mod envoy;
mod kubernetes;
mod node;
mod pod;
mod proving_ground;
mod token_service;

pub(crate) use self::envoy::http;
pub use distribution::{Distribution, NEXT_PASSWORD, Protection};
pub use envoy::Envoy;
pub use kubernetes::ApiServer;
pub use node::Node;
pub use pod::Pod;
pub use proving_ground::ProvingGround;

/// Below the range that the system hands out, so that no other test takes it during a restart.
pub fn free_port() -> u16 {
    std::iter::repeat_with(|| fastrand::u16(20_000..32_000))
        .find(|port| std::net::TcpListener::bind(("127.0.0.1", *port)).is_ok())
        .unwrap()
}
