use std::fmt;

use serde::{Deserialize, Serialize};

/// What preflight found. It prints the reason, then the log and the backtrace, and its text is
/// safe for a terminal. The log may repeat the plugin's configuration.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Report {
    /// The result.
    pub verdict: Verdict,
    /// Where it ended. The stages before this one passed.
    pub stage: Stage,
    /// What happened there, on one line.
    pub reason: String,
    /// The plugin's last lines, unless it passed.
    pub logs: Vec<String>,
    /// Where it stopped, innermost function first.
    pub backtrace: Vec<String>,
    /// Whether this was read from an earlier trial's record.
    #[serde(skip)]
    pub stored: bool,
    /// The trial could not be run, so `verdict` says nothing about the plugin. It is never stored.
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
            stored: false,
            could_not_run: false,
        }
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

/// Whether a plugin will run.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    /// It ran.
    Pass,
    /// It will not run in the proxy either.
    Fail,
    /// It did not run, but the trial itself may be the cause.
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
    /// Its imports, exports and features fit the proxy.
    Interface,
    /// It compiles, and its VM starts.
    Start,
    /// It accepts its configuration.
    Configure,
    /// It survives its timer, and a request or a connection.
    Request,
}

impl fmt::Display for Stage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Validate => "validate",
            Self::Interface => "interface",
            Self::Start => "start",
            Self::Configure => "configure",
            Self::Request => "request",
        })
    }
}

/// Makes a plugin's text short, and keeps it on one line.
pub(crate) fn printable(text: &str, max_chars: usize) -> String {
    let escaped = text.chars().take(max_chars).map(|c| match c {
        '"' | '\'' | '\\' => c.to_string(),
        _ => c.escape_debug().to_string(),
    });
    escaped.chain(text.chars().nth(max_chars).map(|_| "…".to_owned())).collect()
}
