#![doc = include_str!("../README.md")]
#![deny(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

// Each row imports only from the rows below it.
//
//   controller   the entry point, and what the gate and the status are told
//   admission    the webhook's decision
//   reconcile    one resource: its plugins, its annotations and its Events
//   tenant       the cache and the plugins of one namespace
//   cluster      requests to the API server
//   resource     parses resources and their annotations
//   options

mod admission;
mod cluster;
mod controller;
mod options;
mod reconcile;
pub mod resource;
mod tenant;

pub use admission::{Review, ReviewOutcome};
pub use controller::{Controller, ControllerStatus, GateResource, ResourceStatus};
pub use options::{Namespaces, Options};
