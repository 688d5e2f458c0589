//! The protobuf that this crate needs, written by hand so that Envoy's API need not be compiled.

pub(crate) mod fields;
pub(crate) mod messages;
pub(crate) mod tree;
