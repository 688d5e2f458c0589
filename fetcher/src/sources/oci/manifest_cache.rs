//! Asks by HEAD whether a manifest is still what the last GET gave, since Docker Hub counts every
//! GET of a manifest as a pull.
//!
//! HEAD can only confirm the last answer. Any other result leads to a GET.

use std::time::{Duration, SystemTime};

use larder_cache::Digest;
use lru::LruCache;
use parking_lot::Mutex;
use reqwest::header::{CONTENT_LENGTH, HeaderName};
use url::Url;

use super::{RegistrySession, registry::accepting_manifests};
use crate::{
    error::{Code, Error},
    net::HttpReply,
};

/// The last answer to a GET of each manifest, whether or not its release was then refused.
pub(super) struct ManifestCache(Mutex<Entries>);

struct Entries {
    by_key: LruCache<ManifestKey, LastGet>,
    bytes: usize,
}

/// The URL of a repository at one server, and a tag or a digest.
type ManifestKey = (Url, String);

#[derive(Clone)]
pub(super) struct LastGet {
    /// The manifest, or the error which said that there is none.
    pub(super) answer: Result<String, Error>,
    pub(super) at: SystemTime,
}

impl RegistrySession<'_> {
    /// The manifest with that tag or digest. For a digest, `expected` is that digest.
    pub(super) async fn manifest_at(
        &mut self,
        selector: &str,
        expected: Option<Digest>,
    ) -> Result<String, Error> {
        self.current_manifest(selector, expected).await.answer
    }

    pub(super) async fn current_manifest(
        &mut self,
        selector: &str,
        expected: Option<Digest>,
    ) -> LastGet {
        let (cache, path) = (&self.pull.state.oci.manifests, format!("manifests/{selector}"));
        let key = (self.base.clone(), selector.to_owned());
        if let Some(last) = cache.get(&key)
            && self.is_unchanged(&path, &last, expected.is_some()).await
        {
            return last;
        }
        let last =
            LastGet { at: SystemTime::now(), answer: self.get_manifest(&path, expected).await };
        if last.answer.as_ref().err().is_none_or(|error| error.code() == Code::NotFound) {
            cache.put(key, last.clone());
        }
        last
    }

    /// Remembers a GET from the cache's record, unless this process has made a later one.
    pub(super) fn restore_last_get(&self, selector: &str, recorded: LastGet) {
        let (cache, key) =
            (&self.pull.state.oci.manifests, (self.base.clone(), selector.to_owned()));
        if is_recent(recorded.at) && cache.get(&key).is_none_or(|last| last.at < recorded.at) {
            cache.put(key, recorded);
        }
    }

    async fn is_unchanged(&mut self, path: &str, last: &LastGet, is_by_digest: bool) -> bool {
        let text = match &last.answer {
            Ok(_) if is_by_digest && self.sees_repository => return true,
            _ if !is_by_digest && !is_recent(last.at) => return false,
            Ok(text) => text,
            // Some registries answer every HEAD with 404.
            Err(_) if !self.head_works => return false,
            Err(_) => {
                let result = self.head(path, accepting_manifests()).await;
                return result.is_err_and(|error| error.code() == Code::NotFound);
            }
        };
        let result = self.head(path, accepting_manifests()).await;
        let is_confirmed = result.is_ok_and(|reply| describes(&reply, text));
        if is_confirmed {
            (self.sees_repository, self.head_works) = (true, true);
            self.pull.stall_deadline.extend();
        }
        is_confirmed
    }
}

/// Whether HEAD may still confirm a GET that was made at that time. Some registries go on answering
/// HEAD with an old digest, which only a GET reveals.
pub(super) fn is_recent(get: SystemTime) -> bool {
    get.elapsed().is_ok_and(|age| age < GET_INTERVAL)
}

fn describes(reply: &HttpReply, manifest: &str) -> bool {
    let digest = reply.header(HeaderName::from_static("docker-content-digest"));
    let length = reply.header(CONTENT_LENGTH).and_then(|length| length.parse::<usize>().ok());
    reply.status() == 200
        && digest.and_then(|digest| digest.parse().ok()) == Some(Digest::of(manifest))
        // Some registries give the length of the empty response to HEAD.
        && length.is_none_or(|length| length == 0 || length == manifest.len())
}

impl Default for ManifestCache {
    fn default() -> Self {
        Self(Mutex::new(Entries { by_key: LruCache::unbounded(), bytes: 0 }))
    }
}

impl ManifestCache {
    fn get(&self, key: &ManifestKey) -> Option<LastGet> {
        self.0.lock().by_key.get(key).cloned()
    }

    fn put(&self, key: ManifestKey, last: LastGet) {
        let size = |last: &LastGet| ENTRY_OVERHEAD + last.answer.as_ref().map_or(0, String::len);
        let mut entries = self.0.lock();
        entries.bytes += size(&last);
        let replaced = entries.by_key.put(key, last);
        entries.bytes -= replaced.as_ref().map_or(0, size);
        while entries.bytes > MAX_BYTES
            && let Some((_, oldest)) = entries.by_key.pop_lru()
        {
            entries.bytes -= size(&oldest);
        }
    }
}

const GET_INTERVAL: Duration = Duration::from_secs(3600);
/// Large enough for the largest manifest.
const MAX_BYTES: usize = 5 << 20;
/// Roughly the size of a key and an error.
const ENTRY_OVERHEAD: usize = 1024;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_oldest_manifests_make_room() {
        let cache = ManifestCache::default();
        let key = |tag: usize| ("https://r.example/v2/a/".parse().unwrap(), tag.to_string());
        for tag in [0, 1, 2, 3, 4, 5, 5, 5] {
            let answer = Ok("x".repeat(1 << 20));
            cache.put(key(tag), LastGet { answer, at: SystemTime::now() });
        }
        let kept: Vec<_> = (0..6).filter(|tag| cache.get(&key(*tag)).is_some()).collect();
        assert_eq!(kept, [2, 3, 4, 5]);
    }
}
