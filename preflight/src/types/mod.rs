//! The inputs and results that the interface check and the trial share.

pub(crate) mod behaviour;
mod envoy_version;
mod plugin;
pub(crate) mod plugin_tests;
mod regression;
mod report;
mod target;

pub use self::{
    behaviour::ExchangeSummary,
    envoy_version::EnvoyVersion,
    plugin::{Kind, Plugin},
    plugin_tests::PluginTests,
    regression::{Regression, find_regression},
    report::{Mismatch, Report, Stage, TestResult, Verdict},
    target::{Host, ImportName, ParseError, Target},
};
pub(crate) use self::{envoy_version::Since, report::printable};
