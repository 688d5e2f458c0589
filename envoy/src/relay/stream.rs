//! Relays ADS between Envoy and its control plane. Only ECDS is looked into.
//!
//! Each direction is a stream that its receiver pulls, so either has back-pressure and neither
//! waits for the other. They meet in an [`Exchange`].

mod client;
mod closing;
mod exchange;
mod pursuit;
mod push;
mod upstream;

use std::{sync::Arc, task::Poll, time::Duration};

use bytes::Bytes;
use futures_util::{
    FutureExt, Stream, StreamExt,
    future::{OptionFuture, poll_fn},
    stream::{self, SelectAll},
};
use parking_lot::Mutex;
use tokio::{
    sync::{Notify, watch},
    task::yield_now,
    time::{Instant, sleep_until},
};
use tonic::{Status, Streaming};

pub(crate) use self::upstream::Relay;
use self::{closing::Closing, exchange::Exchange, pursuit::ProgressStream, upstream::Call};
use super::{
    protocol::{TYPE_URL, Variant},
    undecodable,
};
use crate::{
    envoy::{Resources, fields, messages::EXTENSION_CONFIG},
    plugins::Plugins,
};

/// What became of an ECDS resource. The names are Istio's.
#[derive(Clone, Copy)]
pub(crate) enum Conversion {
    Success,
    NoRemoteLoad,
    FetchFailure,
    UnmarshalFailure,
}

impl Conversion {
    pub(crate) const ALL: [Self; 4] =
        [Self::Success, Self::NoRemoteLoad, Self::FetchFailure, Self::UnmarshalFailure];

    pub(crate) fn as_str(self) -> &'static str {
        match self {
            Self::Success => "success",
            Self::NoRemoteLoad => "no_remote_load",
            Self::FetchFailure => "fetch_failure",
            Self::UnmarshalFailure => "unmarshal_failure",
        }
    }
}

/// What the two directions share.
struct Link {
    exchange: Mutex<Exchange>,
    /// `None` once Envoy's side has ended, or [`Closing`] has taken them.
    requests: Mutex<Option<Streaming<Bytes>>>,
    opened: Instant,
    /// How Envoy's side has ended.
    end: Mutex<Option<Result<(), Status>>>,
    wake_upward: Notify,
    wake_downward: Notify,
}

impl Relay {
    /// The responses for one stream from Envoy. Dropping them closes the upstream's too.
    pub(super) fn open(
        self: Arc<Self>,
        variant: Variant,
        request: tonic::Request<Streaming<Bytes>>,
        plugins: Arc<Plugins>,
    ) -> impl Stream<Item = Result<Bytes, Status>> + Send {
        let (metadata, _, requests) = request.into_parts();
        let link = Arc::new(Link {
            exchange: Mutex::new(Exchange::new(variant, plugins.clone(), self.clone())),
            requests: Mutex::new(Some(requests)),
            opened: Instant::now(),
            end: Mutex::default(),
            wake_upward: Notify::new(),
            wake_downward: Notify::new(),
        });
        let upward = stream::unfold(link.clone(), async |link| {
            match link.next_request().await {
                Ok(Some(request)) => return Some((request, link)),
                end => *link.end.lock() = Some(end.map(drop)),
            }
            link.requests.lock().take();
            link.wake_downward.notify_one();
            None
        });
        let responses = self.call(variant, metadata, upward).map(move |call| {
            let board = plugins.board().subscribe();
            let state = match call {
                Ok(call) => {
                    let (awaited, sweep_at) = (SelectAll::new(), Instant::now() + SWEEP_INTERVAL);
                    State::Open(Downward { link, call, plugins, board, awaited, sweep_at })
                }
                Err(status) => State::Closing(Box::new(Closing::new(link, board, Err(status)))),
            };
            stream::try_unfold(state, State::next_response)
        });
        responses.flatten_stream()
    }
}

impl Link {
    async fn next_request(&self) -> Result<Option<Bytes>, Status> {
        loop {
            if let Some(request) = self.exchange.lock().next_request() {
                return Ok(Some(request));
            }
            let from_envoy = poll_fn(|context| match &mut *self.requests.lock() {
                Some(requests) => requests.poll_next_unpin(context),
                None => Poll::Ready(None),
            });
            tokio::select! {
                request = from_envoy => {
                    let Some(request) = request.transpose()? else { return Ok(None) };
                    if self.exchange.lock().hear_envoy(request)? {
                        self.wake_downward.notify_one();
                    }
                }
                () = self.wake_upward.notified() => {}
            }
        }
    }
}

enum State {
    Open(Downward),
    Closing(Box<Closing>),
}

impl State {
    async fn next_response(self) -> Result<Option<(Bytes, Self)>, Status> {
        let mut closing = match self {
            Self::Open(mut downward) => match downward.next_response().await {
                Ok(Some(response)) => return Ok(Some((response, Self::Open(downward)))),
                end => downward.close(end.map(drop)),
            },
            Self::Closing(closing) => closing,
        };
        Ok(closing.next_response().await?.map(|response| (response, Self::Closing(closing))))
    }
}

struct Downward {
    link: Arc<Link>,
    call: Call,
    plugins: Arc<Plugins>,
    board: watch::Receiver<Resources>,
    awaited: SelectAll<ProgressStream>,
    /// When to forget the plugins that no stream uses. That happens only while a stream is up, since
    /// Envoy runs on through a control plane's outage.
    sweep_at: Instant,
}

impl Downward {
    async fn next_response(&mut self) -> Result<Option<Bytes>, Status> {
        loop {
            if let Some(end) = self.link.end.lock().take() {
                return end.map(|()| None);
            }
            self.board.mark_unchanged();
            let (response, wake) = {
                let mut exchange = self.link.exchange.lock();
                (exchange.next_response()?, exchange.next_wake())
            };
            self.link.wake_upward.notify_one();
            if response.is_some() {
                return Ok(response);
            }
            tokio::select! {
                // Progress comes first, so that a stream of pushes cannot keep it waiting.
                biased;
                Some(progress) = self.awaited.next() => self.link.exchange.lock().hear_plugin(progress),
                () = sleep_until(self.sweep_at) => {
                    self.sweep_at = Instant::now() + SWEEP_INTERVAL;
                    self.plugins.forget_unclaimed(self.link.opened);
                }
                response = self.call.message() => {
                    let Some(response) = response? else { return Ok(None) };
                    if fields::last(&response, TYPE_URL).map_err(undecodable)? != EXTENSION_CONFIG.as_bytes() {
                        return Ok(Some(response));
                    }
                    // Thousands of pushes may be buffered, and other streams share the thread.
                    yield_now().await;
                    let (rest, awaited) = self.link.exchange.lock().hear_control_plane(response)?;
                    self.awaited.extend(awaited);
                    if rest.is_some() {
                        return Ok(rest);
                    }
                }
                () = self.link.wake_downward.notified() => {}
                Ok(()) = self.board.changed() => {}
                Some(()) = OptionFuture::from(wake.map(sleep_until)) => {}
            }
        }
    }

    /// Also closes the connection to the control plane.
    fn close(self, end: Result<(), Status>) -> Box<Closing> {
        Box::new(Closing::new(self.link, self.board, end))
    }
}

const SWEEP_INTERVAL: Duration = Duration::from_secs(5);
