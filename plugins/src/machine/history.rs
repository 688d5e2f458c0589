//! Records when versions began and ended, and which releases were refused, for `larder history`.

use std::time::SystemTime;

use larder_cache::Digest;

use super::Machine;
use crate::{
    plugins::{
        Choice, Failure,
        memory::RefusedRelease,
        version::{Denial, Version},
    },
    wire::timestamp,
    words::{first_line, short},
};

impl Machine {
    /// `before` is the id of the version that was published before the last event.
    pub(super) fn record_change(&mut self, before: Option<Digest>) {
        let now = self.memory.published().map(|version| (version.id(), version.module));
        if now.map(|(id, _)| id) == before {
            return;
        }
        let time = Some(timestamp(SystemTime::now()));
        if let Some(place) = before.and_then(|id| self.memory.place_of(id)) {
            let ended = &mut self.memory.versions[place];
            let reason = match now {
                _ if ended.record.is_rolled_back => "rolled back".into(),
                Some((_, module)) if ended.path.is_some() && module == ended.module => {
                    "replaced by other settings".into()
                }
                Some((_, module)) if ended.path.is_some() => {
                    format!("replaced by {}", short(&module.hex()))
                }
                _ => "its module left the cache, or did not fit the proxy".into(),
            };
            (ended.record.ended_at, ended.record.end_reason) = (time.clone(), Some(reason));
        }
        if let Some(place) = now.and_then(|(id, _)| self.memory.place_of(id)) {
            let record = &mut self.memory.versions[place].record;
            (record.published_at, record.ended_at, record.end_reason) = (time, None, None);
        }
    }

    pub(super) fn record_refused(&mut self, version: &Version, failure: &Failure) {
        self.record(refused(version, failure));
    }

    pub(super) fn record_denied(&mut self, version: &Version, denial: &Denial) {
        let is_untrusted = denial.cause == Denial::SIGNATURES;
        self.record(RefusedRelease { is_untrusted, ..refused(version, &denial.failure) });
    }

    /// For a release that the fetcher refused, and that so never became a version.
    pub(super) fn record_refused_pull(&mut self, choice: &Choice, failure: &Failure) {
        self.record(RefusedRelease {
            id: None,
            url: choice.request.source.to_string(),
            digest: failure.subject,
            config_hash: choice.settings.hash(),
            verdict: None,
            published_at: None,
            refused_at: timestamp(SystemTime::now()),
            reason: first_line(&failure.detail),
            is_untrusted: false,
        });
    }

    /// Every retry refuses the same release again, which is one entry.
    fn record(&mut self, release: RefusedRelease) {
        let is_same = |known: &&mut RefusedRelease| match release.id {
            Some(_) => known.id == release.id,
            None => {
                known.digest == release.digest
                    && (known.digest.is_some() || known.reason == release.reason)
            }
        };
        match self.memory.refused.iter_mut().find(is_same) {
            Some(known) if release.id.is_some() => {
                (known.verdict, known.reason) = (release.verdict, release.reason);
                known.is_untrusted |= release.is_untrusted;
            }
            Some(_) => {}
            None => {
                self.memory.refused.insert(0, release);
                self.memory.refused.truncate(MAX_REFUSED);
            }
        }
    }
}

fn refused(version: &Version, failure: &Failure) -> RefusedRelease {
    RefusedRelease {
        id: Some(version.id()),
        url: version.url.clone(),
        digest: Some(version.module),
        config_hash: version.settings.hash(),
        verdict: version.verdict,
        published_at: version.record.published_at.clone(),
        refused_at: timestamp(SystemTime::now()),
        reason: first_line(&failure.detail),
        is_untrusted: false,
    }
}

const MAX_REFUSED: usize = 16;
