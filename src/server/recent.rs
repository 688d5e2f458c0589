//! Spares a much-asked query its parsing and printing, and lets requests that wait side by side
//! share one look at the cache.

use std::{
    num::NonZeroUsize,
    sync::{Arc, OnceLock},
    time::Instant,
};

use bytes::Bytes;
use larder_fetcher::{Answer, Error, Fetcher, Outcome, Request};
use lru::LruCache;
use parking_lot::Mutex;

use super::query;
use crate::wire::{Lookup, Problem};

pub(super) struct Recent(Mutex<LruCache<String, Arc<Question>>>);

pub(super) struct Question {
    pub(super) request: Request,
    /// With the time at which the look that found it began.
    last_hit: Mutex<Option<(Instant, Arc<Reply>)>>,
}

pub(super) struct Reply {
    pub(super) answer: Answer,
    json: OnceLock<Bytes>,
}

impl Recent {
    pub(super) fn new() -> Self {
        Self(Mutex::new(LruCache::sparse(KEPT)))
    }

    pub(super) fn parse(&self, query: &str) -> Result<Arc<Question>, Problem> {
        if let Some(known) = self.0.lock().get(query) {
            return Ok(known.clone());
        }
        let question =
            Arc::new(Question { request: query::parse(query)?, last_hit: Mutex::default() });
        if query.len() <= MAX_KEPT_LENGTH {
            self.0.lock().put(query.to_owned(), question.clone());
        }
        Ok(question)
    }
}

impl Question {
    /// A look that began after this call is as fresh as one of its own. No older one is used.
    pub(super) async fn ask(&self, fetcher: &Fetcher) -> Result<Arc<Reply>, Error> {
        let arrived = Instant::now();
        tokio::task::yield_now().await;
        let last = match self.last_hit.lock().clone() {
            Some((began, reply)) if began > arrived => return Ok(reply),
            last => last.map(|(_, reply)| reply),
        };
        let began = Instant::now();
        let answer = fetcher.fetch(&self.request).await?;
        let reply = last
            .filter(|last| last.answer == answer)
            .unwrap_or_else(|| Arc::new(Reply { answer, json: OnceLock::new() }));
        if reply.answer.outcome == Outcome::Hit {
            *self.last_hit.lock() = Some((began, reply.clone()));
        }
        Ok(reply)
    }

    pub(super) fn json(&self, reply: &Reply) -> serde_json::Result<Bytes> {
        if let Some(json) = reply.json.get() {
            return Ok(json.clone());
        }
        let json = serde_json::to_vec(&Lookup::new(&self.request.source, &reply.answer))?;
        Ok(reply.json.get_or_init(|| json.into()).clone())
    }
}

const KEPT: NonZeroUsize = NonZeroUsize::new(128).unwrap();
const MAX_KEPT_LENGTH: usize = 1024;

#[cfg(test)]
mod tests {
    use std::pin::pin;

    use futures_util::FutureExt;
    use larder_cache::{Limits, Store};
    use larder_fetcher::{Code, Options, Policy};

    use super::*;

    #[tokio::test]
    async fn a_look_serves_those_who_came_before_it_and_no_one_after() {
        let dir = tempfile::tempdir().unwrap();
        let file = dir.path().join("plugin.wasm");
        std::fs::write(&file, b"\0asm\x01\0\0\0").unwrap();
        let store = Store::open(dir.path().join("cache"), Limits::default()).unwrap();
        let fetcher = Fetcher::new(store.clone(), Options::default());
        let mut request = Request::new(format!("file://{}", file.display()).parse().unwrap());
        let module = fetcher.fetch(&request).await.unwrap().module.digest;
        request.policy = Some(Policy::Never);
        let question = Question { request, last_hit: Mutex::default() };

        let mut earlier = pin!(question.ask(&fetcher));
        assert!(earlier.as_mut().now_or_never().is_none());
        question.ask(&fetcher).await.unwrap();
        store.remove(&module).unwrap();

        let later = question.ask(&fetcher).await;
        assert_eq!(later.err().map(|error| error.code()), Some(Code::NotCached));
        assert_eq!(earlier.await.unwrap().answer.module.digest, module);
    }
}
