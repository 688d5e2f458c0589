//! Tells Envoy which share of its requests to log, through a layer of its runtime (RTDS).
//!
//! Logging a request costs Envoy a good part of what proxying it does. So the share is zero unless a
//! plugin needs samples, and then it falls as traffic rises. The layer expires unless it is sent
//! again, so a sidecar that has stopped costs Envoy nothing.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use futures_util::{Stream, stream};
use prost::Message;
use prost_types::{Struct, Value, value::Kind};
use tokio::{
    sync::watch,
    time::{Instant, sleep},
};
use tonic::{Status, Streaming};

use super::Reports;
use crate::{
    proto::fields::MessageEditor,
    setup::{RUNTIME_LAYER, SAMPLE_KEY},
    xds::{
        Snapshot,
        protocol::{
            NONCE, RESOURCES, TYPE_URL, VERSION, Variant, WRAPPER_NAME, WRAPPER_RESOURCE,
            WRAPPER_TTL,
        },
        response::wrapper_entry,
    },
};

impl Reports {
    /// Returns the responses for one Envoy. Its requests only acknowledge them.
    pub(crate) fn serve_sampling(
        self: Arc<Self>,
        requests: Streaming<Bytes>,
        snapshot: watch::Receiver<Snapshot>,
    ) -> impl Stream<Item = Result<Bytes, Status>> + Send + use<> {
        let state = (self, requests, snapshot, None::<(u32, Instant)>);
        stream::try_unfold(state, async |mut state| {
            loop {
                let (reports, requests, snapshot, sent) = &mut state;
                let wanted = wanted_rate(&snapshot.borrow_and_update());
                let share = share_for(wanted, reports.request_rate());
                let is_due = |(last, at): (u32, Instant)| {
                    last != share || share > 0 && at.elapsed() >= TTL / 3
                };
                if sent.is_none_or(is_due) {
                    *sent = Some((share, Instant::now()));
                    return Ok(Some((response(share), state)));
                }
                tokio::select! {
                    request = requests.message() => if request?.is_none() { return Ok(None) },
                    Ok(()) = snapshot.changed() => {}
                    () = sleep(CHECK_INTERVAL), if share > 0 => {}
                }
            }
        })
    }
}

/// How many entries a second the plugins need.
fn wanted_rate(snapshot: &Snapshot) -> f64 {
    let rates = snapshot.values().map(|publication| match &publication.routing {
        routing if routing.canary.is_some() => RATE_FOR_CANARY,
        routing if routing.reloads.is_some() => RATE_FOR_SKIPS,
        _ => 0.0,
    });
    rates.fold(0.0, f64::max)
}

/// The share in millionths. It changes by halving, so that steady traffic causes no updates.
fn share_for(wanted_rate: f64, request_rate: f64) -> u32 {
    let halvings = (request_rate / wanted_rate).log2().ceil().clamp(0.0, 19.0);
    if wanted_rate > 0.0 { 1_000_000 >> halvings as u32 } else { 0 }
}

fn response(share: u32) -> Bytes {
    let message = MessageEditor::default;
    let fields = [(SAMPLE_KEY.to_owned(), Value { kind: Some(Kind::NumberValue(share.into())) })];
    let layer = Struct { fields: fields.into() }.encode_to_vec();
    let runtime = message().with(1, RUNTIME_LAYER).with(2, layer).finish();
    let ttl = prost_types::Duration::try_from(TTL).unwrap_or_default();
    let wrapper = message()
        .with(WRAPPER_RESOURCE, message().with(1, RUNTIME_TYPE).with(2, runtime).finish())
        .with(WRAPPER_NAME, RUNTIME_LAYER)
        .with(WRAPPER_TTL, ttl.encode_to_vec());
    let version = share.to_string();
    let response = message()
        .with(VERSION, &version)
        .with(RESOURCES, wrapper_entry(Variant::Sotw, wrapper.finish()))
        .with(TYPE_URL, RUNTIME_TYPE)
        .with(NONCE, &version);
    response.finish().into()
}

const RUNTIME_TYPE: &str = "type.googleapis.com/envoy.service.runtime.v3.Runtime";
const RATE_FOR_CANARY: f64 = 1000.0;
/// After a crash, every request on that worker skips the plugin, so few samples find it.
const RATE_FOR_SKIPS: f64 = 50.0;
const TTL: Duration = Duration::from_secs(6);
const CHECK_INTERVAL: Duration = Duration::from_millis(250);

#[cfg(test)]
mod tests {
    #[test]
    fn the_share_keeps_the_entries_at_or_below_the_wanted_rate() {
        let shares = [
            (0.0, 0.0),
            (0.0, 9e3),
            (1e3, 0.0),
            (1e3, 1e3),
            (1e3, 1001.0),
            (1e3, 3e4),
            (50.0, 1e99),
        ]
        .map(|(wanted, requests)| super::share_for(wanted, requests));
        assert_eq!(shares, [0, 0, 1_000_000, 1_000_000, 500_000, 31_250, 1]);
    }
}
