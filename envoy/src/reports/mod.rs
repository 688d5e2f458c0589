//! Takes Envoy's access logs and statistics, and tells the plugins what they show.
//!
//! `access_log` and `statistics` read the two kinds of stream. `findings` collects what they find,
//! and works out which plugin has crashed. `stuck_requests` finds when requests began to hang.
//! `sampling` tells Envoy how many requests to log.

mod access_log;
mod findings;
mod sampling;
mod statistics;
mod stuck_requests;

use std::{collections::BTreeMap, sync::Arc};

use futures_util::future::OptionFuture;
use larder_plugins::{Hang, Plugins};
use parking_lot::Mutex;
use tokio::{
    sync::Notify,
    time::{Instant, sleep_until},
};

use self::{findings::Findings, statistics::ReportingStream};

pub(crate) struct Reports {
    plugins: Arc<Plugins>,
    findings: Mutex<Findings>,
    has_findings: Notify,
    /// The open streams of statistics, by a number of their own. Each Envoy has one.
    streams: Mutex<BTreeMap<u64, ReportingStream>>,
}

impl Reports {
    pub(crate) fn new(plugins: Arc<Plugins>) -> Self {
        let (findings, has_findings, streams) = Default::default();
        Self { plugins, findings, has_findings, streams }
    }

    /// Passes the findings on as they become due. This never returns.
    pub(crate) async fn deliver(self: Arc<Self>) {
        loop {
            let due = self.findings.lock().take_due(Instant::now());
            for (plugin, observations) in due {
                self.plugins.on_observations(&plugin, observations);
            }
            let onset = self.findings.lock().stuck.take_onset();
            if onset.is_some_and(|onset| self.plugins.on_hang(Hang::Requests, onset)) {
                self.findings.lock().stuck.explain(Instant::now());
            }
            let next = self.findings.lock().next_due();
            tokio::select! {
                () = self.has_findings.notified() => {}
                Some(()) = OptionFuture::from(next.map(sleep_until)) => {}
            }
        }
    }
}

pub(crate) const ACCESS_LOG_PATH: &str =
    "/envoy.service.accesslog.v3.AccessLogService/StreamAccessLogs";
pub(crate) const STATISTICS_PATH: &str = "/envoy.service.metrics.v3.MetricsService/StreamMetrics";
pub(crate) const SAMPLING_PATH: &str =
    "/envoy.service.runtime.v3.RuntimeDiscoveryService/StreamRuntime";
/// This is enough for the statistics of an Envoy with thousands of clusters.
pub(crate) const MAX_REPORT_SIZE: usize = 32 << 20;
