//! Servers and modules that several benchmarks share.

pub(crate) mod delay_proxy;
pub(crate) mod nginx;
pub(crate) mod registry;
pub(crate) mod scale;
