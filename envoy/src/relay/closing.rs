//! Ends Envoy's stream when the control plane has gone, or could not be reached.
//!
//! Envoy must see the stream end, so that it connects again and tells the control plane what it has.
//! First Envoy gets any replacements for the versions that it runs, so that a denial or a rollback
//! does not wait for the control plane.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use futures_util::future::OptionFuture;
use tokio::{
    sync::watch,
    time::{Instant, sleep_until},
};
use tonic::{Status, Streaming};

use super::stream::RelayedStream;
use crate::xds::Snapshot;

pub(super) struct Closing {
    relayed: Arc<RelayedStream>,
    /// `None` if Envoy's side has ended too.
    requests: Option<Streaming<Bytes>>,
    snapshot: watch::Receiver<Snapshot>,
    /// How the control plane's side has ended. Envoy's stream ends the same way.
    result: Result<(), Status>,
    started_at: Instant,
    has_sent: bool,
}

impl Closing {
    pub(super) fn new(
        relayed: Arc<RelayedStream>,
        snapshot: watch::Receiver<Snapshot>,
        result: Result<(), Status>,
    ) -> Self {
        let requests = relayed.envoy_requests.lock().take();
        Self { relayed, requests, snapshot, result, started_at: Instant::now(), has_sent: false }
    }

    pub(super) async fn next_response(&mut self) -> Result<Option<Bytes>, Status> {
        let deadline = self.started_at + CLOSE_TIMEOUT;
        while let Some(requests) = &mut self.requests
            && Instant::now() < deadline
        {
            let has_plugins = !self.snapshot.borrow_and_update().is_empty();
            let (until, wake) = {
                let mut session = self.relayed.session.lock();
                let response =
                    session.next_urgent_response(self.started_at.elapsed() < REPLACEMENT_TIMEOUT);
                if response.is_some() {
                    self.has_sent = true;
                    return Ok(response);
                }
                let downstream = session.downstream();
                let until = if downstream.has_urgent_response()
                    || self.has_sent && downstream.awaits_answer()
                {
                    deadline
                } else if self.has_sent || has_plugins && !session.has_received_ecds_request() {
                    self.relayed.opened_at + MIN_STREAM_DURATION
                } else {
                    break;
                };
                (until, downstream.next_wake())
            };
            tokio::select! {
                request = requests.message() => match request? {
                    Some(request) => drop(self.relayed.session.lock().on_request(request)?),
                    None => break,
                },
                Ok(()) = self.snapshot.changed() => {}
                Some(()) = OptionFuture::from(wake.map(sleep_until)) => {}
                () = sleep_until(until) => break,
            }
        }
        self.result.clone().map(|()| None)
    }
}

/// Gives Envoy time to subscribe to its filters. Any response resets Envoy's back-off, so this also
/// limits the rate of new connections when Envoy rejects the same response on every stream.
const MIN_STREAM_DURATION: Duration = Duration::from_secs(1);
/// Later replacements are left to the next stream, because Envoy's other resources wait for it.
const REPLACEMENT_TIMEOUT: Duration = Duration::from_secs(3);
const CLOSE_TIMEOUT: Duration = Duration::from_secs(5);
