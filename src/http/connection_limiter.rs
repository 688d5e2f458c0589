//! Bounds a listener's connections, so that those who keep it waiting make way for others.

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

/// Ends its connections when dropped.
#[derive(Default)]
pub(super) struct ConnectionLimiter {
    tasks: JoinSet<()>,
    taken: HashMap<Id, (AbortHandle, Activity)>,
}

impl ConnectionLimiter {
    pub(super) fn take(
        &mut self,
        activity: Activity,
        connection: impl Future<Output = ()> + Send + 'static,
    ) {
        let task = self.tasks.spawn(connection);
        self.taken.insert(task.id(), (task, activity));
    }

    /// Waits until a seat is free, or has been freed from the client that has idled longest.
    pub(super) async fn make_room(&mut self) {
        while self.count() >= SEATS {
            let idlers = self.taken.iter().map(|(id, (_, activity))| (activity.idle(), *id));
            match idlers.max_by_key(|(idle, _)| *idle).filter(|(idle, _)| *idle >= GRACE) {
                Some((_, id)) => self.taken.remove(&id).into_iter().for_each(|it| it.0.abort()),
                None => sleep(Duration::from_millis(5)).await,
            }
        }
    }

    pub(super) fn close_abandoned(&mut self) {
        self.count();
        let abandoned = self.taken.values().filter(|(_, activity)| activity.idle() >= TIMEOUT);
        abandoned.for_each(|(task, _)| task.abort());
    }

    fn count(&mut self) -> usize {
        while let Some(ended) = self.tasks.try_join_next_with_id() {
            self.taken.remove(&ended.map_or_else(|error| error.id(), |(id, ())| id));
        }
        self.taken.len()
    }
}

/// Since when a connection has waited for its client, or `None` while the client waits for us.
/// Sending part of a request is no progress.
#[derive(Clone)]
pub(super) struct Activity(Arc<Mutex<Option<Instant>>>);

impl Activity {
    pub(super) fn new() -> Self {
        Self(Arc::new(Mutex::new(Some(Instant::now()))))
    }

    pub(super) fn begin_work(&self) {
        *self.0.lock() = None;
    }

    pub(super) fn end_work(&self) {
        *self.0.lock() = Some(Instant::now());
    }

    pub(super) fn watch<S>(&self, stream: S) -> Watched<S> {
        Watched { stream, activity: self.clone() }
    }

    fn idle(&self) -> Duration {
        self.0.lock().map_or(Duration::ZERO, |since| since.elapsed())
    }

    fn note(&self, written: &Poll<io::Result<usize>>) {
        if let (Poll::Ready(_), Some(since)) = (written, &mut *self.0.lock()) {
            *since = Instant::now();
        }
    }
}

/// A stream whose client is not idle while it takes bytes.
pub(super) struct Watched<S> {
    stream: S,
    activity: Activity,
}

impl<S: AsyncRead + Unpin> AsyncRead for Watched<S> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_read(context, buffer)
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for Watched<S> {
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
        pieces: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let written = Pin::new(&mut self.stream).poll_write_vectored(context, pieces);
        self.activity.note(&written);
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

const SEATS: usize = 512;
/// With the 128 callers who may start a pull, these two leave 64 seats that no source can hold up.
pub(super) const MAX_JOINED_LOOKUPS: u16 = 256;
pub(super) const MAX_REFRESHES: usize = 64;
/// Time to send a request, so that a burst of clients do not push each other out.
const GRACE: Duration = Duration::from_millis(500);
const TIMEOUT: Duration = Duration::from_secs(30);

#[cfg(test)]
mod tests {
    use tokio::{io::AsyncWriteExt, time::timeout};

    use super::*;

    fn occupy(seats: &mut ConnectionLimiter) -> Activity {
        let activity = Activity::new();
        seats.take(activity.clone(), std::future::pending());
        activity
    }

    fn is_seated(seats: &mut ConnectionLimiter, activity: &Activity) -> bool {
        seats.count();
        seats.taken.values().any(|(_, seated)| Arc::ptr_eq(&seated.0, &activity.0))
    }

    #[tokio::test(start_paused = true)]
    async fn a_client_that_waits_or_reads_is_never_abandoned() {
        let mut seats = ConnectionLimiter::default();
        let clients = [(); 3].map(|()| occupy(&mut seats));
        clients[0].begin_work();
        sleep(TIMEOUT / 2).await;
        clients[1].watch(tokio::io::sink()).write_all(b"more").await.unwrap();
        sleep(TIMEOUT / 2).await;
        seats.close_abandoned();
        sleep(GRACE).await;
        assert_eq!(clients.map(|client| is_seated(&mut seats, &client)), [true, true, false]);
    }

    #[tokio::test(start_paused = true)]
    async fn room_is_made_only_at_the_cost_of_the_longest_idler() {
        let mut seats = ConnectionLimiter::default();
        let clients: Vec<_> = (0..SEATS).map(|_| occupy(&mut seats)).collect();
        clients.iter().for_each(Activity::begin_work);
        assert!(timeout(TIMEOUT, seats.make_room()).await.is_err());
        clients[7].end_work();
        assert!(timeout(GRACE / 2, seats.make_room()).await.is_err());
        clients[3].end_work();
        sleep(GRACE).await;
        seats.make_room().await;
        assert_eq!([7, 3].map(|index| is_seated(&mut seats, &clients[index])), [false, true]);
    }
}
