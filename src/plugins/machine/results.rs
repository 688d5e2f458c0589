//! What follows from the end of an attempt.

use larder_fetcher::Policy;
use tokio::time::Instant;

use super::{Found, Machine, Role};
use crate::plugins::memory::{Failure, Memory, Version};

impl Machine {
    pub(super) fn finish(&mut self, role: Role, result: Result<Found, Failure>, now: Instant) {
        let Some(declaration) = self.declaration.clone() else { return };
        let rejection = result.as_ref().ok().and_then(|found| {
            self.memory
                .rejections
                .iter()
                .find(|rejection| rejection.id == found.version.id())
                .cloned()
        });
        let is_stale = result.as_ref().is_ok_and(|found| found.stale.is_some());
        let result = result.and_then(|found| {
            let objection = rejection.as_ref().map(|rejection| rejection.failure.clone());
            self.denial(&found.version).or(objection).map_or(Ok(found), Err)
        });

        let (track, choice) = match role {
            Role::Wanted => (&mut self.wanted, Some(&declaration.wanted)),
            Role::Fallback => (&mut self.fallback, declaration.fallback.as_ref()),
        };
        // A rollback is the user's wish, and no reason to ask more often.
        if !is_stale && (result.is_ok() || rejection.is_some_and(|rejection| rejection.is_rollback))
        {
            let polls = choice.is_some_and(|choice| choice.policy() == Policy::Always);
            track.succeed(now, polls.then_some(declaration.refresh_interval), self.random.f64());
        } else {
            track.asks_source |= result.as_ref().is_err_and(|failure| failure.is_verdict);
            track.fail(now, self.random.f64());
        }

        match (role, result) {
            (Role::Wanted, Ok(found)) => {
                (self.memory.trouble, self.warning) = (found.caveat, found.stale);
                self.memory.rejections.retain(|rejection| !rejection.is_rollback);
                self.adopt(found.version, "wanted");
            }
            (Role::Wanted, Err(failure)) => {
                (self.memory.trouble, self.warning) = (Some(failure), None)
            }
            (Role::Fallback, Ok(found)) if self.needs_fallback() => {
                self.fallback_failure = found.caveat;
                self.adopt(Version { is_fallback: true, ..found.version }, "fallback");
            }
            (Role::Fallback, result) => self.fallback_failure = result.err(),
        }
    }

    fn adopt(&mut self, version: Version, cause: &'static str) {
        let Memory { versions, accepted, .. } = &mut self.memory;
        versions.retain(|known| {
            known.id() != version.id() && known.digest_among(&self.denied).is_none()
        });
        versions.insert(0, version);
        // Beyond the previous one, only what Envoy is known to take is worth its disk.
        let mut places = 0..;
        versions.retain(|version| {
            places.next() < Some(2) || accepted.is_some_and(|accepted| accepted.id == version.id())
        });
        self.cause = cause;
    }
}
