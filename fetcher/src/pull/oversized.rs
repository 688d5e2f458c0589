//! Remembers releases that did not fit in the cache, so that they are downloaded again only once
//! there is room.

use std::num::NonZeroUsize;

use larder_cache::Digest;
use lru::LruCache;
use parking_lot::Mutex;

use super::Pull;
use crate::{error::Error, request::Answer};

/// Maps a digest that identifies a release to the size of its module.
pub(super) struct OversizedModules(Mutex<LruCache<Digest, u64>>);

impl Default for OversizedModules {
    fn default() -> Self {
        Self(Mutex::new(LruCache::sparse(CAPACITY)))
    }
}

impl Pull<'_> {
    /// Runs `download` with a permit, unless an earlier download of `release` gave a size for which
    /// the cache still has no room.
    pub(crate) fn download_if_room(
        &self,
        release: Digest,
        download: impl Future<Output = Result<Answer, Error>>,
    ) -> impl Future<Output = Result<Answer, Error>> {
        let download = self.with_download_permit(download);
        async move {
            let sizes = &self.context.oversized.0;
            let known = sizes.lock().get(&release).copied();
            if let Some(size) = known {
                self.check_room(size).await?;
            }
            let result = download.await;
            match result.as_ref().err().and_then(|error| error.room_needed) {
                Some(size) => sizes.lock().put(release, size),
                None => sizes.lock().pop(&release),
            };
            result
        }
    }

    pub(crate) async fn check_room(&self, size: u64) -> Result<(), Error> {
        let result = self.with_store(move |store| Ok(store.can_make_room(size)?)).await;
        result.map_err(|error| error.with_room_needed(Some(size)))
    }
}

const CAPACITY: NonZeroUsize = NonZeroUsize::new(2048).unwrap();
