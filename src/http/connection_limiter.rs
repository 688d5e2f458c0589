//! Limits how many connections a listener has open, and closes idle ones to make room for new ones.

use std::{
    collections::HashMap,
    io::{self, IoSlice},
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use parking_lot::Mutex;
use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    task::{AbortHandle, Id, JoinSet},
    time::{Instant, sleep},
};

/// Owns the tasks of a listener's connections, and aborts them when dropped.
#[derive(Default)]
pub(super) struct ConnectionLimiter {
    tasks: JoinSet<()>,
    connections: HashMap<Id, (AbortHandle, Activity)>,
}

impl ConnectionLimiter {
    pub(super) fn spawn(
        &mut self,
        activity: Activity,
        connection: impl Future<Output = ()> + Send + 'static,
    ) {
        let task = self.tasks.spawn(connection);
        self.connections.insert(task.id(), (task, activity));
    }

    /// Waits until another connection may be opened. At the limit, this closes the connection that
    /// has been idle longest.
    pub(super) async fn make_room(&mut self) {
        while self.count() >= MAX_CONNECTIONS {
            let idle_times =
                self.connections.iter().map(|(id, (_, activity))| (activity.idle_time(), *id));
            match idle_times
                .max_by_key(|(idle_time, _)| *idle_time)
                .filter(|(idle_time, _)| *idle_time >= GRACE_PERIOD)
            {
                Some((_, id)) => {
                    self.connections.remove(&id).into_iter().for_each(|(task, _)| task.abort())
                }
                None => sleep(Duration::from_millis(5)).await,
            }
        }
    }

    pub(super) fn close_idle(&mut self) {
        self.count();
        let timed_out =
            self.connections.values().filter(|(_, activity)| activity.idle_time() >= IDLE_TIMEOUT);
        timed_out.for_each(|(task, _)| task.abort());
    }

    /// Forgets the connections that have ended, and counts the rest.
    fn count(&mut self) -> usize {
        while let Some(ended) = self.tasks.try_join_next_with_id() {
            self.connections.remove(&ended.map_or_else(|error| error.id(), |(id, ())| id));
        }
        self.connections.len()
    }
}

/// The time since which a connection has been idle, or `None` while its request is being handled. A
/// client that has sent only part of a request still counts as idle.
#[derive(Clone)]
pub(super) struct Activity(Arc<Mutex<Option<Instant>>>);

impl Activity {
    pub(super) fn new() -> Self {
        Self(Arc::new(Mutex::new(Some(Instant::now()))))
    }

    pub(super) fn begin_request(&self) {
        *self.0.lock() = None;
    }

    pub(super) fn end_request(&self) {
        *self.0.lock() = Some(Instant::now());
    }

    pub(super) fn track<S>(&self, stream: S) -> TrackedStream<S> {
        TrackedStream { stream, activity: self.clone() }
    }

    fn idle_time(&self) -> Duration {
        self.0.lock().map_or(Duration::ZERO, |since| since.elapsed())
    }

    fn on_write(&self, written: &Poll<io::Result<usize>>) {
        if let (Poll::Ready(_), Some(since)) = (written, &mut *self.0.lock()) {
            *since = Instant::now();
        }
    }
}

/// A stream that resets its connection's idle time whenever the client takes bytes.
pub(super) struct TrackedStream<S> {
    stream: S,
    activity: Activity,
}

impl<S: AsyncRead + Unpin> AsyncRead for TrackedStream<S> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_read(context, buffer)
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for TrackedStream<S> {
    fn poll_write(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(context, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffers: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let written = Pin::new(&mut self.stream).poll_write_vectored(context, buffers);
        self.activity.on_write(&written);
        written
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}

const MAX_CONNECTIONS: usize = 512;
/// How many lookups may wait for a pull that another one started. Together with the refreshes and
/// the 128 lookups that may start a pull, this leaves 64 connections that no slow source can tie
/// up.
pub(super) const MAX_JOINED_LOOKUPS: u16 = 256;
pub(super) const MAX_REFRESHES: usize = 64;
/// A new client gets this long to send its request, so that clients in a burst do not push each
/// other out.
const GRACE_PERIOD: Duration = Duration::from_millis(500);
const IDLE_TIMEOUT: Duration = Duration::from_secs(30);

#[cfg(test)]
mod tests {
    use tokio::{io::AsyncWriteExt, time::timeout};

    use super::*;

    fn connect(limiter: &mut ConnectionLimiter) -> Activity {
        let activity = Activity::new();
        limiter.spawn(activity.clone(), std::future::pending());
        activity
    }

    fn is_open(limiter: &mut ConnectionLimiter, activity: &Activity) -> bool {
        limiter.count();
        limiter.connections.values().any(|(_, open)| Arc::ptr_eq(&open.0, &activity.0))
    }

    #[tokio::test(start_paused = true)]
    async fn a_client_that_waits_for_an_answer_or_reads_one_never_times_out() {
        let mut limiter = ConnectionLimiter::default();
        let clients = [(); 3].map(|()| connect(&mut limiter));
        clients[0].begin_request();
        sleep(IDLE_TIMEOUT / 2).await;
        clients[1].track(tokio::io::sink()).write_all(b"more").await.unwrap();
        sleep(IDLE_TIMEOUT / 2).await;
        limiter.close_idle();
        sleep(GRACE_PERIOD).await;
        assert_eq!(clients.map(|client| is_open(&mut limiter, &client)), [true, true, false]);
    }

    #[tokio::test(start_paused = true)]
    async fn only_the_connection_that_has_been_idle_longest_is_closed_to_make_room() {
        let mut limiter = ConnectionLimiter::default();
        let clients: Vec<_> = (0..MAX_CONNECTIONS).map(|_| connect(&mut limiter)).collect();
        clients.iter().for_each(Activity::begin_request);
        assert!(timeout(IDLE_TIMEOUT, limiter.make_room()).await.is_err());
        clients[7].end_request();
        assert!(timeout(GRACE_PERIOD / 2, limiter.make_room()).await.is_err());
        clients[3].end_request();
        sleep(GRACE_PERIOD).await;
        limiter.make_room().await;
        assert_eq!([7, 3].map(|index| is_open(&mut limiter, &clients[index])), [false, true]);
    }
}
