//! The inputs and results that the interface check and the trial share.

mod envoy_version;
mod plugin;
mod report;
mod target;

pub use self::{
    envoy_version::EnvoyVersion,
    plugin::{Kind, Plugin},
    report::{Report, Stage, Verdict},
    target::{Host, ImportName, ParseError, Target},
};
pub(crate) use self::{envoy_version::Since, report::printable};
