//! What follows from the end of an attempt.

use larder_fetcher::Policy;
use tokio::time::Instant;

use super::{Found, Machine, Role};
use crate::plugins::memory::{Failure, Version};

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
            found
                .version
                .ban(&self.denied)
                .map(|ban| ban.failure)
                .or(objection)
                .map_or(Ok(found), Err)
        });

        let (track, choice) = match role {
            Role::Wanted => (&mut self.wanted, Some(&declaration.wanted)),
            Role::Fallback => (&mut self.fallback, declaration.fallback.as_ref()),
        };
        // A rollback is the user's wish, and no reason to ask more often while something runs.
        let is_rolled_back = rejection.as_ref().is_some_and(|rejection| rejection.is_rollback);
        if !is_stale && (result.is_ok() || is_rolled_back && !self.memory.versions.is_empty()) {
            let polls = choice.is_some_and(|choice| choice.policy() == Policy::Always);
            track.succeed(now, polls.then_some(declaration.refresh_interval), self.random.f64());
        } else {
            track.asks_source |=
                is_rolled_back || result.as_ref().is_err_and(|failure| failure.is_verdict);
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
        let versions = &mut self.memory.versions;
        versions.retain(|known| known.id() != version.id() && known.ban(&self.denied).is_none());
        versions.insert(0, version);
        self.drop_spare_versions();
        self.cause = cause;
    }

    /// Keeps the running and the previous one, and the two that would take their places after a NACK.
    pub(super) fn drop_spare_versions(&mut self) {
        let accepted = self.memory.place_of_accepted().unwrap_or(0);
        let mut places = 0..;
        self.memory.versions.retain(|_| {
            places
                .next()
                .is_some_and(|place| place < 2 || (accepted..accepted + 2).contains(&place))
        });
    }
}
