//! Prints the results of `larder check`, as text or as JSON.

use std::{cmp::Ordering, fmt, io};

use larder_preflight::{ExchangeSummary, Mismatch, Report, Stage, Verdict};
use serde::Serialize;

use super::{
    candidate::{Candidate, Label},
    comparison::Comparison,
    outcome::{Checked, Findings, Outcome, explain_failure, has_passed},
};
use crate::{
    cli::output::{Output, print_to_stderr},
    format::size,
    http::api_types::Problem,
};

/// With `is_one_of_several`, an empty line follows the text.
pub(super) fn outcome(
    output: Output,
    outcome: &Outcome,
    is_one_of_several: bool,
) -> io::Result<()> {
    match outcome {
        Outcome::Checked(checked) => {
            let gap = if is_one_of_several { "\n" } else { "" };
            output.print_result(&json(checked), format_args!("{checked}{gap}"))
        }
        Outcome::NotChecked(candidate, problem) => {
            print_problem(output, candidate.as_deref().and_then(Candidate::label), problem)
        }
    }
}

/// Counts the modules by their verdicts.
pub(super) fn summary(output: Output, outcomes: &[Outcome]) -> io::Result<()> {
    let count = |verdict| outcomes.iter().filter(|outcome| outcome.verdict() == verdict).count();
    let [passed, failed, inconclusive, unchecked] =
        [Some(Verdict::Pass), Some(Verdict::Fail), Some(Verdict::Inconclusive), None].map(count);
    output.print_summary(format_args!(
        "{passed} passed, {failed} failed, {inconclusive} inconclusive, {unchecked} not checked"
    ))
}

fn print_problem(output: Output, label: Option<Label<'_>>, problem: &Problem) -> io::Result<()> {
    #[derive(Serialize)]
    struct Line<'a> {
        #[serde(flatten)]
        label: Label<'a>,
        #[serde(flatten)]
        problem: &'a Problem,
    }
    match label {
        None => output.print_problem(problem),
        Some(label) if output.json => output.print_result(&Line { label, problem }, ""),
        Some(label) => {
            let (url, Problem { code, detail, .. }) = (problem.url.as_deref(), problem);
            let url = url.unwrap_or_default();
            print_to_stderr(format_args!("error: {label}: {url}: {code}: {detail}"));
            Ok(())
        }
    }
}

pub(super) fn json(checked: &Checked) -> impl Serialize {
    #[derive(Serialize)]
    #[serde(rename_all = "camelCase")]
    struct Line<'a> {
        #[serde(flatten)]
        label: Option<Label<'a>>,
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
        exchanges: Option<ExchangeSummary>,
        tests: Vec<Test<'a>>,
        against: Option<&'a Comparison>,
        stored: bool,
        signed_by: &'a [String],
        #[serde(skip_serializing_if = "Option::is_none")]
        warning: Option<String>,
    }
    #[derive(Serialize)]
    struct Test<'a> {
        name: &'a str,
        result: &'static str,
        mismatches: &'a [Mismatch],
        logs: &'a [String],
    }
    let Checked { candidate, findings } = checked;
    let Findings { module, report, .. } = findings;
    let tried = report.tests.iter().map(|test| Test {
        name: &test.name,
        result: if has_passed(test) { "pass" } else { "fail" },
        mismatches: &test.mismatches,
        logs: &test.logs,
    });
    let untried = findings.untried_tests.iter().map(|name| Test {
        name,
        result: "skipped",
        mismatches: &[],
        logs: &[],
    });
    Line {
        label: candidate.label(),
        verdict: checked.verdict(),
        stage: report.stage,
        detail: findings.detail(),
        url: &candidate.name,
        sha256: module.as_ref().map(|module| module.digest.hex()),
        size: module.as_ref().map(|module| module.size),
        abi: findings.abi(),
        problems: findings.problems(),
        logs: &report.logs,
        backtrace: &report.backtrace,
        exchanges: report.exchanges(),
        tests: tried.chain(untried).collect(),
        against: findings.comparison.as_ref(),
        stored: report.stored,
        signed_by: &findings.signature_check.signers,
        warning: Some(findings.warnings().join("; ")).filter(|text| !text.is_empty()),
    }
}

impl fmt::Display for Checked {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { candidate, findings } = self;
        if let Some(label) = candidate.label() {
            writeln!(f, "plugin     {label}")?;
        }
        writeln!(f, "module     {}", candidate.name)?;
        write_module(f, findings)?;
        write_stages(f, findings)?;
        if let Some(summary) = findings.report.exchanges() {
            writeln!(f, "exchanges  {summary}")?;
        }
        write_tests(f, findings)?;
        if let Some(Comparison { verdict, detail, .. }) = &findings.comparison {
            writeln!(f, "against    {verdict}: {detail}")?;
        }
        let is_stored = findings.report.stored;
        let stored_note = if is_stored { " (stored; --fresh runs the trial again)" } else { "" };
        write!(f, "verdict    {}{stored_note}", self.verdict())
    }
}

fn write_module(f: &mut fmt::Formatter<'_>, findings: &Findings) -> fmt::Result {
    if let Some(module) = &findings.module {
        writeln!(f, "size       {} ({} bytes)", size(module.size), module.size)?;
        writeln!(f, "digest     {}", module.digest)?;
    }
    for signer in &findings.signature_check.signers {
        writeln!(f, "signed by  {signer}")?;
    }
    if findings.matches_no_rule {
        writeln!(f, "signed by  not checked, since no signature rule matches")?;
    }
    for warning in findings.warnings() {
        writeln!(f, "warning    {warning}")?;
    }
    if findings.interface.is_some() {
        writeln!(f, "ABI        {}", findings.abi().as_deref().unwrap_or("none"))?;
    }
    Ok(())
}

fn write_stages(f: &mut fmt::Formatter<'_>, findings: &Findings) -> fmt::Result {
    let Report { verdict, stage: last, .. } = findings.report;
    for stage in [Stage::Validate, Stage::Interface, Stage::Start, Stage::Configure, Stage::Request]
    {
        let result = match stage.cmp(&last) {
            Ordering::Less => Verdict::Pass.to_string(),
            Ordering::Equal => format!("{verdict}: {}", indent(&findings.detail(), 13)),
            Ordering::Greater => "not tried".to_owned(),
        };
        writeln!(f, "{stage:10} {result}")?;
    }
    Ok(())
}

fn write_tests(f: &mut fmt::Formatter<'_>, findings: &Findings) -> fmt::Result {
    let Findings { report, untried_tests, .. } = findings;
    if report.stage < Stage::Tests {
        return if untried_tests.is_empty() { Ok(()) } else { writeln!(f, "tests      not tried") };
    }
    let mut lines = Vec::new();
    for test in &report.tests {
        lines.push(match has_passed(test) {
            true => format!("pass  {}", test.name),
            false => indent(&format!("FAIL  {}\n{}", test.name, explain_failure(test)), 8),
        });
    }
    if findings.is_decided_by_tests() {
        if !report.backtrace.is_empty() {
            lines.push(format!("backtrace:\n  {}", report.backtrace.join("\n  ")));
        }
        lines.extend(findings.advice.iter().map(|advice| format!("hint: {advice}")));
    } else {
        lines.push(format!("{}: {}", report.verdict, indent(&findings.detail(), 2)));
    }
    let passed = report.tests.iter().filter(|test| has_passed(test)).count();
    let untried = match untried_tests.len() {
        0 => String::new(),
        count => format!(", {count} not tried"),
    };
    lines.push(format!("{passed} passed, {} failed{untried}", report.tests.len() - passed));
    writeln!(f, "tests      {}", indent(&lines.join("\n"), 11))
}

/// Indents each line but the first.
fn indent(text: &str, width: usize) -> String {
    text.replace('\n', &format!("\n{:width$}", ""))
}
