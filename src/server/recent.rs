//! Remembers how recent queries parse and how their answers print, which is much of a hit's cost.
//! The answer itself is always looked up afresh.

use std::{num::NonZeroUsize, sync::Arc};

use bytes::Bytes;
use larder_fetcher::{Answer, Request};
use lru::LruCache;
use parking_lot::Mutex;

use super::query;
use crate::wire::{Lookup, Problem};

pub(super) struct Recent(Mutex<LruCache<String, Arc<Question>>>);

pub(super) struct Question {
    pub(super) request: Request,
    printed: Mutex<Option<(Answer, Bytes)>>,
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
            Arc::new(Question { request: query::parse(query)?, printed: Mutex::default() });
        if query.len() <= MAX_KEPT_LENGTH {
            self.0.lock().put(query.to_owned(), question.clone());
        }
        Ok(question)
    }
}

impl Question {
    pub(super) fn json(&self, answer: Answer) -> serde_json::Result<Bytes> {
        let mut printed = self.printed.lock();
        if let Some((_, json)) = printed.as_ref().filter(|(last, _)| *last == answer) {
            return Ok(json.clone());
        }
        let json = Bytes::from(serde_json::to_vec(&Lookup::new(&self.request.source, &answer))?);
        *printed = Some((answer, json.clone()));
        Ok(json)
    }
}

const KEPT: NonZeroUsize = NonZeroUsize::new(128).unwrap();
const MAX_KEPT_LENGTH: usize = 1024;
