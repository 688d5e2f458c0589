//! What the configuration file or a control plane asks for.

mod merge;
pub(super) mod scope;
pub(super) mod settings;
pub(super) mod spec;
pub(super) mod template;
pub(super) mod values;
