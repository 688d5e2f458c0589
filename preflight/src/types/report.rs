//! What preflight reports about a plugin.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::behaviour::{Behaviour, Configured, ExchangeSummary};

/// What preflight found. It prints the reason, then the log and the backtrace, and its text is
/// safe for a terminal. The log may repeat the plugin's configuration.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Report {
    /// The result.
    pub verdict: Verdict,
    /// The stage in which preflight ended. The stages before it passed.
    pub stage: Stage,
    /// What happened in that stage, on one line.
    pub reason: String,
    /// The last lines of the plugin's log. Empty if the plugin passed.
    pub logs: Vec<String>,
    /// Where the plugin stopped, innermost function first.
    pub backtrace: Vec<String>,
    /// The result of each declared test. Empty if the trial did not get that far.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub tests: Vec<TestResult>,
    /// [`find_regression`](crate::find_regression) compares this and the next two.
    #[serde(default, skip_serializing_if = "Behaviour::is_empty")]
    pub(crate) behaviour: Behaviour,
    #[serde(default, skip_serializing_if = "Behaviour::is_empty")]
    pub(crate) behaviour_in_tests: Behaviour,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) configured: Option<Box<Configured>>,
    /// Whether this is the stored result of an earlier trial.
    #[serde(skip)]
    pub stored: bool,
    /// The trial could not be run, so `verdict` says nothing about the plugin. Such a report is
    /// never stored.
    #[serde(skip)]
    pub could_not_run: bool,
}

impl Report {
    /// A report with no log and no backtrace.
    pub fn new(verdict: Verdict, stage: Stage, reason: impl Into<String>) -> Self {
        let (logs, backtrace) = Default::default();
        Self {
            verdict,
            stage,
            reason: reason.into(),
            logs,
            backtrace,
            tests: Vec::new(),
            behaviour: Behaviour::default(),
            behaviour_in_tests: Behaviour::default(),
            configured: None,
            stored: false,
            could_not_run: false,
        }
    }

    /// The verdict of the stages before the tests. A module that fails a test is still fit to be
    /// compared with another, since the test may be newer than it.
    pub fn verdict_before_tests(&self) -> Verdict {
        if self.stage == Stage::Tests { Verdict::Pass } else { self.verdict }
    }

    /// What came of the built-in exchanges, if the trial got that far. They change no verdict, but
    /// [`find_regression`](crate::find_regression) compares them.
    pub fn exchanges(&self) -> Option<ExchangeSummary> {
        let records = &self.behaviour.exchanges;
        let configured = self.configured.iter().map(|it| &it.behaviour);
        let mut series = [&self.behaviour, &self.behaviour_in_tests].into_iter().chain(configured);
        (!records.is_empty()).then(|| ExchangeSummary {
            tried: records.iter().filter(|record| record.runs > 0).count(),
            total: records.len(),
            problem: series.find_map(Behaviour::problem),
        })
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.reason)?;
        for (title, lines) in [("last log lines", &self.logs), ("backtrace", &self.backtrace)] {
            if !lines.is_empty() {
                write!(f, "\n{title}:\n  {}", lines.join("\n  "))?;
            }
        }
        Ok(())
    }
}

/// What came of one declared test. Its text is bounded, and safe for a terminal.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct TestResult {
    /// The test's name.
    pub name: String,
    /// How the plugin fell short. The test passed if this is empty.
    pub mismatches: Vec<Mismatch>,
    /// The last lines that the plugin logged during the test. Empty if the test passed.
    pub logs: Vec<String>,
}

/// One difference between what a test expects and what came. It prints as one line.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Mismatch {
    /// What was looked at, such as `status` or `response header x-user`.
    pub what: String,
    /// What the test expects.
    pub expected: String,
    /// What came.
    pub actual: String,
}

impl Mismatch {
    /// Whether its values are text, which may repeat the plugin's settings. A status is no secret,
    /// even if the settings mention it.
    pub fn has_text(&self) -> bool {
        !["status", "forwarded"].contains(&&*self.what)
    }
}

impl fmt::Display for Mismatch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: expected {}, got {}", self.what, self.expected, self.actual)
    }
}

/// Whether a plugin will run.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    /// The plugin ran.
    Pass,
    /// The plugin failed, and would fail in the proxy too.
    Fail,
    /// The plugin failed, but the trial itself may be the cause.
    Inconclusive,
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Pass => "pass",
            Self::Fail => "fail",
            Self::Inconclusive => "inconclusive",
        })
    }
}

/// The steps of preflight, in their order.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Stage {
    /// The bytes are valid WebAssembly.
    Validate,
    /// The module's imports, exports and features fit the proxy.
    Interface,
    /// The module compiles, and its VM starts.
    Start,
    /// The plugin accepts its configuration.
    Configure,
    /// The plugin handles a timer tick, and a request or a connection.
    Request,
    /// The plugin passes its declared tests.
    Tests,
}

impl fmt::Display for Stage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Validate => "validate",
            Self::Interface => "interface",
            Self::Start => "start",
            Self::Configure => "configure",
            Self::Request => "request",
            Self::Tests => "tests",
        })
    }
}

/// Shortens text that comes from a plugin, and escapes its control characters and line breaks.
pub(crate) fn printable(text: &str, max_chars: usize) -> String {
    let escaped = text.chars().take(max_chars).map(|c| match c {
        '"' | '\'' | '\\' => c.to_string(),
        _ => c.escape_debug().to_string(),
    });
    escaped.chain(text.chars().nth(max_chars).map(|_| "…".to_owned())).collect()
}
