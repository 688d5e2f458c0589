//! What `larder check` found out about one module.

use larder_cache::Module;
use larder_fetcher::SignatureCheck;
use larder_plugins::Redactor;
use larder_preflight::{Interface, Report, Stage, TestResult, Verdict};

use super::{candidate::Candidate, comparison::Comparison};
use crate::http::api_types::Problem;

pub(super) enum Outcome {
    Checked(Box<Checked>),
    /// No verdict could be reached. There is no candidate if a file could not be understood.
    NotChecked(Option<Box<Candidate>>, Problem),
}

impl Outcome {
    pub(super) fn is_success(&self, is_strict: bool) -> bool {
        match self.verdict() {
            Some(Verdict::Pass) => true,
            Some(Verdict::Inconclusive) => !is_strict,
            Some(Verdict::Fail) | None => false,
        }
    }

    pub(super) fn verdict(&self) -> Option<Verdict> {
        match self {
            Self::Checked(checked) => Some(checked.verdict()),
            Self::NotChecked(..) => None,
        }
    }
}

pub(super) struct Checked {
    pub(super) candidate: Candidate,
    pub(super) findings: Findings,
}

/// The results of fetching one module and running preflight on it.
pub(super) struct Findings {
    pub(super) module: Option<Module>,
    pub(super) signature_check: SignatureCheck,
    /// There are signature rules, and none of them matches the module's URL.
    pub(super) matches_no_rule: bool,
    pub(super) interface: Option<Interface>,
    pub(super) report: Report,
    /// The tests that have no result, because preflight ended before them.
    pub(super) untried_tests: Vec<String>,
    pub(super) comparison: Option<Comparison>,
    pub(super) advice: Option<String>,
}

impl Checked {
    /// The worse of the trial's verdict and the comparison's.
    pub(super) fn verdict(&self) -> Verdict {
        let Findings { report, comparison, .. } = &self.findings;
        match (report.verdict, comparison) {
            (Verdict::Pass | Verdict::Inconclusive, Some(it)) if it.verdict != Verdict::Pass => {
                it.verdict
            }
            (verdict, _) => verdict,
        }
    }
}

impl Findings {
    /// The report with the interface's problems and a hint.
    pub(super) fn detail(&self) -> String {
        let problems = self.problems().iter().map(|problem| format!("\n- {problem}"));
        let advice = self.advice.iter().map(|advice| format!("\nhint: {advice}"));
        [self.report.to_string()].into_iter().chain(problems).chain(advice).collect()
    }

    pub(super) fn warnings(&self) -> Vec<String> {
        let of_interface = self.interface.iter().flat_map(|interface| interface.warnings.clone());
        self.signature_check.warning.iter().map(ToString::to_string).chain(of_interface).collect()
    }

    pub(super) fn problems(&self) -> &[String] {
        self.interface.as_ref().map_or(&[], |interface| &interface.problems)
    }

    pub(super) fn abi(&self) -> Option<String> {
        Some(self.interface.as_ref()?.abi?.to_string())
    }

    /// Whether the tests' results explain the verdict, so that the report's reason adds nothing.
    pub(super) fn is_decided_by_tests(&self) -> bool {
        let Report { verdict, stage, tests, .. } = &self.report;
        *stage == Stage::Tests
            && match verdict {
                Verdict::Pass => true,
                Verdict::Fail => !tests.iter().all(has_passed),
                Verdict::Inconclusive => false,
            }
    }

    /// Hides the plugin's settings wherever the plugin or a test may have repeated them.
    pub(super) fn redact(&mut self, redactor: &Redactor, has_secrets: bool) {
        let hide = |text: &mut String| *text = redactor.apply(text);
        let report = &mut self.report;
        report.logs.iter_mut().for_each(hide);
        // These reasons may quote what the plugin sent or asked for, such as a header.
        let may_quote = match report.verdict {
            Verdict::Pass => false,
            Verdict::Inconclusive => true,
            Verdict::Fail => has_secrets || report.stage == Stage::Tests,
        };
        if may_quote {
            hide(&mut report.reason);
        }
        for test in &mut report.tests {
            test.logs.iter_mut().for_each(hide);
            for mismatch in test.mismatches.iter_mut().filter(|it| it.has_text()) {
                hide(&mut mismatch.expected);
                hide(&mut mismatch.actual);
            }
        }
    }
}

pub(super) fn has_passed(test: &TestResult) -> bool {
    test.mismatches.is_empty()
}

/// Lists what a failed test expected, what came, and what the plugin logged meanwhile.
pub(super) fn explain_failure(test: &TestResult) -> String {
    let mismatches = test
        .mismatches
        .iter()
        .map(|it| format!("{}\n  expected  {}\n  actual    {}", it.what, it.expected, it.actual));
    let log = (!test.logs.is_empty()).then(|| format!("log\n  {}", test.logs.join("\n  ")));
    mismatches.chain(log).collect::<Vec<_>>().join("\n")
}
