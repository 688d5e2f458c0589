//! Relays ADS between Envoy and its control plane. Only ECDS is looked into.
//!
//! Each direction is a stream that its receiver pulls, so either has back-pressure and neither
//! waits for the other. They meet in an [`Exchange`].

mod client;
mod exchange;
mod push;
mod upstream;

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use futures_util::{
    Stream, StreamExt, TryFutureExt,
    future::{BoxFuture, OptionFuture},
    stream::{self, FuturesUnordered},
};
use parking_lot::Mutex;
use tokio::{
    sync::{Notify, watch},
    time::{Instant, Interval, interval_at, sleep_until},
};
use tonic::{Status, Streaming};

pub(crate) use self::upstream::Relay;
use self::{
    exchange::{Exchange, Progress},
    upstream::Call,
};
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
        let link = Arc::new(Link {
            exchange: Mutex::new(Exchange::new(variant, plugins.clone(), self.clone())),
            end: Mutex::default(),
            wake_upward: Notify::new(),
            wake_downward: Notify::new(),
        });
        let (metadata, _, requests) = request.into_parts();
        let upward = stream::unfold((link.clone(), requests), async |(link, mut requests)| {
            let next = link.next_request(&mut requests).await;
            match next {
                Ok(Some(request)) => return Some((request, (link, requests))),
                end => *link.end.lock() = Some(end.map(drop)),
            }
            link.wake_downward.notify_one();
            None
        });
        let call = self.call(variant, metadata, upward).map_ok(|call| {
            let downward = Downward {
                link,
                call,
                board: plugins.board().subscribe(),
                plugins,
                awaited: FuturesUnordered::new(),
                sweep: interval_at(Instant::now() + UNCLAIMED, UNCLAIMED),
            };
            stream::try_unfold(downward, async |mut downward| {
                Ok(downward.next_response().await?.map(|response| (response, downward)))
            })
        });
        call.try_flatten_stream()
    }
}

impl Link {
    async fn next_request(&self, requests: &mut Streaming<Bytes>) -> Result<Option<Bytes>, Status> {
        loop {
            if let Some(request) = self.exchange.lock().next_request() {
                return Ok(Some(request));
            }
            tokio::select! {
                request = requests.message() => {
                    let Some(request) = request? else { return Ok(None) };
                    if self.exchange.lock().hear_envoy(request)? {
                        self.wake_downward.notify_one();
                    }
                }
                () = self.wake_upward.notified() => {}
            }
        }
    }
}

struct Downward {
    link: Arc<Link>,
    call: Call,
    plugins: Arc<Plugins>,
    board: watch::Receiver<Resources>,
    awaited: FuturesUnordered<BoxFuture<'static, Progress>>,
    sweep: Interval,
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
                response = self.call.message() => {
                    let Some(response) = response? else { return Ok(None) };
                    if fields::last(&response, TYPE_URL).map_err(undecodable)? != EXTENSION_CONFIG.as_bytes() {
                        return Ok(Some(response));
                    }
                    let (rest, awaited) = self.link.exchange.lock().hear_control_plane(response)?;
                    self.awaited.extend(awaited);
                    if rest.is_some() {
                        return Ok(rest);
                    }
                }
                Some(progress) = self.awaited.next() => self.link.exchange.lock().hear_plugin(progress),
                () = self.link.wake_downward.notified() => {}
                Ok(()) = self.board.changed() => {}
                Some(()) = OptionFuture::from(wake.map(sleep_until)) => {}
                _ = self.sweep.tick() => self.plugins.forget_unclaimed(UNCLAIMED),
            }
        }
    }
}

/// Only while a stream is up, since Envoy runs on through a control plane's outage.
const UNCLAIMED: Duration = Duration::from_secs(300);
