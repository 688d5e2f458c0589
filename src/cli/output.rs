use std::{
    fmt::Display,
    io::{self, Write},
    process::ExitCode,
};

use larder_cache::Module;
use serde::Serialize;

use crate::wire::{ModuleFile, Problem};

#[derive(clap::Args, Clone, Copy)]
pub(super) struct Output {
    /// Print one JSON object a line
    #[arg(long)]
    pub(super) json: bool,
}

impl Output {
    pub(super) fn result(self, object: &impl Serialize, text: impl Display) -> io::Result<()> {
        let line = if self.json { serde_json::to_string(object)? } else { text.to_string() };
        writeln!(io::stdout(), "{line}")
    }

    /// What happened to a module.
    pub(super) fn module(self, status: &'static str, module: &Module) -> io::Result<()> {
        #[derive(Serialize)]
        struct Line {
            status: &'static str,
            #[serde(flatten)]
            module: ModuleFile,
        }
        let text = format_args!("{status} {} ({})", module.digest, size(module.size));
        self.result(&Line { status, module: module.into() }, text)
    }

    pub(super) fn problem(self, problem: &Problem) -> io::Result<()> {
        if self.json {
            return self.result(problem, "");
        }
        let url = problem.url.as_deref().unwrap_or_default();
        complain(format_args!("error: {url}: {}: {}", problem.code, problem.detail));
        Ok(())
    }

    /// A line that only people want.
    pub(super) fn summary(self, text: impl Display) -> io::Result<()> {
        if self.json { Ok(()) } else { writeln!(io::stdout(), "{text}") }
    }
}

/// Unlike `eprintln!`, it does not panic when stderr is closed or full.
pub(crate) fn complain(message: impl Display) {
    let _ = writeln!(io::stderr(), "{message}");
}

pub(super) fn exit_code(succeeded: bool) -> ExitCode {
    if succeeded { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

pub(super) fn size(bytes: u64) -> String {
    bytesize::ByteSize(bytes).to_string()
}

pub(super) fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// How many hex digits stand for a digest in a table.
pub(super) const SHORT_DIGEST: usize = 12;
