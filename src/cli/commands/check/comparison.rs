//! `--against`: says whether the sidecar would let a module replace an older one.

use larder_preflight::{Report, Verdict, find_regression};
use serde::Serialize;

#[derive(Serialize)]
pub(super) struct Comparison {
    /// The path or URL of the older module.
    pub(super) url: String,
    pub(super) verdict: Verdict,
    pub(super) detail: String,
}

impl Comparison {
    /// Both reports are of trials with the same settings and tests. Returns `None` if the newer
    /// module failed before there was anything to compare.
    pub(super) fn new(url: &str, older: &Report, newer: &Report) -> Option<Self> {
        if newer.verdict_before_tests() == Verdict::Fail {
            return None;
        }
        // Tests say which changes of answer are meant.
        let regression = find_regression(older, newer, newer.tests.is_empty());
        let tried = older.exchanges().zip(newer.exchanges()).map(|(a, b)| a.tried.min(b.tried));
        let (verdict, detail) = match (older.verdict_before_tests(), newer.verdict, regression) {
            (.., Some(regression)) => (Verdict::Fail, regression.to_string()),
            (Verdict::Pass, Verdict::Inconclusive, _) => {
                (Verdict::Fail, format!("{url} passes the trial, and this release does not"))
            }
            _ if older.exchanges().is_none() => {
                // The reason is left out, since it may repeat the plugin's settings.
                let stage = older.stage;
                (Verdict::Inconclusive, format!("the trial of {url} ended at the stage {stage}"))
            }
            _ => match tried? {
                0 => (Verdict::Inconclusive, "no exchange was tried on both modules".into()),
                tried => {
                    (Verdict::Pass, format!("it does no worse than {url} in {tried} exchanges"))
                }
            },
        };
        Some(Self { url: url.to_owned(), verdict, detail })
    }
}
