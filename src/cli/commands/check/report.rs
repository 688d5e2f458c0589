//! Prints the results of `larder check`, as text or as JSON.

use std::{fmt, io};

use larder_cache::Module;
use larder_fetcher::SignatureCheck;
use larder_preflight::{Interface, Report, Stage, Verdict};
use serde::Serialize;

use super::selection::{Candidate, Declared};
use crate::{
    cli::output::{Output, print_to_stderr},
    format::size,
    http::api_types::Problem,
};

/// Prints why a candidate got no verdict.
pub(super) fn print_problem(
    output: Output,
    candidate: &Candidate,
    problem: Problem,
) -> io::Result<()> {
    #[derive(Serialize)]
    struct Line<'a> {
        #[serde(flatten)]
        declared: &'a Declared,
        #[serde(flatten)]
        problem: Problem,
    }
    let (name, problem) = (&candidate.name, problem.with_url(&candidate.name));
    match &candidate.declared {
        None => output.print_problem(&problem),
        Some(declared) if output.json => output.print_result(&Line { declared, problem }, ""),
        Some(declared) => {
            print_to_stderr(format_args!(
                "error: {declared}: {name}: {}: {}",
                problem.code, problem.detail
            ));
            Ok(())
        }
    }
}

pub(super) struct CheckResult<'a> {
    pub(super) candidate: &'a Candidate,
    pub(super) module: Option<Module>,
    pub(super) signature_check: SignatureCheck,
    /// There are signature rules, and none of them matches the module's URL.
    pub(super) matches_no_rule: bool,
    pub(super) interface: Option<Interface>,
    pub(super) report: Report,
    pub(super) advice: Option<String>,
}

impl CheckResult<'_> {
    pub(super) fn json(&self) -> impl Serialize {
        #[derive(Serialize)]
        #[serde(rename_all = "camelCase")]
        struct Line<'a> {
            #[serde(flatten)]
            declared: Option<&'a Declared>,
            verdict: Verdict,
            stage: Stage,
            detail: String,
            url: &'a str,
            sha256: Option<String>,
            size: Option<u64>,
            abi: Option<String>,
            problems: &'a [String],
            logs: &'a [String],
            backtrace: &'a [String],
            stored: bool,
            signed_by: &'a [String],
            #[serde(skip_serializing_if = "Option::is_none")]
            warning: Option<String>,
        }
        Line {
            declared: self.candidate.declared.as_ref(),
            verdict: self.report.verdict,
            stage: self.report.stage,
            detail: self.detail(),
            url: &self.candidate.name,
            sha256: self.module.as_ref().map(|module| module.digest.hex()),
            size: self.module.as_ref().map(|module| module.size),
            abi: self.abi(),
            problems: self.problems(),
            logs: &self.report.logs,
            backtrace: &self.report.backtrace,
            stored: self.report.stored,
            signed_by: &self.signature_check.signers,
            warning: Some(self.warnings().join("; ")).filter(|text| !text.is_empty()),
        }
    }

    fn detail(&self) -> String {
        let problems = self.problems().iter().map(|problem| format!("\n- {problem}"));
        let advice = self.advice.iter().map(|advice| format!("\nhint: {advice}"));
        [self.report.to_string()].into_iter().chain(problems).chain(advice).collect()
    }

    fn warnings(&self) -> Vec<String> {
        let of_interface = self.interface.iter().flat_map(|interface| interface.warnings.clone());
        self.signature_check.warning.iter().map(ToString::to_string).chain(of_interface).collect()
    }

    fn problems(&self) -> &[String] {
        self.interface.as_ref().map_or(&[], |interface| &interface.problems)
    }

    fn abi(&self) -> Option<String> {
        Some(self.interface.as_ref()?.abi?.to_string())
    }
}

impl fmt::Display for CheckResult<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(declared) = &self.candidate.declared {
            writeln!(f, "plugin     {declared}")?;
        }
        writeln!(f, "module     {}", self.candidate.name)?;
        if let Some(module) = &self.module {
            writeln!(f, "size       {} ({} bytes)", size(module.size), module.size)?;
            writeln!(f, "digest     {}", module.digest)?;
        }
        for signer in &self.signature_check.signers {
            writeln!(f, "signed by  {signer}")?;
        }
        if self.matches_no_rule {
            writeln!(f, "signed by  not checked, since no signature rule matches")?;
        }
        for warning in self.warnings() {
            writeln!(f, "warning    {warning}")?;
        }
        if self.interface.is_some() {
            writeln!(f, "ABI        {}", self.abi().as_deref().unwrap_or("none"))?;
        }
        let Report { verdict, stage: last, stored, .. } = self.report;
        for stage in
            [Stage::Validate, Stage::Interface, Stage::Start, Stage::Configure, Stage::Request]
        {
            let result = match stage.cmp(&last) {
                std::cmp::Ordering::Less => Verdict::Pass.to_string(),
                std::cmp::Ordering::Equal => {
                    format!("{verdict}: {}", self.detail().replace('\n', "\n             "))
                }
                std::cmp::Ordering::Greater => "not tried".to_owned(),
            };
            writeln!(f, "{stage:10} {result}")?;
        }
        let stored_note = if stored { " (stored; --fresh runs the trial again)" } else { "" };
        write!(f, "verdict    {verdict}{stored_note}")
    }
}
