//! Rolls a plugin back to a saved version, and promotes a release that is held back.

use larder_cache::{Digest, DigestPrefix};
use tokio::time::Instant;

use super::Machine;
use crate::model::{Failure, Harm, Rejection, Version};

impl Machine {
    /// The saved version that `rollback` would go to, or why there is none.
    pub(crate) fn rollback_target(&self, to: Option<DigestPrefix>) -> Result<&Version, String> {
        let Some(prefix) = to else {
            let problem =
                "there is no previous version to go back to; change the url, or use denyDigests";
            return self.saved_state.previous().ok_or_else(|| problem.into());
        };
        // The published version comes first, so that repeating the command changes nothing.
        let mut versions =
            self.saved_state.published().into_iter().chain(&self.saved_state.versions);
        versions.find(|version| version.is_named_by(&prefix)).ok_or_else(|| {
            format!("no saved version has the digest {prefix}; `larder history` lists them")
        })
    }

    /// The version that `promote` would publish, or why there is none.
    pub(crate) fn held_back(&self) -> Result<&Version, String> {
        self.held_back.as_ref().ok_or_else(|| match &self.saved_state.last_error {
            Some(failure) if self.wanted_schedule.has_ended => {
                format!("no release is held back that promote may run: {}", failure.detail)
            }
            None if self.wanted_schedule.has_ended => "no release is held back".into(),
            _ => "the wanted release is still being checked; try again in a moment".into(),
        })
    }

    /// Publishes the saved version `id`, and rejects all newer ones so that no later attempt
    /// publishes them again. `harm` says why the sidecar does this by itself, if it does.
    pub(super) fn roll_back(&mut self, id: Digest, harm: Option<(Harm, &str)>, now: Instant) {
        let Some(position) = self.saved_state.position_of(id) else { return };
        let (target, published) =
            (self.saved_state.versions[position].clone(), self.saved_state.published());
        if self.saved_state.latest().map(Version::id) == Some(id) {
            return;
        }
        if self.saved_state.last_error.is_none() && self.wanted_schedule.has_ended {
            self.held_back = published.cloned();
        }
        self.lift_rejections(&target);
        let newer =
            self.saved_state.versions[..position].iter().filter(|it| !it.record.is_rolled_back);
        let rollbacks: Vec<_> = newer.map(|version| rollback_of(version, &target, harm)).collect();
        for rollback in rollbacks.into_iter().rev() {
            self.reject(rollback);
        }
        for (other, version) in self.saved_state.versions.iter_mut().enumerate() {
            let is_covered = self.saved_state.rejections.iter().any(|it| it.covers(version));
            let record = &mut version.record;
            record.is_rolled_back = other != position && (record.is_rolled_back || is_covered);
        }
        self.saved_state.rollback_target = Some(id);
        self.cause = harm.map_or("rollback", |(harm, _)| harm.as_str());

        // If a release that never ran is held back, the error must go on naming that release,
        // because it is the one that `promote` would publish.
        let saved = &mut self.saved_state;
        if self.held_back.as_ref().is_none_or(|it| saved.position_of(it.id()).is_some()) {
            let rollback = saved.rejections.iter().find(|it| it.covers(&saved.versions[0]));
            saved.last_error = rollback.map(|it| it.failure.clone());
        }
        if target.record.is_rolled_back {
            // The target may be the wanted version again, which only an attempt can tell.
            self.restart_attempts(now);
        }
    }

    /// Publishes the version that the last rollback chose again. An outdated mirror may have caused
    /// an older version to be published since.
    pub(super) fn return_to_rollback_target(&mut self) {
        let target = self.saved_state.rollback_target.and_then(|id| self.saved_state.version(id));
        if let Some(target) = target.filter(|target| target.is_publishable()) {
            self.publish_version(target.clone(), "rollback");
        }
    }

    /// Publishes the release that is held back. If there is none, the published version now gets all
    /// traffic, and replaces whatever version an Envoy has kept.
    pub(super) fn promote(&mut self) {
        if self.has_held_back_values() {
            self.apply_change();
            if self.held_back.is_none() {
                return;
            }
        }
        if self.held_back.is_none() {
            self.finish_canary();
        }
        let published =
            self.saved_state.published().filter(|_| self.saved_state.last_error.is_none());
        let Some(mut version) = self.held_back.take().or(published.cloned()) else { return };
        let was_rolled_back =
            self.saved_state.rejection_of(&version).is_some_and(|it| it.is_rollback);
        self.lift_rejections(&version);
        version.record.is_promoted = true;
        self.publish_version(version, "promote");
        // The operator knows what this version does, so it is not taken back again.
        self.saved_state.rollout.take_if(|_| was_rolled_back);
        (self.saved_state.last_error, self.saved_state.rollback_target) = (None, None);
        self.is_wanted_refused = false;
    }

    /// If the published version matches `is_out`, records why it is withdrawn and restarts the
    /// attempts. Call this while that version is still publishable.
    pub(super) fn on_withdrawal(
        &mut self,
        is_out: impl Fn(&Version) -> bool,
        cause: &'static str,
        failure: Failure,
        now: Instant,
    ) {
        if let Some(published) = self.saved_state.published().filter(|it| is_out(it)) {
            // The last error must go on saying why the fallback was needed.
            if !published.is_fallback {
                self.saved_state.last_error = Some(failure);
            }
            self.cause = cause;
            self.restart_attempts(now);
        }
    }

    /// Allows a version that the operator has chosen. Other rejected settings of its module stay
    /// out.
    fn lift_rejections(&mut self, version: &Version) {
        let (id, rejections) = (version.id(), &mut self.saved_state.rejections);
        rejections.retain(|rejection| rejection.id != id);
        for rejection in rejections.iter_mut().filter(|it| it.module == Some(version.module)) {
            rejection.covers_module = false;
        }
    }

    /// Records a rollback or a NACK, which keeps its version from being published. Rollbacks and
    /// NACKs have separate limits, so that NACKs never push a rollback out of the list.
    pub(super) fn reject(&mut self, rejection: Rejection) {
        let kind = rejection.is_rollback;
        let mut positions = 0..if kind { MAX_ROLLBACKS } else { MAX_NACKS };
        self.saved_state.rejections.insert(0, rejection);
        self.saved_state
            .rejections
            .retain(|it| it.is_rollback != kind || positions.next().is_some());
    }
}

/// The rejection that keeps `version` out after a rollback to `target`.
fn rollback_of(version: &Version, target: &Version, harm: Option<(Harm, &str)>) -> Rejection {
    let is_other_module = version.module != target.module;
    let what = if is_other_module { version.module.to_string() } else { "new settings".into() };
    Rejection {
        id: version.id(),
        is_rollback: true,
        harm: harm.map(|(harm, _)| harm),
        failure: match harm {
            Some((_, why)) => Failure::rolled_back_automatically(&what, why),
            None => Failure::rolled_back(&what),
        },
        module: Some(version.module),
        // Other settings may be what the module needs, and they get a rollout of their own.
        covers_module: is_other_module && harm.is_none(),
        envoy_version: None,
    }
}

const MAX_ROLLBACKS: usize = 256;
const MAX_NACKS: usize = 16;
