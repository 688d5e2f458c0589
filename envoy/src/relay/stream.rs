//! The I/O of one relayed stream: requests from Envoy to the control plane, and responses back.
//!
//! Each direction is a stream that its receiver pulls, so both have back-pressure and neither waits
//! for the other. They share a [`RelaySession`].

use std::{sync::Arc, task::Poll, time::Duration};

use bytes::Bytes;
use futures_util::{
    FutureExt, Stream, StreamExt,
    future::{OptionFuture, poll_fn},
    stream::{self, SelectAll},
};
use larder_plugins::Plugins;
use parking_lot::Mutex;
use tokio::{
    sync::{Notify, watch},
    task::yield_now,
    time::{Instant, sleep_until},
};
use tonic::{Status, Streaming};

use super::{
    Relay, closing::Closing, connection::UpstreamCall, relayed_plugin::ProgressStream,
    session::RelaySession,
};
use crate::{
    proto::{fields, messages::EXTENSION_CONFIG},
    xds::{
        Snapshot, SnapshotSender,
        grpc::undecodable,
        protocol::{TYPE_URL, Variant},
    },
};

impl Relay {
    /// Returns the responses for one stream from Envoy. Dropping them also closes the stream to the
    /// control plane.
    pub(crate) fn serve(
        self: Arc<Self>,
        variant: Variant,
        request: tonic::Request<Streaming<Bytes>>,
        plugins: Arc<Plugins>,
        snapshot: SnapshotSender,
    ) -> impl Stream<Item = Result<Bytes, Status>> + Send {
        let (metadata, _, requests) = request.into_parts();
        let session = RelaySession::new(variant, plugins.clone(), &snapshot, self.clone());
        let relayed = Arc::new(RelayedStream {
            session: Mutex::new(session),
            envoy_requests: Mutex::new(Some(requests)),
            opened_at: Instant::now(),
            envoy_result: Mutex::default(),
            wake_requests: Notify::new(),
            wake_responses: Notify::new(),
        });
        let upstream_requests = stream::unfold(relayed.clone(), async |relayed| {
            match relayed.next_request().await {
                Ok(Some(request)) => return Some((request, relayed)),
                end => *relayed.envoy_result.lock() = Some(end.map(drop)),
            }
            relayed.envoy_requests.lock().take();
            relayed.wake_responses.notify_one();
            None
        });
        let responses = self.call(variant, metadata, upstream_requests).map(move |call| {
            let snapshot = snapshot.subscribe();
            let phase = match call {
                Ok(call) => {
                    let (progress, sweep_at) = (SelectAll::new(), Instant::now() + SWEEP_INTERVAL);
                    let connected =
                        Connected { relayed, call, plugins, snapshot, progress, sweep_at };
                    Phase::Connected(connected)
                }
                Err(status) => {
                    Phase::Closing(Box::new(Closing::new(relayed, snapshot, Err(status))))
                }
            };
            stream::try_unfold(phase, Phase::next_response)
        });
        responses.flatten_stream()
    }
}

/// What the two directions share.
pub(super) struct RelayedStream {
    pub(super) session: Mutex<RelaySession>,
    /// `None` once Envoy has ended its side, or [`Closing`] has taken over reading.
    pub(super) envoy_requests: Mutex<Option<Streaming<Bytes>>>,
    pub(super) opened_at: Instant,
    /// How Envoy's side has ended, once it has.
    envoy_result: Mutex<Option<Result<(), Status>>>,
    wake_requests: Notify,
    wake_responses: Notify,
}

impl RelayedStream {
    /// Reads Envoy's requests until the session has a request for the control plane.
    async fn next_request(&self) -> Result<Option<Bytes>, Status> {
        loop {
            if let Some(request) = self.session.lock().next_request() {
                return Ok(Some(request));
            }
            let from_envoy = poll_fn(|context| match &mut *self.envoy_requests.lock() {
                Some(requests) => requests.poll_next_unpin(context),
                None => Poll::Ready(None),
            });
            tokio::select! {
                request = from_envoy => {
                    let Some(request) = request.transpose()? else { return Ok(None) };
                    if self.session.lock().on_request(request)? {
                        self.wake_responses.notify_one();
                    }
                }
                () = self.wake_requests.notified() => {}
            }
        }
    }
}

/// The source of Envoy's responses.
enum Phase {
    Connected(Connected),
    Closing(Box<Closing>),
}

impl Phase {
    async fn next_response(self) -> Result<Option<(Bytes, Self)>, Status> {
        let mut closing = match self {
            Self::Connected(mut connected) => match connected.next_response().await {
                Ok(Some(response)) => return Ok(Some((response, Self::Connected(connected)))),
                end => connected.close(end.map(drop)),
            },
            Self::Closing(closing) => closing,
        };
        Ok(closing.next_response().await?.map(|response| (response, Self::Closing(closing))))
    }
}

/// Produces Envoy's responses while the stream to the control plane is open.
struct Connected {
    relayed: Arc<RelayedStream>,
    call: UpstreamCall,
    plugins: Arc<Plugins>,
    snapshot: watch::Receiver<Snapshot>,
    /// The progress of the plugins whose specs are being applied.
    progress: SelectAll<ProgressStream>,
    /// When to forget the plugins that no stream uses. That happens only while the control plane is
    /// connected, since Envoy keeps running its plugins through an outage.
    sweep_at: Instant,
}

impl Connected {
    async fn next_response(&mut self) -> Result<Option<Bytes>, Status> {
        loop {
            if let Some(result) = self.relayed.envoy_result.lock().take() {
                return result.map(|()| None);
            }
            self.snapshot.mark_unchanged();
            let (response, wake) = {
                let mut session = self.relayed.session.lock();
                (session.next_response()?, session.next_wake())
            };
            self.relayed.wake_requests.notify_one();
            if response.is_some() {
                return Ok(response);
            }
            tokio::select! {
                // Progress comes first, so that a flood of pushes cannot starve it.
                biased;
                Some(step) = self.progress.next() => self.relayed.session.lock().on_progress(step),
                () = sleep_until(self.sweep_at) => {
                    self.sweep_at = Instant::now() + SWEEP_INTERVAL;
                    self.plugins.forget_unused(self.relayed.opened_at);
                }
                response = self.call.next_response() => {
                    let Some(response) = response? else { return Ok(None) };
                    let type_url = fields::last(&response, TYPE_URL).map_err(undecodable)?;
                    if type_url != EXTENSION_CONFIG.as_bytes() {
                        return Ok(Some(response));
                    }
                    // Thousands of pushes may be buffered, and other streams share the thread.
                    yield_now().await;
                    let (forwarded, progress) = self.relayed.session.lock().on_push(response)?;
                    self.progress.extend(progress);
                    if forwarded.is_some() {
                        return Ok(forwarded);
                    }
                }
                () = self.relayed.wake_responses.notified() => {}
                Ok(()) = self.snapshot.changed() => {}
                Some(()) = OptionFuture::from(wake.map(sleep_until)) => {}
            }
        }
    }

    /// Drops the connection to the control plane, and starts to close Envoy's stream.
    fn close(self, result: Result<(), Status>) -> Box<Closing> {
        Box::new(Closing::new(self.relayed, self.snapshot, result))
    }
}

const SWEEP_INTERVAL: Duration = Duration::from_secs(5);
