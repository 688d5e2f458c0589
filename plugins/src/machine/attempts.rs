//! Decides which attempt begins when, and when the first attempts are over.

use std::time::Duration;

use larder_fetcher::{Code, Policy};
use larder_preflight::PluginTests;
use tokio::time::Instant;

use super::{Attempt, Machine, Role, lower_tags::LowerTags, schedule::Schedule};
use crate::model::{Failure, ModuleSpec, Version};

impl Machine {
    /// Returns the next attempt that is due, and marks it as running.
    pub(crate) fn begin_due_attempt(&mut self, now: Instant) -> Option<Attempt> {
        let spec = self.spec.clone()?;
        let (role, schedule, mut module_spec) = if let Some(request) = self.begin_lower_tag() {
            (
                Role::LowerTag,
                &mut self.wanted_schedule,
                ModuleSpec { request, ..spec.wanted.clone() },
            )
        } else if !self.is_trying_lower_tags() && self.wanted_schedule.begin(now) {
            (Role::Wanted, &mut self.wanted_schedule, spec.wanted.clone())
        } else if self.needs_fallback() && self.fallback_schedule.begin(now) {
            (Role::Fallback, &mut self.fallback_schedule, spec.fallback.clone()?)
        } else {
            return None;
        };
        if schedule.asks_source && module_spec.policy() == Policy::IfNotPresent {
            module_spec.request.policy = Some(Policy::Always);
        }
        module_spec.request.version.take_if(|_| schedule.asks_source);
        Some(Attempt {
            role,
            module_spec,
            trial: spec.trial,
            tests: if role == Role::Fallback { PluginTests::default() } else { spec.tests.clone() },
            saved_versions: self.saved_state.versions.iter().map(Version::id).collect(),
            fetches_signatures: schedule.asks_source,
            reruns_trial: std::mem::take(&mut schedule.reruns_trial),
            running_tag: self.running_tag().map(Into::into),
            // A canary has yet to prove itself, so its successor is compared with the baseline.
            current: self.canary().map(|(_, baseline, _)| baseline).or(self.current()).cloned(),
        })
    }

    pub(crate) fn next_attempt_at(&self) -> Option<Instant> {
        self.wanted_schedule.due().filter(|_| self.spec.is_some() && !self.is_trying_lower_tags())
    }

    /// Records that an attempt was waiting in a queue until that time, which does not count towards
    /// its timeout.
    pub(crate) fn note_queued(&mut self, until: Instant) {
        if let Some((overdue_at, spec)) = self.overdue_at.as_mut().zip(self.spec.as_ref()) {
            *overdue_at = (until + spec.first_attempt_timeout).max(*overdue_at);
        }
    }

    /// Whether the wanted module has had one attempt, and lower tags and the fallback too if they
    /// are needed.
    pub(crate) fn has_tried_all(&self) -> bool {
        self.spec.is_none()
            || self.wanted_schedule.has_ended
                && !self.lower_tags.is_first_search()
                && (self.fallback_schedule.has_ended || !self.needs_fallback())
    }

    /// Whether the first attempt at this spec has ended or timed out.
    pub(crate) fn is_first_attempt_over(&self) -> bool {
        self.overdue_at.is_none()
    }

    pub(super) fn retry_failing_attempts(&mut self, now: Instant) {
        let schedules = [&mut self.wanted_schedule, &mut self.fallback_schedule].into_iter();
        schedules.filter(|it| it.may_be_failing()).for_each(|it| it.retry_now(now));
    }

    /// Cancels the attempts under way, and makes new ones due at once.
    pub(super) fn restart_attempts(&mut self, now: Instant) {
        (self.wanted_schedule, self.fallback_schedule) =
            (Schedule::due_at(now), Schedule::due_at(now));
        (self.warning, self.fallback_failure, self.held_back) = (None, None, None);
        self.lower_tags = LowerTags::default();
        self.epoch += 1;
    }

    /// Applies the timeouts that have passed, and the effects of attempts that have ended.
    pub(super) fn advance(&mut self, now: Instant) {
        if self.has_tried_all() {
            (self.overdue_at, self.grace_until, self.is_pending) = (None, None, false);
        }
        if self.overdue_at.take_if(|at| *at <= now).is_some() {
            let had_no_error = self.saved_state.last_error.is_none();
            if !self.wanted_schedule.has_ended {
                let timeout =
                    self.spec.as_ref().map(|it| it.first_attempt_timeout).unwrap_or_default();
                let detail = format!("the first attempt has taken over {timeout:?}, and goes on");
                self.saved_state.last_error = Some(Failure::new(Code::Unavailable, detail));
            }
            self.is_pending &= had_no_error && self.needs_fallback();
            self.overdue_at = self.is_pending.then_some(now + FALLBACK_TIMEOUT);
        }
        self.is_pending &=
            !self.fallback_schedule.has_ended && self.saved_state.published().is_none();
        self.grace_until.take_if(|until| *until <= now);
        self.drop_denied_versions();
    }

    /// Whether a fallback is declared, the wanted module has failed, and no earlier version but a
    /// fallback can run.
    pub(super) fn needs_fallback(&self) -> bool {
        self.spec.as_ref().is_some_and(|spec| spec.fallback.is_some())
            && self.saved_state.last_error.is_some()
            && !self.lower_tags.is_first_search()
            && self.good_version().is_none_or(|version| version.is_fallback)
    }
}

/// How long a plugin stays pending for its fallback after the first attempt has timed out. Envoy
/// waits 60 s in all.
const FALLBACK_TIMEOUT: Duration = Duration::from_secs(15);
