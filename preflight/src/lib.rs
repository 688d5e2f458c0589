#![doc = include_str!("../README.md")]
#![deny(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

mod abi;
mod child;
mod container;
mod cpu_time;
mod digests;
mod envoy_version;
mod interface;
mod plugin;
mod report;
mod runner;
mod target;
mod trial;
mod verdicts;

pub use abi::Abi;
pub use child::serve_if_child;
pub use envoy_version::EnvoyVersion;
pub use interface::Interface;
pub use plugin::{Kind, Plugin};
pub use report::{Report, Stage, Verdict};
pub use runner::{Limits, Runner};
pub use target::{Host, ImportName, ParseError, Target};
