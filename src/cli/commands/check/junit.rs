//! Writes the results of `larder check` as JUnit XML, which CI systems display. Each module is a
//! suite.

use std::{
    fs::{self, File},
    io::Write,
    path::{Path, PathBuf},
};

use anyhow::Context;
use larder_preflight::Verdict;
use maud::{Markup, html};

use super::{
    candidate::Candidate,
    outcome::{Checked, Outcome, explain_failure, has_passed},
};
use crate::error::UsageError;

pub(super) struct JunitFile {
    path: PathBuf,
    file: File,
}

impl JunitFile {
    /// Call this before the checks, so that a wrong path costs no time and an interrupted run leaves
    /// no earlier results behind. This blocks.
    pub(super) fn create(path: &Path) -> Result<Self, UsageError> {
        let file =
            path.parent().map_or(Ok(()), fs::create_dir_all).and_then(|()| File::create(path));
        let file =
            file.map_err(|error| UsageError(format!("--junit {}: {error}", path.display())))?;
        Ok(Self { path: path.to_owned(), file })
    }

    /// With `is_strict`, what is inconclusive counts as failed. Otherwise it counts as skipped.
    pub(super) async fn write(self, outcomes: &[Outcome], is_strict: bool) -> anyhow::Result<()> {
        let Self { path, mut file } = self;
        let xml = render(&outcomes.iter().map(|it| Suite::new(it, is_strict)).collect::<Vec<_>>());
        let written = tokio::task::spawn_blocking(move || file.write_all(xml.as_bytes())).await?;
        written.with_context(|| format!("cannot write {}", path.display()))
    }
}

struct Suite {
    name: String,
    cases: Vec<Case>,
}

struct Case {
    name: String,
    status: Status,
    /// The first line is the summary.
    text: String,
}

#[derive(Clone, Copy, PartialEq)]
enum Status {
    Passed,
    Failed,
    Error,
    Skipped,
}

impl Suite {
    fn new(outcome: &Outcome, is_strict: bool) -> Self {
        match outcome {
            Outcome::Checked(checked) => {
                Self { name: suite_name(&checked.candidate), cases: cases(checked, is_strict) }
            }
            Outcome::NotChecked(candidate, problem) => {
                let name = candidate.as_deref().map(suite_name).or_else(|| problem.url.clone());
                let text = format!("{}: {}", problem.code, problem.detail);
                let cases = vec![Case::new(PREFLIGHT, Status::Error, text)];
                Self { name: name.unwrap_or_default(), cases }
            }
        }
    }
}

impl Case {
    fn new(name: &str, status: Status, text: impl Into<String>) -> Self {
        Self { name: name.into(), status, text: text.into() }
    }
}

fn suite_name(candidate: &Candidate) -> String {
    candidate.label().map_or_else(|| candidate.name.clone(), |label| label.to_string())
}

fn cases(checked: &Checked, is_strict: bool) -> Vec<Case> {
    let status_of = |verdict| match verdict {
        Verdict::Pass => Status::Passed,
        Verdict::Inconclusive if !is_strict => Status::Skipped,
        Verdict::Inconclusive | Verdict::Fail => Status::Failed,
    };
    let findings = &checked.findings;
    let verdict =
        if findings.is_decided_by_tests() { Verdict::Pass } else { findings.report.verdict };
    let mut cases = vec![Case::new(PREFLIGHT, status_of(verdict), findings.detail())];
    for test in &findings.report.tests {
        let status = if has_passed(test) { Status::Passed } else { Status::Failed };
        let summary = test.mismatches.first().map(|first| format!("{first}\n\n"));
        cases.push(Case::new(
            &test.name,
            status,
            summary.unwrap_or_default() + &explain_failure(test),
        ));
    }
    for name in &findings.untried_tests {
        cases.push(Case::new(name, Status::Skipped, "preflight ended before this test"));
    }
    if let Some(comparison) = &findings.comparison {
        let name = format!("against {}", comparison.url);
        cases.push(Case::new(&name, status_of(comparison.verdict), &comparison.detail));
    }
    cases
}

fn render(suites: &[Suite]) -> String {
    let all = || suites.iter().flat_map(|suite| &suite.cases);
    let markup = html! {
        testsuites name="larder check" tests=(all().count())
            failures=(count(all(), Status::Failed)) errors=(count(all(), Status::Error)) {
            "\n"
            @for Suite { name, cases } in suites {
                testsuite name=(name) tests=(cases.len()) failures=(count(cases, Status::Failed))
                    errors=(count(cases, Status::Error)) skipped=(count(cases, Status::Skipped)) {
                    "\n"
                    @for case in cases { (render_case(name, case)) "\n" }
                }
                "\n"
            }
        }
    };
    // XML has no way at all to write these characters, not even as references.
    let is_forbidden =
        |c: char| c.is_control() && c != '\n' || matches!(c, '\u{fffe}' | '\u{ffff}');
    let body = markup.into_string().replace(is_forbidden, "\u{fffd}");
    format!("<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n{body}\n")
}

fn render_case(suite: &str, Case { name, status, text }: &Case) -> Markup {
    let summary = text.lines().next().unwrap_or_default();
    html! {
        testcase classname=(suite) name=(name) {
            @match status {
                Status::Passed => {},
                Status::Failed => failure message=(summary) { (text) },
                Status::Error => error message=(summary) { (text) },
                Status::Skipped => skipped message=(summary) {},
            }
        }
    }
}

fn count<'a>(cases: impl IntoIterator<Item = &'a Case>, status: Status) -> usize {
    cases.into_iter().filter(|case| case.status == status).count()
}

/// The name of the case that stands for all stages before the tests.
const PREFLIGHT: &str = "preflight";
