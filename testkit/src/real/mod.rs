//! Real services on loopback. `scripts/test` puts their programs on `PATH`.

mod distribution;
mod envoy;
mod token_service;

pub use distribution::{Distribution, Protection};
pub use envoy::Envoy;
