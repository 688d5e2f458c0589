//! The HTTP side of the sidecar: its listeners, the API's routes and JSON types, and its metrics.

pub(crate) mod api_types;
mod connection_limiter;
mod listener;
mod metrics;
pub(crate) mod routes;
mod state;

pub(crate) use self::{
    listener::{Listener, Protocol},
    metrics::Metrics,
    state::{AppState, ReloadStatus},
};
