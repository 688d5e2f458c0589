//! Serves `/v1/modules` in chunks, so that listing a large cache takes little memory.

use std::{io, sync::Arc, time::Duration};

use axum::{
    body::Body,
    extract::State,
    http::header,
    response::{IntoResponse, Response},
};
use futures_util::stream;
use larder_cache::Listings;
use larder_fetcher::{Code, Fetcher};
use tokio::sync::{Semaphore, SemaphorePermit, mpsc};

use super::run_blocking;
use crate::http::{
    AppState,
    api_types::{ListedModule, Problem},
};

pub(super) async fn list(State(state): State<Arc<AppState>>) -> Result<Response, Problem> {
    let (listings, permit) = start_listing(&state.fetcher).await?;
    let writer = JsonArrayWriter {
        fetcher: state.fetcher.clone(),
        listings,
        is_open: false,
        _permit: permit,
    };
    let (sender, receiver) = mpsc::channel(1);
    tokio::spawn(writer.send_to(sender));
    // If the writer stops early, the body ends with an error, so that no client takes it for whole.
    let chunks = stream::unfold(Some(receiver), async |receiver| {
        let mut receiver = receiver?;
        Some(match receiver.recv().await {
            Some(Chunk { json, is_last }) => (Ok(json), (!is_last).then_some(receiver)),
            None => (Err(io::Error::other("the list was cut short")), None),
        })
    });
    Ok(([(header::CONTENT_TYPE, "application/json")], Body::from_stream(chunks)).into_response())
}

/// Starts to list the cache. Only a few listings may exist at a time, since each holds an index of
/// the whole cache and uses a blocking thread. Keep the permit for as long as the listing.
pub(super) async fn start_listing(
    fetcher: &Fetcher,
) -> Result<(Listings, SemaphorePermit<'static>), Problem> {
    static LISTINGS: Semaphore = Semaphore::const_new(3);
    let permit =
        LISTINGS.acquire().await.map_err(|error| Problem::new(Code::Unavailable, error))?;
    let store = fetcher.store().clone();
    run_blocking(move || store.listings().map(|listings| (listings, permit))).await
}

struct JsonArrayWriter {
    fetcher: Fetcher,
    listings: Listings,
    /// Whether the opening `[` has been written.
    is_open: bool,
    _permit: SemaphorePermit<'static>,
}

struct Chunk {
    json: Vec<u8>,
    is_last: bool,
}

impl JsonArrayWriter {
    async fn send_to(mut self, sender: mpsc::Sender<Chunk>) {
        loop {
            let next = run_blocking(move || self.next_chunk().map(|chunk| (self, chunk)));
            let Ok((rest, chunk)) = next.await else { return };
            let is_last = chunk.is_last;
            if sender.send_timeout(chunk, STALL_TIMEOUT).await.is_err() || is_last {
                return;
            }
            self = rest;
        }
    }

    /// This blocks.
    fn next_chunk(&mut self) -> serde_json::Result<Chunk> {
        let mut json = Vec::new();
        for listing in self.listings.by_ref() {
            json.push(if std::mem::replace(&mut self.is_open, true) { b',' } else { b'[' });
            serde_json::to_writer(&mut json, &ListedModule::new(&self.fetcher, &listing))?;
            if json.len() >= CHUNK_SIZE {
                return Ok(Chunk { json, is_last: false });
            }
        }
        json.extend(if self.is_open { "]" } else { "[]" }.as_bytes());
        Ok(Chunk { json, is_last: true })
    }
}

const CHUNK_SIZE: usize = 32 << 10;
/// A client that reads nothing for this long loses its listing, which frees the permit.
const STALL_TIMEOUT: Duration = Duration::from_secs(30);
