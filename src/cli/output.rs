//! Prints a command's results, as text or as JSON lines.

use std::{
    fmt::Display,
    io::{self, Write},
    process::ExitCode,
};

use larder_cache::Module;
use larder_fetcher::{Answer, Source};
use larder_plugins::text::signed_by;
use serde::Serialize;

use crate::{
    format::size,
    http::api_types::{Lookup, ModuleFile, Problem},
};

#[derive(clap::Args, Clone, Copy, Default)]
pub(super) struct Output {
    /// Print one JSON object a line
    #[arg(long)]
    pub(super) json: bool,
}

impl Output {
    /// Prints `object` under `--json`, and `text` otherwise.
    pub(super) fn print_result(
        self,
        object: &impl Serialize,
        text: impl Display,
    ) -> io::Result<()> {
        let line = if self.json { serde_json::to_string(object)? } else { text.to_string() };
        writeln!(io::stdout(), "{line}")
    }

    pub(super) fn print_answer(
        self,
        verb: &str,
        source: &Source,
        answer: &Answer,
    ) -> io::Result<()> {
        if let Some(failure) = &answer.failure {
            print_to_stderr(format_args!("warning: {source}: keeping the cached copy: {failure}"));
        }
        if let Some(warning) = &answer.signature_check.warning {
            print_to_stderr(format_args!("warning: {source}: {warning}"));
        }
        let Answer { module, signature_check, .. } = answer;
        let signers =
            signed_by(&signature_check.signers).map(|text| format!(", {text}")).unwrap_or_default();
        let text = format_args!(
            "{verb} {source} ({}{signers})\n  {}",
            size(module.size),
            module.path.display()
        );
        self.print_result(&Lookup::new(source, answer), text)
    }

    /// Prints what happened to a module, such as "removed".
    pub(super) fn print_module(self, status: &'static str, module: &Module) -> io::Result<()> {
        #[derive(Serialize)]
        struct Line {
            status: &'static str,
            #[serde(flatten)]
            module: ModuleFile,
        }
        let text = format_args!("{status} {} ({})", module.digest, size(module.size));
        self.print_result(&Line { status, module: module.into() }, text)
    }

    pub(super) fn print_problem(self, problem: &Problem) -> io::Result<()> {
        if self.json {
            return self.print_result(problem, "");
        }
        let url = problem.url.as_deref().unwrap_or_default();
        print_to_stderr(format_args!("error: {url}: {}: {}", problem.code, problem.detail));
        Ok(())
    }

    /// Prints a remark that must not be missed. Under `--json` it goes to stderr, to keep stdout
    /// JSON.
    pub(super) fn print_notice(self, text: impl Display) -> io::Result<()> {
        if self.json {
            print_to_stderr(&text);
        }
        self.print_summary(text)
    }

    /// Prints a line for people, which `--json` leaves out.
    pub(super) fn print_summary(self, text: impl Display) -> io::Result<()> {
        if self.json { Ok(()) } else { writeln!(io::stdout(), "{text}") }
    }
}

/// Unlike `eprintln!`, this does not panic when stderr is closed or full.
pub(crate) fn print_to_stderr(message: impl Display) {
    let _ = writeln!(io::stderr(), "{message}");
}

pub(super) fn exit_code(succeeded: bool) -> ExitCode {
    if succeeded { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
