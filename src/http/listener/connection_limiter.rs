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
pub(super) struct ConnectionLimiter {
    limit: usize,
    tasks: JoinSet<()>,
    connections: HashMap<Id, (AbortHandle, Activity)>,
}

impl ConnectionLimiter {
    pub(super) fn new(limit: usize) -> Self {
        Self { limit, tasks: JoinSet::new(), connections: HashMap::new() }
    }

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
        while self.count() >= self.limit {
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

/// How long a connection has been idle. A client that has sent only part of a request still counts
/// as idle.
#[derive(Clone)]
pub(super) struct Activity(Arc<Mutex<ActivityState>>);

struct ActivityState {
    idle_since: Instant,
    is_handling_request: bool,
    /// Whether the last request lacked a valid login. Such requests do not count as activity, or a
    /// client with no login could keep every connection for itself.
    was_unauthorized: bool,
}

impl Activity {
    pub(super) fn new() -> Self {
        let idle_since = Instant::now();
        let state =
            ActivityState { idle_since, is_handling_request: false, was_unauthorized: true };
        Self(Arc::new(Mutex::new(state)))
    }

    pub(super) fn begin_request(&self) {
        self.0.lock().is_handling_request = true;
    }

    pub(super) fn end_request(&self, was_unauthorized: bool) {
        let mut state = self.0.lock();
        (state.is_handling_request, state.was_unauthorized) = (false, was_unauthorized);
        state.note_progress();
    }

    pub(super) fn track<S>(&self, stream: S) -> TrackedStream<S> {
        TrackedStream { stream, activity: self.clone() }
    }

    fn idle_time(&self) -> Duration {
        let state = self.0.lock();
        if state.is_handling_request { Duration::ZERO } else { state.idle_since.elapsed() }
    }

    fn on_write(&self, written: &Poll<io::Result<usize>>) {
        if written.is_ready() {
            self.0.lock().note_progress();
        }
    }
}

impl ActivityState {
    fn note_progress(&mut self) {
        if !self.was_unauthorized {
            self.idle_since = Instant::now();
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
    async fn only_a_client_that_is_idle_or_lacks_a_login_times_out() {
        let mut limiter = ConnectionLimiter::new(8);
        let clients = [(); 4].map(|()| connect(&mut limiter));
        clients[0].begin_request();
        clients[1].end_request(false);
        sleep(IDLE_TIMEOUT / 2).await;
        clients[1].track(tokio::io::sink()).write_all(b"more").await.unwrap();
        clients[3].begin_request();
        clients[3].end_request(true);
        clients[3].track(tokio::io::sink()).write_all(b"401").await.unwrap();
        sleep(IDLE_TIMEOUT / 2).await;
        limiter.close_idle();
        sleep(GRACE_PERIOD).await;
        assert_eq!(
            clients.map(|client| is_open(&mut limiter, &client)),
            [true, true, false, false]
        );
    }

    #[tokio::test(start_paused = true)]
    async fn only_the_connection_that_has_been_idle_longest_is_closed_to_make_room() {
        let mut limiter = ConnectionLimiter::new(8);
        let clients: Vec<_> = (0..8).map(|_| connect(&mut limiter)).collect();
        clients.iter().for_each(Activity::begin_request);
        assert!(timeout(IDLE_TIMEOUT, limiter.make_room()).await.is_err());
        clients[7].end_request(false);
        assert!(timeout(GRACE_PERIOD / 2, limiter.make_room()).await.is_err());
        clients[3].end_request(false);
        sleep(GRACE_PERIOD).await;
        limiter.make_room().await;
        assert_eq!([7, 3].map(|index| is_open(&mut limiter, &clients[index])), [false, true]);
    }
}
