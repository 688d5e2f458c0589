//! The HTTP side of the sidecar: its listeners, the API, the gate, the webhook and the
//! metrics.

pub(crate) mod api_types;
mod blocking;
pub(crate) mod gate;
mod listener;
mod metrics;
mod module_bytes;
mod module_chunks;
pub(crate) mod routes;
mod state;
pub(crate) mod webhook;

pub(crate) use self::{
    listener::{Certificate, Listener, Protocol, Server},
    metrics::Metrics,
    state::{AppState, ReloadStatus, Roles},
};
