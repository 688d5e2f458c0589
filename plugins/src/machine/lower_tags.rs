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
    /// How many inconclusive releases were passed over in the hope of a lower one that passes.
    deferred: usize,
    /// Whether the first search is being made again, now without passing those over.
    is_repeated: bool,
}

impl LowerTags {
    /// Whether the first search is under way. Later ones only repeat it.
    pub(super) fn is_first_search(&self) -> bool {
        self.is_searching && (!self.has_searched || self.is_repeated)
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

    /// Takes the tags in the range, highest first, just before the attempt at the highest one ends.
    pub(super) fn on_tags_listed(&mut self, tags: Vec<String>) {
        // A tag that was deleted is withdrawn, so it is no reason to stay.
        let floor = self.running_tag().filter(|running| tags.iter().any(|tag| tag == running));
        let lower = tags
            .into_iter()
            .skip(1)
            .filter(|it| floor.is_none_or(|floor| !TagRange::is_lower(it, floor)));
        self.lower_tags.untried = lower.take(MAX_TRIED).collect();
    }

    /// Whether an inconclusive release should wait for a lower one that passes, although nothing
    /// runs yet. A pod that already ran that lower one would hold the release back too.
    pub(super) fn may_find_passing_tag(&self) -> bool {
        let LowerTags { untried, has_searched, deferred, .. } = &self.lower_tags;
        self.current().is_none() && !has_searched && (!untried.is_empty() || *deferred > 0)
    }

    /// Begins the search if the highest release may not run. After a rollback there is none, since
    /// the operator has chosen a version.
    pub(super) fn on_highest_tag_decided(&mut self, decision: &Decision) {
        self.continue_search(decision);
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
        self.lower_tags.is_attempt_running = false;
        self.continue_search(&decision);
        let LowerTags { is_searching, has_searched, deferred, is_repeated, .. } =
            &mut self.lower_tags;
        let has_ended_in_vain = !*is_searching && std::mem::take(deferred) > 0;
        *has_searched |= !*is_searching;
        *is_repeated &= *is_searching;
        if let Decision::Publish(version, _) = decision {
            self.publish_version(version, "wanted");
        } else if has_ended_in_vain {
            // No release is known to be better, so the next search takes the highest inconclusive one.
            *is_repeated = true;
            self.wanted_schedule.retry_now(now);
            self.wanted_schedule.has_ended = false;
        }
    }

    fn continue_search(&mut self, decision: &Decision) {
        let is_deferred = self.may_find_passing_tag()
            && matches!(decision, Decision::HoldBack(version, _) if version.verdict == Some(Verdict::Inconclusive));
        let search = &mut self.lower_tags;
        search.deferred += usize::from(is_deferred);
        if !decision.is_refusal() || search.deferred > MAX_DEFERRED {
            search.untried.clear();
        }
        search.is_searching = !search.untried.is_empty();
    }
}

/// Each costs a download and a trial.
const MAX_TRIED: usize = 20;
/// Some plugins are inconclusive in every release, and must not start slowly for that.
const MAX_DEFERRED: usize = 4;
