//! Records when versions began and ended, and which releases were refused, for `larder history`.

use std::time::SystemTime;

use larder_cache::Digest;

use super::Machine;
use crate::{
    model::{Denial, Failure, ModuleSpec, RefusedRelease, Version},
    text::{first_line, short_digest, timestamp},
};

impl Machine {
    /// If the published version has changed, records when the old one ended and the new one began.
    /// `before` is the id of the version that was published before the last event.
    pub(super) fn record_change(&mut self, before: Option<Digest>) {
        let now = self.saved_state.published().map(|version| (version.id(), version.module));
        if now.map(|(id, _)| id) == before {
            return;
        }
        let time = Some(timestamp(SystemTime::now()));
        if let Some(position) = before.and_then(|id| self.saved_state.position_of(id)) {
            let ended = &mut self.saved_state.versions[position];
            let mut rejections = self.saved_state.rejections.iter();
            let automatic = rejections.find(|it| it.harm.is_some() && it.covers(ended));
            let reason = match now {
                _ if ended.record.is_rolled_back => {
                    automatic.map_or("rolled back".into(), |it| it.failure.detail.clone())
                }
                Some((_, module)) if ended.path.is_some() && module == ended.module => {
                    "replaced by other settings".into()
                }
                Some((_, module)) if ended.path.is_some() => {
                    format!("replaced by {}", short_digest(&module.hex()))
                }
                _ => "its module left the cache, or did not fit the proxy".into(),
            };
            (ended.record.ended_at, ended.record.end_reason) = (time.clone(), Some(reason));
        }
        if let Some(position) = now.and_then(|(id, _)| self.saved_state.position_of(id)) {
            let record = &mut self.saved_state.versions[position].record;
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

    /// Records a release that the fetcher refused, which therefore never became a version.
    pub(super) fn record_refused_pull(&mut self, module_spec: &ModuleSpec, failure: &Failure) {
        self.record(RefusedRelease {
            id: None,
            url: failure.url.clone().unwrap_or_else(|| module_spec.request.url()),
            digest: failure.subject,
            config_hash: module_spec.settings.hash(),
            verdict: None,
            published_at: None,
            refused_at: timestamp(SystemTime::now()),
            reason: first_line(&failure.detail),
            is_untrusted: false,
        });
    }

    /// Each retry refuses the same release again, so repeats are merged into one entry.
    fn record(&mut self, release: RefusedRelease) {
        let is_same = |known: &&mut RefusedRelease| match release.id {
            Some(_) => known.id == release.id,
            None => {
                known.digest == release.digest
                    && (known.digest.is_some() || known.reason == release.reason)
            }
        };
        match self.saved_state.refused.iter_mut().find(is_same) {
            Some(known) if release.id.is_some() => {
                (known.verdict, known.reason) = (release.verdict, release.reason);
                known.is_untrusted |= release.is_untrusted;
            }
            Some(_) => {}
            None => {
                self.saved_state.refused.insert(0, release);
                self.saved_state.refused.truncate(MAX_REFUSED);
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
