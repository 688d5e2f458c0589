//! Sorts what the check finds into refusals and warnings.

use crate::{Target, envoy_version::Since};

pub(super) struct Findings<'a> {
    pub(super) target: &'a Target,
    pub(super) problems: Vec<String>,
    pub(super) warnings: Vec<String>,
}

impl<'a> Findings<'a> {
    pub(super) fn new(target: &'a Target) -> Self {
        Self { target, problems: Vec::new(), warnings: Vec::new() }
    }

    /// The module needs an ability of the proxy. `problem` describes the lack of it, for a proxy
    /// that is known to lack it. Where no measurement tells, that is only a warning.
    pub(super) fn need(&mut self, since: Since, problem: impl FnOnce(&Target) -> String) {
        let target = self.target;
        match target.has(since) {
            Some(true) => {}
            Some(false) => self.problems.push(problem(target)),
            None => {
                let envoy_version = Some(target.version().last_measured());
                let problem = problem(&Target { envoy_version, ..target.clone() });
                self.warnings
                    .push(format!("{target} was not measured, and may refuse it: {problem}"));
            }
        }
    }
}
