//! Decides, for a plugin that follows a tag, what to pull and what to record. It does no I/O.
//!
//! Every replica pulls the release that the record names. Only the leader goes on to the tag, and
//! only once it has that release, so that the tag's release is compared with it even by a replica
//! that has just started.

use larder_cache::Digest;
use larder_fetcher::Source;
use larder_plugins::{ReleaseState, State, Status};

use super::Finding;
use crate::resource::{Record, RecordedRelease, StayOn, Tag};

#[derive(Clone, Default, PartialEq)]
pub(super) enum Wanted {
    #[default]
    Nothing,
    Release(RecordedRelease),
    Tag,
}

#[derive(Clone, Default)]
pub(super) struct Follower {
    pub(super) wanted: Wanted,
    /// The served module, once the pipeline has published it with the present settings.
    published: Option<Digest>,
    /// The recorded modules that cannot be pulled, each with whether it is denied.
    unusable: Vec<(Digest, bool)>,
    /// The version of the rules under which those were denied.
    rules_version: u64,
}

impl Follower {
    /// Call this when the plugin's settings have changed.
    pub(super) fn start_over(&mut self) {
        *self = Self::default();
    }

    /// A release that was denied gets another chance when the rules have been reloaded.
    pub(super) fn note_rules(&mut self, version: u64) {
        if std::mem::replace(&mut self.rules_version, version) != version {
            self.unusable.retain(|(_, is_denied)| !is_denied);
        }
    }

    /// Learns from the status of what was last wanted, and chooses what is wanted now. `tag` is
    /// `None` while something keeps the tag from being followed.
    pub(super) fn advance(
        &mut self,
        record: &Record,
        tag: Option<&Tag>,
        status: Option<&Status>,
        is_leader: bool,
    ) {
        if let Some(status) = status.filter(|status| status.has_tried_all) {
            self.observe(record, tag, status);
        }
        let Some(served) = record.served() else {
            return self.wanted = tag.map_or(Wanted::Nothing, |_| Wanted::Tag);
        };
        if !is_leader {
            self.unusable.clear();
            return self.wanted = Wanted::Release(served.clone());
        }
        let chosen = match tag.map_or(Some(StayOn::Served), |tag| tag.stay_on) {
            Some(StayOn::Release(digest)) => record.find(digest),
            Some(StayOn::Served) => Some(served),
            None => None,
        };
        let is_usable =
            |it: &&RecordedRelease| self.unusable.iter().all(|(module, _)| *module != it.module);
        let newest_usable = record.served_and_older().iter().find(is_usable);
        // A hold on a denied release moves to an older one. It still keeps the tag from being followed.
        let stays_on_record = chosen.is_some() || self.published != Some(served.module);
        self.wanted = match (chosen.filter(|it| !self.is_denied(it.module)), newest_usable) {
            (Some(chosen), _) => Wanted::Release(chosen.clone()),
            (None, Some(release)) if stays_on_record => Wanted::Release(release.clone()),
            _ if tag.is_none() => Wanted::Release(served.clone()),
            _ => Wanted::Tag,
        };
    }

    /// The release that the leader should record as served, if the record says something else.
    pub(super) fn release_to_record(
        &self,
        record: &Record,
        status: &Status,
        is_private: bool,
    ) -> Option<RecordedRelease> {
        let module = published(status).filter(|_| status.has_tried_all)?;
        let (served, known) = (record.served().map(|it| it.module), record.find(module));
        let is_served_denied =
            served.is_some_and(|it| self.is_denied(it) || is_refused(status, it));
        let release = match (&self.wanted, known) {
            (Wanted::Nothing, _) => return None,
            // An older release that only stands in for a lost one is not worth a pull by every proxy.
            (Wanted::Release(wanted), _) => {
                let stands_in = !is_served_denied
                    && self.unusable.iter().any(|(it, _)| Some(*it) == served)
                    && self.published == served;
                Some(wanted.clone()).filter(|it| it.module == module && !stands_in)?
            }
            (Wanted::Tag, Some(known)) if status.state != State::Ready => {
                Some(known.clone()).filter(|_| is_served_denied || served == Some(module))?
            }
            (Wanted::Tag, _) => {
                let url = status.published_url.as_deref()?;
                let image = status
                    .index_digest
                    .or(status.manifest_digest)
                    .filter(|_| !url.contains("@sha256:"));
                let url = image.map_or(url.into(), |image| format!("{url}@{image}"));
                RecordedRelease { module, url, private: is_private }
            }
        };
        (!record.serves(&release)).then_some(release)
    }

    fn observe(&mut self, record: &Record, tag: Option<&Tag>, status: &Status) {
        let served = record.served().map(|release| release.module);
        match &self.wanted {
            Wanted::Release(release)
                if published(status) == Some(release.module) && !status.is_refused =>
            {
                let is_first_usable = Some(release.module) == served
                    || self.unusable.iter().any(|(it, _)| Some(*it) == served);
                self.published = served.filter(|_| is_first_usable);
            }
            Wanted::Release(release) => {
                // A source that was edited must be followed even if the old one never answers again.
                let is_old_source = tag.is_some_and(|tag| !is_from(release, &tag.source));
                if (Finding::of_status(status).is_definite || is_old_source)
                    && self.unusable.iter().all(|(it, _)| *it != release.module)
                {
                    self.unusable
                        .push((release.module, status.code.as_deref() == Some("untrusted_module")));
                }
            }
            Wanted::Tag if published(status) == served => {
                self.published = served;
                self.unusable.retain(|(module, is_denied)| *is_denied && Some(*module) != served);
            }
            // This replica may never have pulled the older releases, so it must go back to the record.
            Wanted::Tag if status.state != State::Ready => {
                if let Some(served) =
                    served.filter(|it| is_refused(status, *it) && !self.is_denied(*it))
                {
                    self.unusable.push((served, true));
                    self.published = None;
                }
            }
            Wanted::Tag | Wanted::Nothing => {}
        }
    }

    fn is_denied(&self, module: Digest) -> bool {
        self.unusable.contains(&(module, true))
    }
}

/// Whether the release is in the source's repository, or at its URL on a web server.
fn is_from(release: &RecordedRelease, source: &Source) -> bool {
    match source.repository() {
        Some(repository) => {
            release.url.parse::<Source>().is_ok_and(|it| it.repository() == Some(repository))
        }
        None => release.url == source.to_string(),
    }
}

fn published(status: &Status) -> Option<Digest> {
    status.sha256.as_ref()?.parse().ok()
}

/// Whether a version that had been published was taken out by `denyDigests` or a signature rule.
fn is_refused(status: &Status, module: Digest) -> bool {
    let mut refused = status
        .releases
        .iter()
        .filter(|it| it.state == ReleaseState::Refused && it.published_at.is_some());
    refused.any(|release| release.sha256 == Some(module.hex()))
}

#[cfg(test)]
mod tests;
