//! Takes out the versions that `denyDigests` or a signature rule forbids.

use std::time::Duration;

use tokio::time::Instant;

use super::Machine;
use crate::model::{Denial, Version};

impl Machine {
    /// If the published version is now denied, records the error and starts looking for a
    /// replacement.
    pub(super) fn on_denial(&mut self, now: Instant) {
        if let Some(denial) = self.saved_state.published().and_then(|it| it.denial(&self.denied)) {
            self.restart_attempts(now);
            // The cache would offer a denied digest again, so ask the source. A module that only
            // lacks signatures may still get them.
            self.wanted_schedule.asks_source = denial.cause == Denial::DENY_DIGESTS;
            self.saved_state.last_error = Some(denial.failure);
            self.grace_until.get_or_insert(now + GRACE_PERIOD);
        }
    }

    /// Removes the denied versions from the saved ones. The published version stays during the
    /// grace period, if nothing can replace it.
    pub(super) fn drop_denied_versions(&mut self) {
        let published = self.saved_state.versions.iter().position(Version::is_publishable);
        if published.is_none() || self.good_version().is_some() {
            self.grace_until = None;
        }
        let spared = published.filter(|_| self.grace_until.is_some());
        for (position, version) in
            std::mem::take(&mut self.saved_state.versions).into_iter().enumerate()
        {
            match version.denial(&self.denied).filter(|_| Some(position) != spared) {
                Some(denial) => {
                    if Some(position) == published {
                        self.cause = denial.cause;
                    }
                    self.record_denied(&version, &denial);
                }
                None => self.saved_state.versions.push(version),
            }
        }
    }
}

/// How long a denied version runs on while the wanted version and the fallback are tried.
const GRACE_PERIOD: Duration = Duration::from_secs(5);
