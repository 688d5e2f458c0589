//! Makes the Envoys of Envoy Gateway switch to a new release.
//!
//! Envoy Gateway has Envoy download each module. Envoy chooses a VM before it downloads, so it keeps
//! the running module, and takes the new one only when it is named again and is found in Envoy's cache.
//! Without an edit of a spec, only another digest makes Envoy Gateway update Envoy. So the gate serves
//! the release, then a marked copy of it, and then the release again.
//!
//! The VM that Envoy kept lives until its listener has drained. A download in that time would bring
//! its module back, so the next release waits.

use std::time::Duration;

use larder_cache::{Digest, Error, Name, Provenance, Store};
use larder_credentials::api_server::ApiError;
use larder_plugins::{GateModule, GateOffer, propagate_panic};
use serde_json::Value;
use tokio::{task::spawn_blocking, time::Instant};

use crate::{
    cluster::Cluster,
    resource::{Record, RecordedRelease, Resource, SwitchoverStep},
};

/// What the leader wants on a policy's targets.
#[derive(Clone, Default)]
pub(super) struct TargetAnnotation {
    /// The value, and when the record first asked for it.
    wanted: Option<(String, Instant)>,
    written_at: Option<Instant>,
}

impl TargetAnnotation {
    /// Makes Envoy Gateway pull what the record says. This comes after the record, which is what the
    /// gate serves by.
    pub(super) async fn update(
        &mut self,
        cluster: &Cluster,
        policy: &Resource,
        record: &Record,
    ) -> Result<(), ApiError> {
        let Some(served) = record.served() else { return Ok(()) };
        let suffix = if record.switchover == Some(SwitchoverStep::Copy) { " copy" } else { "" };
        let value = format!("{}{suffix}", served.module);
        if self.wanted.take_if(|(earlier, _)| *earlier != value).is_some() {
            self.written_at = None;
        }
        let (value, since) = self.wanted.get_or_insert((value, Instant::now()));
        // Envoy Gateway pulls within milliseconds, and a replica that lags would serve the step before.
        let is_early = record.switchover.is_some() && since.elapsed() < WATCH_LAG;
        if self.written_at.is_none() && !is_early {
            cluster.annotate_targets(policy, value).await?;
            self.written_at = Some(Instant::now());
        }
        Ok(())
    }

    /// The annotations that begin the next step, once Envoy has had time for the present one.
    pub(super) fn next_step(&self, record: &Record) -> Option<Value> {
        let (step, written_at) = record.switchover.zip(self.written_at)?;
        let time = if step == SwitchoverStep::Drain { DRAIN_TIME } else { STEP_TIME };
        (written_at.elapsed() >= time).then(|| step.annotations_for_next())
    }
}

/// Whether a release has to wait for the present switchover. A rollback does not, and nor does the
/// replacement of a release that the gate can no longer serve.
pub(super) fn delays(record: &Record, module: Digest, offer: &GateOffer) -> bool {
    let is_offered = |served: &RecordedRelease| offer.find(served.module).is_some();
    record.switchover.is_some()
        && record.find(module).is_none()
        && record.served().is_some_and(is_offered)
}

/// How long to wait before asking for the next step again.
pub(super) fn time_left(record: &Record) -> Option<Duration> {
    record.switchover.map(|_| Duration::from_secs(1))
}

/// Adds a marked copy of a module to its cache. Every replica makes the same bytes. Returns `None`
/// if the module has yet to be pulled.
pub(super) async fn add_copy(store: &Store, module: Digest) -> Option<GateModule> {
    let store = store.clone();
    let add = move || -> Result<_, Error> {
        let Some(original) = store.module(&module)? else { return Ok(None) };
        let staged = store.stage(&store.read_with_mark(&original, &module)?[..])?;
        let name = Name::new(&format!("a copy of {module}"));
        let copy = store.commit(staged, &name, Provenance::default())?;
        Ok(Some(GateModule::new(copy.digest, copy.size)))
    };
    let added = propagate_panic(spawn_blocking(add).await)?;
    added.inspect_err(|error| tracing::warn!(%error, %module, "cannot copy a module")).ok()?
}

/// In this time, Envoy Gateway has to pull a module and each Envoy has to download it.
const STEP_TIME: Duration = Duration::from_secs(14);
/// In this time, every replica has to see a step.
const WATCH_LAG: Duration = Duration::from_secs(1);
/// By default, Envoy Gateway has Envoy drain for 60 seconds.
const DRAIN_TIME: Duration = Duration::from_secs(75);
