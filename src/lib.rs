//! The `larder` program: its command line, its configuration, its HTTP API and their wiring.
//!
//! Each of `cli`, `app`, `http` and `config` imports only from those after it in this list, and
//! from `error`, `format` and `logging`.
//!
//! To use its parts as a library, see the crates `larder-fetcher`,
//! `larder-cache`, `larder-credentials` and `larder-preflight`.
//!
//! ```
//! let dir = tempfile::tempdir()?;
//! let (module, cache) = (dir.path().join("empty.wasm"), dir.path().display().to_string());
//! std::fs::write(&module, b"\0asm\x01\0\0\0")?;
//! let url = format!("file://{}", module.display());
//!
//! let status = wasm_larder::run(["larder", "warm", "--host=none", "--cache-dir", &cache, &url]);
//! assert_eq!(status, std::process::ExitCode::SUCCESS);
//! # Ok::<(), std::io::Error>(())
//! ```
#![deny(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

mod app;
mod cli;
mod config;
mod error;
mod format;
mod http;
mod logging;

use std::{ffi::OsString, io, process::ExitCode};

use larder_plugins::text::error_text;

/// The package's version, followed by the commit if the build knew it.
const VERSION: &str = env!("BUILD_VERSION");

/// Runs the command line `args`, whose first item is the program's name.
///
/// A trial starts the current program again, and that copy must call this too.
pub fn run(args: impl IntoIterator<Item = impl Into<OsString> + Clone>) -> ExitCode {
    if let Some(status) = larder_preflight::serve_if_child() {
        return status;
    }
    let result = match cli::Cli::from_args(args) {
        Ok(cli) => cli.run(),
        Err(usage) => {
            let _ = usage.print();
            return ExitCode::from(if usage.use_stderr() { 2 } else { 0 });
        }
    };
    result.unwrap_or_else(|error| {
        // A closed pipe, as in `larder list | head`, is not worth a message.
        if error
            .downcast_ref::<io::Error>()
            .is_none_or(|error| error.kind() != io::ErrorKind::BrokenPipe)
        {
            cli::print_to_stderr(format_args!("error: {}", error_text(&error)));
        }
        ExitCode::from(if error.is::<error::UsageError>() { 2 } else { 1 })
    })
}
