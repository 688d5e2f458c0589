//! `/v1/modules`, sent piece by piece, so that a large cache takes little memory.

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

use super::blocking;
use crate::http::{
    AppState,
    api_types::{Listed, Problem},
};

pub(super) async fn list(State(state): State<Arc<AppState>>) -> Result<Response, Problem> {
    let (listings, permit) = start_listing(&state.fetcher).await?;
    let array = Array { fetcher: state.fetcher.clone(), listings, is_open: false, _permit: permit };
    let (sender, receiver) = mpsc::channel(1);
    tokio::spawn(array.send_to(sender));
    // An array that is cut short must not end like a whole body.
    let pieces = stream::unfold(Some(receiver), async |receiver| {
        let mut receiver = receiver?;
        Some(match receiver.recv().await {
            Some(Piece { json, is_last }) => (Ok(json), (!is_last).then_some(receiver)),
            None => (Err(io::Error::other("the list was cut short")), None),
        })
    });
    Ok(([(header::CONTENT_TYPE, "application/json")], Body::from_stream(pieces)).into_response())
}

/// Only a few listings exist at a time, since each has an index of the whole cache, and uses one of
/// the blocking threads that hits need. Keep the permit for as long as the listing.
pub(super) async fn start_listing(
    fetcher: &Fetcher,
) -> Result<(Listings, SemaphorePermit<'static>), Problem> {
    static LISTINGS: Semaphore = Semaphore::const_new(3);
    let permit =
        LISTINGS.acquire().await.map_err(|error| Problem::new(Code::Unavailable, error))?;
    let store = fetcher.store().clone();
    blocking(move || store.listings().map(|listings| (listings, permit))).await
}

struct Array {
    fetcher: Fetcher,
    listings: Listings,
    is_open: bool,
    _permit: SemaphorePermit<'static>,
}

struct Piece {
    json: Vec<u8>,
    is_last: bool,
}

impl Array {
    async fn send_to(mut self, sender: mpsc::Sender<Piece>) {
        loop {
            let next = blocking(move || self.next_piece().map(|piece| (self, piece)));
            let Ok((rest, piece)) = next.await else { return };
            let is_last = piece.is_last;
            if sender.send_timeout(piece, STALL_TIMEOUT).await.is_err() || is_last {
                return;
            }
            self = rest;
        }
    }

    /// This blocks.
    fn next_piece(&mut self) -> serde_json::Result<Piece> {
        let mut json = Vec::new();
        for listing in self.listings.by_ref() {
            json.push(if std::mem::replace(&mut self.is_open, true) { b',' } else { b'[' });
            serde_json::to_writer(&mut json, &Listed::new(&self.fetcher, &listing))?;
            if json.len() >= PIECE {
                return Ok(Piece { json, is_last: false });
            }
        }
        json.extend(if self.is_open { "]" } else { "[]" }.as_bytes());
        Ok(Piece { json, is_last: true })
    }
}

const PIECE: usize = 32 << 10;
/// A client that takes nothing for so long gives up its permit. Idle connections get as long.
const STALL_TIMEOUT: Duration = Duration::from_secs(30);
