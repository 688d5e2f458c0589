//! Reads the resources in which Istio, Envoy Gateway and Higress name Wasm plugins.

mod annotations;
mod entry;
mod fields;
mod kind;
mod record;
mod settings;
mod watched;

pub(crate) use self::{
    annotations::{Following, HOLD, PROMOTE, StayOn, Tag},
    record::{Record, RecordedRelease, SECOND_PULL, SwitchoverStep},
    watched::{Plugin, Resource},
};
pub use self::{
    entry::Entry,
    kind::Kind,
    settings::ResourceSettings,
    watched::{is_namespace_name, is_object_name},
};

#[cfg(test)]
mod tests;
