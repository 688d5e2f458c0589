//! The end of a stream whose control plane has gone, or could not be reached.
//!
//! Envoy must see the stream end, so that it connects again and tells the control plane what it has.
//! First it gets what replaces the versions that it runs, so that a denial or a rollback does not
//! wait for the control plane.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use futures_util::future::OptionFuture;
use tokio::{
    sync::watch,
    time::{Instant, sleep_until},
};
use tonic::{Status, Streaming};

use super::Link;
use crate::envoy::Resources;

pub(super) struct Closing {
    link: Arc<Link>,
    /// `None` if Envoy's side has ended too.
    requests: Option<Streaming<Bytes>>,
    board: watch::Receiver<Resources>,
    /// How the control plane's side has ended.
    end: Result<(), Status>,
    began: Instant,
    has_sent: bool,
}

impl Closing {
    pub(super) fn new(
        link: Arc<Link>,
        board: watch::Receiver<Resources>,
        end: Result<(), Status>,
    ) -> Self {
        let requests = link.requests.lock().take();
        Self { link, requests, board, end, began: Instant::now(), has_sent: false }
    }

    pub(super) async fn next_response(&mut self) -> Result<Option<Bytes>, Status> {
        let deadline = self.began + TIMEOUT;
        while let Some(requests) = &mut self.requests
            && Instant::now() < deadline
        {
            let has_plugins = !self.board.borrow_and_update().is_empty();
            let (until, wake) = {
                let mut exchange = self.link.exchange.lock();
                let response = exchange.last_response(self.began.elapsed() < TIME_TO_REPLACE);
                if response.is_some() {
                    self.has_sent = true;
                    return Ok(response);
                }
                let courier = exchange.courier();
                let until = if courier.has_last_news() || self.has_sent && courier.awaits_answer() {
                    deadline
                } else if self.has_sent || has_plugins && !exchange.has_heard_names() {
                    self.link.opened + SHORTEST_STREAM
                } else {
                    break;
                };
                (until, courier.next_wake())
            };
            tokio::select! {
                request = requests.message() => match request? {
                    Some(request) => drop(self.link.exchange.lock().hear_envoy(request)?),
                    None => break,
                },
                Ok(()) = self.board.changed() => {}
                Some(()) = OptionFuture::from(wake.map(sleep_until)) => {}
                () = sleep_until(until) => break,
            }
        }
        self.end.clone().map(|()| None)
    }
}

/// The time for Envoy to name its filters. A response resets Envoy's back-off, so this also keeps
/// one that Envoy always rejects from causing a storm of connections.
const SHORTEST_STREAM: Duration = Duration::from_secs(1);
/// Envoy's other resources wait for the next stream, so further replacements do too.
const TIME_TO_REPLACE: Duration = Duration::from_secs(3);
const TIMEOUT: Duration = Duration::from_secs(5);
