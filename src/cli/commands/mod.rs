//! The commands, except `serve` (in `crate::app`) and `completions`.

pub(super) mod check;
pub(super) mod drain;
pub(super) mod envoy_config;
pub(super) mod export;
pub(super) mod import;
pub(super) mod list;
pub(super) mod maintenance;
pub(super) mod plugins;
pub(super) mod remove;
pub(super) mod validate;
pub(super) mod warm;
mod warm_plugins;
