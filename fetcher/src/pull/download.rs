//! Streams a response body into a [`BodyConsumer`], and resumes or restarts it after a failure.

use std::io::{self, Read};

use bytes::{Buf, Bytes};
use larder_cache::{Digest, Hasher};
use reqwest::{
    StatusCode,
    header::{CONTENT_RANGE, HeaderMap, RANGE, TRANSFER_ENCODING},
};
use tokio::{sync::mpsc, task::JoinHandle};

use super::Pull;
use crate::{
    error::{Code, Error},
    net::{HttpReply, RetryBudget, with_header},
    request::Event,
    unpack::{BodyConsumer, is_html},
};

/// A blob or a file that can be requested again, whole or from an offset.
pub(crate) trait Downloadable {
    /// Requests the body. `range` is empty or holds a `Range` header, which the server may ignore.
    fn open(&mut self, range: HeaderMap) -> impl Future<Output = Result<HttpReply, Error>> + Send;
}

/// The digest and size that a descriptor gives for a body.
#[derive(Clone, Copy, Default)]
pub(crate) struct ExpectedBody {
    pub(crate) digest: Option<Digest>,
    pub(crate) size: Option<u64>,
}

pub(crate) async fn download<C: BodyConsumer>(
    pull: &Pull<'_>,
    resource: &mut impl Downloadable,
    expected: ExpectedBody,
    consumer: C,
    mut retries: RetryBudget,
) -> Result<C::Output, Error> {
    consumer.check_size(expected.size.unwrap_or(0))?;
    let mut download = Download { pull, expected, consumer, transfer: None, furthest: 0 };
    let mut furthest_at_reset = 0;
    loop {
        let Err(error) = download.attempt(resource).await else {
            return download.finish().await;
        };
        // Real progress resets the retries, so that a download over a flaky link still finishes.
        if download.furthest >= furthest_at_reset + PROGRESS_TO_RESET_RETRIES {
            furthest_at_reset = download.furthest;
            retries.reset();
        }
        if let Err(error) = retries.pause(error).await {
            download.discard().await;
            return Err(error);
        }
    }
}

struct Download<'a, C: BodyConsumer> {
    pull: &'a Pull<'a>,
    expected: ExpectedBody,
    consumer: C,
    transfer: Option<Transfer<C>>,
    /// The most bytes that any attempt has reached.
    furthest: u64,
}

impl<C: BodyConsumer> Download<'_, C> {
    async fn attempt(&mut self, resource: &mut impl Downloadable) -> Result<(), Error> {
        let range = match self.received() {
            0 => HeaderMap::new(),
            received => with_header(HeaderMap::new(), RANGE, &format!("bytes={received}-")),
        };
        let mut reply = resource.open(range).await?;
        let span = BodyRange::of(&reply, self.expected)
            .filter(|span| span.start == 0 || span.start == self.received());
        if span.is_none_or(|span| span.start == 0) {
            self.discard().await;
        }
        let Some(span) = span else {
            return Err(Error::temporary(format!(
                "{} answered {} without the bytes asked for",
                reply.host(),
                reply.status()
            )));
        };
        self.consumer.check_size(span.total.unwrap_or(0))?;

        let transfer = self.transfer.get_or_insert_with(|| {
            self.pull.notify(Event::Downloading { size: span.total.or(self.expected.size) });
            Transfer::start(self.consumer.clone())
        });
        while let Some(chunk) = reply.chunk().await? {
            // After a restart, bytes that were already received once do not count as progress.
            let reached = transfer.received + chunk.len() as u64;
            if reached / PROGRESS_STEP > self.furthest / PROGRESS_STEP {
                self.pull.stall_deadline.extend();
            }
            self.furthest = self.furthest.max(reached);
            self.pull.notify(Event::Received { bytes: chunk.len() as u64 });
            transfer.push(chunk, self.expected).await?;
            self.consumer.check_size(transfer.received)?;
        }
        match span.total {
            Some(total) if transfer.received < total => Err(Error::temporary(format!(
                "the download ended after {} of {total} bytes",
                transfer.received
            ))),
            _ => Ok(()),
        }
    }

    /// A wrong digest explains whatever else is wrong, so it is reported first.
    async fn finish(self) -> Result<C::Output, Error> {
        let Transfer { task, hasher, looks_like_html, .. } =
            self.transfer.unwrap_or_else(|| Transfer::start(self.consumer));
        let output = task.finish().await;
        let actual = hasher.finish();
        // A layer that is the bare module may have been compressed on the way.
        let proven = |digest| {
            actual == digest || output.as_ref().is_ok_and(|output| C::proves(output, digest))
        };
        match self.expected.digest {
            Some(digest) if !proven(digest) => {
                tokio::task::spawn_blocking(|| drop(output)).await?;
                let what =
                    if looks_like_html { "an HTML page, perhaps a login page," } else { "bytes" };
                Err(mismatch(format!("the server sent {what} with the digest {actual} instead")))
            }
            _ => output,
        }
    }

    async fn discard(&mut self) {
        if let Some(transfer) = self.transfer.take() {
            let output = transfer.task.finish().await;
            let _ = tokio::task::spawn_blocking(|| drop(output)).await;
        }
    }

    fn received(&self) -> u64 {
        self.transfer.as_ref().map_or(0, |transfer| transfer.received)
    }
}

/// Which part of the body a reply carries.
#[derive(Clone, Copy)]
struct BodyRange {
    start: u64,
    total: Option<u64>,
}

impl BodyRange {
    fn of(reply: &HttpReply, expected: ExpectedBody) -> Option<Self> {
        match reply.status() {
            StatusCode::PARTIAL_CONTENT => {
                let (range, total) =
                    reply.header(CONTENT_RANGE)?.strip_prefix("bytes")?.split_once('/')?;
                let start = range.split_once('-')?.0.trim_matches([' ', '=']).parse().ok()?;
                Some(Self { start, total: total.parse().ok() })
            }
            status if status.is_success() => {
                // A body that ends with its connection can be cut without a sign.
                let unframed = expected.size.filter(|_| reply.header(TRANSFER_ENCODING).is_none());
                Some(Self { start: 0, total: reply.content_length().or(unframed) })
            }
            _ => None,
        }
    }
}

/// The state of a body that is partly received.
struct Transfer<C: BodyConsumer> {
    task: ConsumerTask<C>,
    hasher: Hasher,
    received: u64,
    looks_like_html: bool,
}

impl<C: BodyConsumer> Transfer<C> {
    fn start(consumer: C) -> Self {
        let (chunks, receiver) = mpsc::channel(2);
        let task = tokio::task::spawn_blocking(move || {
            consumer.read(&mut ChunkReader { receiver, rest: Bytes::new() })
        });
        Self {
            task: ConsumerTask::Running { chunks, task },
            hasher: Hasher::default(),
            received: 0,
            looks_like_html: false,
        }
    }

    async fn push(&mut self, chunk: Bytes, expected: ExpectedBody) -> Result<(), Error> {
        self.looks_like_html |= self.received == 0 && is_html(&chunk);
        self.received += chunk.len() as u64;
        // Some tools write a size that is a little off, and the digest still proves the bytes.
        if let Some(size) =
            expected.size.filter(|size| self.received / 2 > size.saturating_add(1 << 20))
        {
            return Err(mismatch(format!(
                "the server sent far more than the {size} bytes of the descriptor"
            )));
        }
        if expected.digest.is_some() {
            self.hasher.update(&chunk);
        }
        if let ConsumerTask::Running { chunks, task } = &mut self.task
            && chunks.send(chunk).await.is_err()
        {
            self.task = ConsumerTask::Done(Box::new(
                task.await.unwrap_or_else(|failed| Err(failed.into())),
            ));
        }
        // `InvalidModule` waits for the end of the body, since a wrong digest would be the real
        // cause.
        match &self.task {
            ConsumerTask::Done(result) => match &**result {
                Err(error) if expected.digest.is_none() || error.code() != Code::InvalidModule => {
                    Err(error.clone())
                }
                _ => Ok(()),
            },
            ConsumerTask::Running { .. } => Ok(()),
        }
    }
}

enum ConsumerTask<C: BodyConsumer> {
    Running { chunks: mpsc::Sender<Bytes>, task: JoinHandle<Result<C::Output, Error>> },
    Done(Box<Result<C::Output, Error>>),
}

impl<C: BodyConsumer> ConsumerTask<C> {
    async fn finish(self) -> Result<C::Output, Error> {
        match self {
            Self::Running { chunks, task } => {
                drop(chunks);
                task.await?
            }
            Self::Done(result) => *result,
        }
    }
}

struct ChunkReader {
    receiver: mpsc::Receiver<Bytes>,
    rest: Bytes,
}

impl Read for ChunkReader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.rest.is_empty() {
            match self.receiver.blocking_recv() {
                Some(chunk) => self.rest = chunk,
                None => return Ok(0),
            }
        }
        let count = buffer.len().min(self.rest.len());
        self.rest.copy_to_slice(&mut buffer[..count]);
        Ok(count)
    }
}

fn mismatch(detail: String) -> Error {
    Error::new(Code::ChecksumMismatch, detail)
        .with_note("push the image again, or check any proxy in between")
}

/// This many new bytes count as progress. A trickle must not keep callers from a stale copy.
const PROGRESS_STEP: u64 = 128;
const PROGRESS_TO_RESET_RETRIES: u64 = 1 << 20;
