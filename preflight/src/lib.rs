#![doc = include_str!("../README.md")]
#![deny(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

// A folder imports only from those after it: sandbox, trial, interface, types.
mod interface;
mod sandbox;
mod trial;
mod types;

pub use interface::{Interface, abi::Abi};
pub use sandbox::{Limits, Runner, serve_if_child};
pub use types::{
    EnvoyVersion, ExchangeSummary, Host, ImportName, Kind, Mismatch, ParseError, Plugin,
    PluginTests, Regression, Report, Stage, Target, TestResult, Verdict, find_regression,
};
