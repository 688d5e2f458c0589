//! Takes out the versions that `denyDigests` or a signature rule forbids.

use std::time::Duration;

use tokio::time::Instant;

use super::Machine;
use crate::plugins::version::{Denial, Version};

impl Machine {
    pub(super) fn on_denial(&mut self, now: Instant) {
        if let Some(denial) = self.memory.published().and_then(|it| it.denial(&self.denied)) {
            self.start_over(now);
            // The cache would only offer it again. One that lacks signatures may yet get them.
            self.wanted.asks_source = denial.cause == Denial::DENY_DIGESTS;
            self.memory.trouble = Some(denial.failure);
            self.grace_until.get_or_insert(now + GRACE_PERIOD);
        }
    }

    pub(super) fn drop_denied_versions(&mut self) {
        let published = self.memory.versions.iter().position(Version::is_publishable);
        if published.is_none() || self.good_version().is_some() {
            self.grace_until = None;
        }
        let spared = published.filter(|_| self.grace_until.is_some());
        for (place, version) in std::mem::take(&mut self.memory.versions).into_iter().enumerate() {
            match version.denial(&self.denied).filter(|_| Some(place) != spared) {
                Some(denial) => {
                    if Some(place) == published {
                        self.cause = denial.cause;
                    }
                    self.record_denied(&version, &denial);
                }
                None => self.memory.versions.push(version),
            }
        }
    }
}

/// How long a denied version runs on while the wanted version and the fallback are tried.
const GRACE_PERIOD: Duration = Duration::from_secs(5);
