//! Finds out whether a proxy-wasm plugin will run, before a proxy loads it.
//!
//! [`Target::check`] reads a module's imports, exports and features, and is
//! cheap. A [`Runner`] starts the plugin and passes a request through it, in a
//! child process with limits on time and memory.
//!
//! ```no_run
//! use larder_preflight::{Limits, Plugin, Runner, Target};
//!
//! fn main() -> Result<std::process::ExitCode, Box<dyn std::error::Error>> {
//!     // Trials run in copies of this program.
//!     if let Some(status) = larder_preflight::serve_if_child() {
//!         return Ok(status);
//!     }
//!     let (module, target) = ("plugin.wasm".as_ref(), Target::default());
//!     for problem in target.check(module)?.problems {
//!         println!("{problem}");
//!     }
//!     let runner = Runner::new(std::env::current_exe()?, target, Limits::default());
//!     let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
//!     let report = runtime.block_on(runner.trial(module, &Plugin::default()));
//!     println!("{}: {report}", report.verdict);
//!     Ok(std::process::ExitCode::SUCCESS)
//! }
//! ```
#![deny(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

mod abi;
mod child;
mod container;
mod interface;
mod plugin;
mod report;
mod runner;
mod target;
mod trial;
mod verdicts;

pub use abi::Abi;
pub use child::serve_if_child;
pub use interface::Interface;
pub use plugin::{Kind, Plugin};
pub use report::{Report, Stage, Verdict};
pub use runner::{Limits, Runner};
pub use target::{Host, ImportName, ParseError, Target};
