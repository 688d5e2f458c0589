//! Wires the crates together as the configuration says, and runs the sidecar.

pub(crate) mod build;
mod listeners;
mod reload;
pub(crate) mod serve;
mod systemd;
