#![doc = include_str!("../README.md")]
#![deny(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

mod delivery;
mod filter;
mod proto;
mod relay;
mod reports;
mod router;
mod setup;
mod xds;

pub use self::{
    delivery::EnvoyDelivery,
    relay::{Conversion, Relay, RelayOptions, UpstreamStatus},
    router::router,
    setup::{ConfigSource, ProxyOptions, XdsAddress, render_bootstrap, render_snippet},
};
