//! Real services on loopback. `scripts/test` puts their programs on `PATH`.

mod distribution;
mod envoy;
mod kubernetes;
mod proving_ground;
mod token_service;

pub(crate) use self::envoy::http;
pub use distribution::{Distribution, NEXT_PASSWORD, Protection};
pub use envoy::Envoy;
pub use kubernetes::ApiServer;
pub use proving_ground::ProvingGround;
