#![doc = include_str!("../README.md")]
#![deny(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

mod delivery;
mod filter;
mod proto;
mod relay;
mod router;
mod xds;

pub use self::{
    delivery::EnvoyDelivery,
    filter::snippet::{ConfigSource, XdsAddress, render_snippet},
    relay::{Conversion, Relay, RelayOptions, UpstreamStatus},
    router::router,
};
