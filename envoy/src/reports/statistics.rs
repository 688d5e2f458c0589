//! Reads Envoy's statistics, which name the plugins that it has restarted after a crash.
//!
//! Envoy sends them only when every worker has handed over its part. So a stream that goes silent,
//! and ends a while later, comes from an Envoy that its watchdog has killed for a hung worker.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use larder_plugins::{Hang, ReportingEnvoy, text::printable};
use prost::{DecodeError, Message};
use tokio::time::Instant;
use tonic::{Status, Streaming};

use super::Reports;
use crate::{proto::fields, xds::grpc::undecodable};

impl Reports {
    pub(crate) async fn read_statistics(
        self: Arc<Self>,
        mut messages: Streaming<Bytes>,
    ) -> Result<(), Status> {
        // Only the first message names the node.
        let Some(mut message) = messages.message().await? else { return Ok(()) };
        let stream = OpenStream::new(&self, node_id(&message).map_err(undecodable)?);
        loop {
            let (flush, now) = (Flush::decode(&message).map_err(undecodable)?, Instant::now());
            // The first flush counts what happened before this stream began. That may be the crashes of
            // a version which the sidecar rolled back before it was restarted.
            if stream.on_flush(flush.requests, now) > 1 {
                for (plugin, count) in flush.restarts {
                    let is_declared = self.plugins.is_declared(plugin);
                    self.findings.lock().add_restarts(plugin, count, is_declared, now);
                }
            }
            self.findings.lock().on_flush(now);
            self.has_findings.notify_one();
            match messages.message().await? {
                Some(next) => message = next,
                None => return Ok(()),
            }
        }
    }

    /// How many requests all Envoys get in a second.
    pub(super) fn request_rate(&self) -> f64 {
        self.streams.lock().values().map(|stream| stream.request_rate).sum()
    }
}

/// What is known of one Envoy from the timing of its statistics.
pub(super) struct ReportingStream {
    node: String,
    began: Instant,
    flushes: u64,
    last_flush: Instant,
    /// The longest recent time between two flushes. An operator may have set another interval.
    interval: Duration,
    request_rate: f64,
}

impl ReportingStream {
    fn new(node: String, now: Instant) -> Self {
        Self {
            node,
            began: now,
            flushes: 0,
            last_flush: now,
            interval: MIN_INTERVAL,
            request_rate: 0.0,
        }
    }

    /// Both figures rise at once and fall slowly.
    fn on_flush(&mut self, requests: f64, now: Instant) {
        let gap = (now - std::mem::replace(&mut self.last_flush, now)).max(MIN_INTERVAL);
        self.flushes += 1;
        self.interval = match self.flushes {
            1 => ENVOYS_DEFAULT_INTERVAL,
            2 => gap,
            _ => gap.max(self.interval * 3 / 4),
        };
        self.request_rate = (requests / gap.as_secs_f64()).max(self.request_rate * 0.75);
    }

    /// For a stream that has just ended: the time by which its Envoy had hung, if it did.
    fn hung_by<'a>(
        &self,
        mut others: impl Iterator<Item = &'a Self>,
        now: Instant,
    ) -> Option<Instant> {
        let was_silent = now - self.last_flush >= 2 * self.interval + MIN_SILENCE;
        // In a hot restart, the old process stops its statistics when the new one starts.
        let has_successor = others
            .any(|other| other.node == self.node && other.began + MIN_SILENCE >= self.last_flush);
        (was_silent && !has_successor).then(|| self.last_flush + 2 * self.interval)
    }
}

/// Keeps a stream in [`Reports::streams`]. The server may drop a handler when its connection closes,
/// so the end of a stream is handled in `drop`.
struct OpenStream<'a> {
    reports: &'a Reports,
    number: u64,
    _envoy: ReportingEnvoy,
}

impl<'a> OpenStream<'a> {
    fn new(reports: &'a Reports, node: String) -> Self {
        let mut streams = reports.streams.lock();
        let number = streams.last_key_value().map_or(0, |(last, _)| last + 1);
        streams.insert(number, ReportingStream::new(node.clone(), Instant::now()));
        Self { reports, number, _envoy: reports.plugins.register_reporting_envoy(node) }
    }

    /// Returns how many flushes this stream has had.
    fn on_flush(&self, requests: f64, now: Instant) -> u64 {
        let mut streams = self.reports.streams.lock();
        let Some(stream) = streams.get_mut(&self.number) else { return 0 };
        stream.on_flush(requests, now);
        stream.flushes
    }
}

impl Drop for OpenStream<'_> {
    fn drop(&mut self) {
        let mut streams = self.reports.streams.lock();
        let ended = streams.remove(&self.number);
        if let Some(hung_by) = ended.and_then(|it| it.hung_by(streams.values(), Instant::now())) {
            tracing::warn!("an Envoy has ended after it had stopped responding");
            self.reports.plugins.on_hang(Hang::Worker, hung_by);
        }
    }
}

/// The counters of interest in one `StreamMetricsMessage`. Each is the change since the last one.
#[derive(Debug, Default, PartialEq)]
struct Flush<'a> {
    restarts: Vec<(&'a str, u64)>,
    requests: f64,
}

impl<'a> Flush<'a> {
    fn decode(message: &'a [u8]) -> Result<Self, DecodeError> {
        const METRIC_FAMILIES: u32 = 2;
        let mut flush = Self::default();
        for family in fields::iter(message) {
            let family =
                family.map(|it| if it.tag == METRIC_FAMILIES { it.contents } else { &[] })?;
            let name = str::from_utf8(fields::last(family, 1)?).unwrap_or_default();
            // A `DoubleValue` has the same fields as the `Counter` in the family's one `Metric`.
            let value =
                || f64::decode(fields::last(fields::last(family, 4)?, 3)?).map(|it| it as u64);
            match name
                .split_once('.')
                .and_then(|(first, rest)| Some((first, rest.rsplit_once('.')?)))
            {
                Some(("wasm", (plugin, "vm_reload_success" | "vm_reload_failure"))) => {
                    flush.restarts.extend(Some((plugin, value()?)).filter(|(_, count)| *count > 0));
                }
                Some(("http", (_, "downstream_rq_total"))) => flush.requests += value()? as f64,
                _ => {}
            }
        }
        Ok(flush)
    }
}

/// The id of the node in the message's identifier.
fn node_id(message: &[u8]) -> Result<String, DecodeError> {
    let node = fields::last(fields::last(message, 1)?, 1)?;
    Ok(printable(&String::from_utf8_lossy(fields::last(node, 1)?)))
}

/// The interval that `envoy-config` sets.
const MIN_INTERVAL: Duration = Duration::from_millis(500);
const ENVOYS_DEFAULT_INTERVAL: Duration = Duration::from_secs(5);
const MIN_SILENCE: Duration = Duration::from_secs(3);

#[cfg(test)]
mod tests {
    use larder_testkit::fuzz;

    use super::*;
    use crate::proto::fields::MessageEditor;

    #[test]
    fn restarts_and_requests_are_found_by_name_and_fuzz_never_panics() {
        let family = |(name, value): (&str, f64)| {
            let metric = MessageEditor::default().with(3, value.encode_to_vec()).finish();
            MessageEditor::default().with(1, name).with(4, metric).finish()
        };
        let counters = [
            ("wasm.team.auth.vm_reload_success", 2.0),
            ("wasm.limit.vm_reload_success", 0.0),
            ("wasm.limit.vm_reload_failure", 1.0),
            ("wasmcustom.auth.vm_reload_success", 1.0),
            ("http.main.downstream_rq_total", 30.0),
            ("http.admin.downstream_rq_total", 4.0),
        ];
        let message = MessageEditor::default().with_each(2, counters.map(family)).finish();
        let expected = Flush { restarts: vec![("team.auth", 2), ("limit", 1)], requests: 34.0 };
        assert_eq!(Flush::decode(&message), Ok(expected));
        for mut case in fuzz::cases(2000) {
            let damaged = case.mutate(&message, &[".", "wasm"]);
            assert!(Flush::decode(&damaged).iter().all(|flush| flush.requests.is_finite()));
        }
    }

    #[test]
    fn only_a_long_silence_before_the_end_and_with_no_successor_is_a_hang() {
        let start = Instant::now();
        let at = |seconds| start + Duration::from_secs(seconds);
        let flushed = |times: &[u64]| {
            let mut stream = ReportingStream::new("envoy".into(), start);
            times.iter().for_each(|time| stream.on_flush(0.0, at(*time)));
            stream
        };
        let (steady, rare) = (flushed(&Vec::from_iter(0..=20)), flushed(&[0, 10, 20]));
        assert_eq!(steady.hung_by([].iter(), at(30)), Some(at(22)));
        assert_eq!(steady.hung_by([].iter(), at(22)), None);
        assert_eq!(rare.hung_by([].iter(), at(30)), None);
        assert_eq!(
            [9, 30].map(|end| flushed(&[0]).hung_by([].iter(), at(end))),
            [None, Some(at(10))]
        );
        for (node, began, is_hang) in
            [("envoy", 21, false), ("envoy", 5, true), ("other", 21, true)]
        {
            let other = ReportingStream::new(node.into(), at(began));
            assert_eq!(steady.hung_by([other].iter(), at(30)).is_some(), is_hang, "{node} {began}");
        }
    }
}
