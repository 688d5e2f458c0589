//! Collects what the interface check finds, as problems that refuse the module or as warnings.

use crate::types::{Since, Target};

pub(super) struct Findings<'a> {
    pub(super) target: &'a Target,
    pub(super) problems: Vec<String>,
    pub(super) warnings: Vec<String>,
}

impl<'a> Findings<'a> {
    pub(super) fn new(target: &'a Target) -> Self {
        Self { target, problems: Vec::new(), warnings: Vec::new() }
    }

    /// Records that the module needs an ability which Envoy has had `since` some version. A target
    /// that lacks the ability gets `problem`. A target that was not measured gets only a warning.
    pub(super) fn require(&mut self, since: Since, problem: impl FnOnce(&Target) -> String) {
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
