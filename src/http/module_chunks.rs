//! Reads modules in chunks, which all responses that need one at the same time share.
//!
//! A release makes a whole fleet ask for one module at once. With a buffer each, a thousand clients
//! would need a thousand copies. This is no cache: a chunk is freed once it has been sent.

use std::{
    collections::BTreeMap,
    sync::{Arc, Weak},
};

use axum::body::Bytes;
use larder_cache::{Digest, Store};
use larder_fetcher::Code;
use parking_lot::Mutex;
use tokio::sync::OnceCell;

use super::{api_types::Problem, blocking::run_blocking};

pub(super) const CHUNK_SIZE: u64 = 256 << 10;

/// Returns the chunk at `offset`, which is a multiple of [`CHUNK_SIZE`].
pub(super) async fn read_chunk(
    store: Store,
    (module, size): (Digest, u64),
    offset: u64,
) -> Result<Bytes, Problem> {
    let span = offset..size.min(offset + CHUNK_SIZE);
    let chunk = Chunk::at((module, offset));
    let read = async move || {
        // The allocator keeps freed memory for each thread. So the buffer comes from this one, and not from
        // whichever blocking thread reads.
        let buffer = Vec::with_capacity((span.end - span.start) as usize);
        let bytes = run_blocking(move || store.read_into(&module, span, buffer)).await?;
        bytes.ok_or_else(|| {
            Problem::new(
                Code::Unavailable,
                "reading the cache: the module has just gone; try again",
            )
        })
    };
    chunk.bytes.get_or_try_init(read).await?;
    Ok(Bytes::from_owner(ReadChunk(chunk)))
}

/// A module's digest, and an offset in it. The bytes there are the same in every cache.
type Position = (Digest, u64);

static IN_USE: Mutex<BTreeMap<Position, Weak<Chunk>>> = Mutex::new(BTreeMap::new());

struct Chunk {
    position: Position,
    bytes: OnceCell<Vec<u8>>,
}

impl Chunk {
    fn at(position: Position) -> Arc<Self> {
        let mut in_use = IN_USE.lock();
        in_use.get(&position).and_then(Weak::upgrade).unwrap_or_else(|| {
            let chunk = Arc::new(Self { position, bytes: OnceCell::new() });
            in_use.insert(position, Arc::downgrade(&chunk));
            chunk
        })
    }
}

impl Drop for Chunk {
    fn drop(&mut self) {
        let mut in_use = IN_USE.lock();
        // A new chunk may have taken this position already.
        if in_use.get(&self.position).is_some_and(|chunk| chunk.strong_count() == 0) {
            in_use.remove(&self.position);
        }
    }
}

struct ReadChunk(Arc<Chunk>);

impl AsRef<[u8]> for ReadChunk {
    fn as_ref(&self) -> &[u8] {
        self.0.bytes.get().map_or(&[], Vec::as_slice)
    }
}
