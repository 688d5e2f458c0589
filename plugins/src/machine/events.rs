//! The events that a machine is sent, and the attempts that it asks for.

use std::{path::PathBuf, sync::Arc};

use larder_cache::{Digest, DigestPrefix};
use larder_preflight::{PluginTests, Verdict};
use tokio::time::Instant;

use super::ValuesTrial;
use crate::model::{
    Failure, Hang, ModuleSpec, Node, Observation, PluginSpec, Proxy, Readings, RelayOrigin,
    RelayedSpec, SignatureStatus, TrialMode, Version, VersionRef,
};

pub(crate) enum Event {
    /// The configuration file has been read. These are the plugin's spec, if it is declared, and
    /// `denyDigests`.
    Configured(Option<Arc<PluginSpec>>, Arc<[DigestPrefix]>),
    /// `denyDigests` has changed, and the spec has not.
    Denied(Arc<[DigestPrefix]>),
    /// A control plane has sent this spec.
    Relayed(Box<(RelayOrigin, RelayedSpec)>),
    /// Under `semver`, these are the tags that the wanted attempt has found, highest first.
    TagsListed(Vec<String>),
    /// An attempt has ended.
    Finished(Role, Box<Result<Candidate, Failure>>),
    /// These Envoys are now subscribed.
    Proxies(Vec<Proxy>),
    /// Envoy has accepted this version. `None` is the stand-in, the filter that Envoy gets while no
    /// version can run.
    Acked(Option<VersionRef>),
    /// This Envoy has rejected the version with this id, with this message.
    Nacked(Digest, Arc<Node>, String),
    /// This module cannot be published for now, because it has left the cache or does not fit the
    /// proxy.
    Unavailable(Digest, Failure),
    /// This module can be published again, from this path.
    Restored(Digest, PathBuf),
    /// The latest version's module is missing, and pulling it again has failed. Envoy may still
    /// have it loaded.
    RepairFailed,
    /// Ask the source now. With `true`, also forget rollbacks and NACKs, and repeat the pull and
    /// the trial.
    Refresh(bool),
    /// Roll back to the saved version with this id.
    Rollback(Digest),
    /// Publish the release that is held back, or else finish the canary.
    Promote,
    /// A Secret or the connected Envoy has changed, or a host is back, so an attempt that failed
    /// may now succeed.
    ConditionsChanged,
    /// The signature rules have changed. These are the new results, in the order of the saved
    /// versions.
    SignaturesVerified(Vec<SignatureStatus>),
    /// The signature rules refuse the version with this id, whose module is missing.
    Untrusted(Digest, Failure),
    /// This is what the origins of `pluginConfigFrom` hold now.
    ValuesRead(Readings),
    /// A trial of new values has ended. An error says why they cannot be merged.
    ValuesTried(Box<(ValuesTrial, Result<Option<TrialProblem>, Failure>)>),
    /// Envoy has rejected the values with this revision.
    ValuesNacked(Option<Digest>),
    /// This is what Envoy has reported.
    Observed(Vec<Observation>),
    /// Envoy has had a hang, which began no later than this.
    Hung(Hang, Instant),
    /// Time has passed.
    Tick,
}

/// Which of a plugin's modules an attempt is for.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Role {
    Wanted,
    /// Under `semver`, a tag below the highest one.
    LowerTag,
    Fallback,
}

/// One pull of a module, followed by its trial, which is a test run of the module before Envoy gets
/// it.
pub(crate) struct Attempt {
    pub(crate) role: Role,
    pub(crate) module_spec: ModuleSpec,
    pub(crate) trial: TrialMode,
    pub(crate) tests: PluginTests,
    /// The ids of the saved versions. These have run before, so they are not compared with `current`.
    pub(crate) saved_versions: Vec<Digest>,
    /// Whether to fetch more signatures, even if those in the cache satisfy the rules.
    pub(crate) fetches_signatures: bool,
    /// Whether to run the trial even if its verdict is stored.
    pub(crate) reruns_trial: bool,
    /// The version that a new one would replace, and is compared with.
    pub(crate) current: Option<Version>,
    /// Under `semver`, the tag of the version that runs.
    pub(crate) running_tag: Option<String>,
}

/// A version that an attempt has pulled, and that fits the proxy.
pub(crate) struct Candidate {
    pub(crate) version: Version,
    /// Why the source could not confirm the cached module.
    pub(crate) source_error: Option<String>,
    /// The signature rule that the version fails, if that rule only warns.
    pub(crate) signature_warning: Option<Failure>,
    /// The trial's whole report, unless the version passed or had none.
    pub(crate) trial_problem: Option<TrialProblem>,
    /// The id of [`Attempt::current`] and its verdict, if it was given a trial.
    pub(crate) current_verdict: Option<(Digest, Verdict)>,
}

/// Why a version did not pass its trial. Each variant has the text to show.
pub(crate) enum TrialProblem {
    Failed(String),
    Inconclusive(String),
    NotRun(String),
    /// The version passed, but did worse than the one that it would replace.
    Regressed(String),
}
