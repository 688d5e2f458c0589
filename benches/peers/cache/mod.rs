//! Pulling, caching and serving modules.

pub(crate) mod large_cache;
pub(crate) mod latency;
pub(crate) mod memory;
pub(crate) mod pulls;
pub(crate) mod queues;
pub(crate) mod start;
pub(crate) mod throughput;
