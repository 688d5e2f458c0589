//! Trying plugins, and getting them to Envoy.

pub(crate) mod envoys;
pub(crate) mod plugins;
pub(crate) mod relay;
pub(crate) mod releases;
pub(crate) mod rollouts;
pub(crate) mod streams;
pub(crate) mod trial_queue;
pub(crate) mod trials;
