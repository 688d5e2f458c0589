//! Under `semver`, finds the highest good release while the highest of all is refused.
//!
//! The lower tags are tried one at a time, from the top. The search never goes below the tag that
//! runs, since an old module may pass with new settings only because it ignores them.

use std::collections::VecDeque;

use larder_fetcher::{Request, TagRange};
use larder_preflight::Verdict;
use tokio::time::Instant;

use super::{Machine, publish_decision::Decision};

#[derive(Default)]
pub(super) struct LowerTags {
    /// The tags that are left to try, highest first.
    untried: VecDeque<String>,
    /// Whether the highest tag was refused, and the search goes on.
    is_searching: bool,
    is_attempt_running: bool,
    /// Whether a search has ended since the attempts were last restarted.
    has_searched: bool,
    /// Whether the highest release is held back only in the hope of a lower one that passes.
    defers_inconclusive: bool,
}

impl LowerTags {
    /// Whether the first search is under way. Later ones only repeat it.
    pub(super) fn is_first_search(&self) -> bool {
        self.is_searching && !self.has_searched
    }
}

impl Machine {
    pub(crate) fn is_trying_lower_tags(&self) -> bool {
        self.lower_tags.is_searching
    }

    /// The tag of the version that runs, if that is still within the range.
    pub(super) fn running_tag(&self) -> Option<&str> {
        let request = &self.spec.as_ref()?.wanted.request;
        let (range, tag) = (request.semver.as_ref()?, request.source.tag_in(&self.current()?.url)?);
        range.contains(tag).then_some(tag)
    }

    /// Takes the tags below the highest one, just before the attempt at that one ends.
    pub(super) fn on_tags_listed(&mut self, tags: Vec<String>) {
        let floor = self.running_tag();
        let tags =
            tags.into_iter().filter(|it| floor.is_none_or(|floor| !TagRange::is_lower(it, floor)));
        self.lower_tags.untried = tags.take(MAX_TRIED).collect();
    }

    /// Whether an inconclusive release should wait for a lower one that passes, although nothing
    /// runs yet. A pod that already ran that lower one would hold the release back too.
    pub(super) fn may_find_passing_tag(&self) -> bool {
        let LowerTags { untried, has_searched, is_searching, .. } = &self.lower_tags;
        self.current().is_none() && !untried.is_empty() && !has_searched && !is_searching
    }

    /// Begins the search if the highest release may not run. After a rollback there is none, since
    /// the operator has chosen a version.
    pub(super) fn on_highest_tag_decided(&mut self, decision: &Decision) {
        let search = &mut self.lower_tags;
        search.is_searching = decision.is_refusal() && !search.untried.is_empty();
        search.defers_inconclusive = matches!(
            decision,
            Decision::HoldBack(version, _) if version.verdict == Some(Verdict::Inconclusive)
        );
        if !search.is_searching {
            search.untried.clear();
        }
    }

    /// Returns the request for the next tag, and marks its attempt as running.
    pub(super) fn begin_lower_tag(&mut self) -> Option<Request> {
        let search = &mut self.lower_tags;
        if !search.is_searching || search.is_attempt_running {
            return None;
        }
        let request = self.spec.as_ref()?.wanted.request.for_tag(&search.untried.pop_front()?);
        (search.is_attempt_running, search.is_searching) = (request.is_some(), request.is_some());
        request
    }

    /// Publishes a lower release that is good. The plugin's error goes on naming the highest one.
    pub(super) fn on_lower_tag_decided(&mut self, decision: Decision, now: Instant) {
        let awaits_pass = self.lower_tags.defers_inconclusive && self.current().is_none();
        let search = &mut self.lower_tags;
        search.is_attempt_running = false;
        search.is_searching = decision.is_refusal() && !search.untried.is_empty();
        search.has_searched |= !search.is_searching;
        match decision {
            Decision::Publish(version, _)
                if !awaits_pass || version.verdict == Some(Verdict::Pass) =>
            {
                self.publish_version(version, "wanted");
            }
            // No lower release is known to be better, so the highest one runs after all.
            _ if awaits_pass && !search.is_searching => {
                self.wanted_schedule.retry_now(now);
                self.wanted_schedule.has_ended = false;
            }
            _ => {}
        }
    }
}

/// Each costs a download and a trial.
const MAX_TRIED: usize = 20;
