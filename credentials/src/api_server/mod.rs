//! A client for the Kubernetes API server, whose errors are safe to show.

mod backoff;
mod client;
mod error;

pub use self::{backoff::Backoff, client::connect, error::ApiError};
