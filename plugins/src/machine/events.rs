//! What a machine is told, and the attempts that it asks for.

use std::{path::PathBuf, sync::Arc};

use larder_cache::{Digest, DigestPrefix};
use larder_preflight::Verdict;

use crate::plugins::{
    Choice, Declaration, Failure, Node, TrialMode, Wish,
    memory::{Accepted, Relayed},
    proxies::Proxy,
    version::{Version, Vetting},
};

pub(in crate::plugins) enum Event {
    Configured(Option<Arc<Declaration>>, Arc<[DigestPrefix]>),
    Relayed(Box<(Relayed, Wish)>),
    Finished(Role, Box<Result<Found, Failure>>),
    /// These Envoys are now subscribed.
    Proxies(Vec<Proxy>),
    /// `None` is the stand-in.
    Acknowledged(Option<Accepted>),
    /// That Envoy has rejected the version with that id, in those words.
    Refused(Digest, Arc<Node>, String),
    /// That module cannot be published for now: it has left the cache, or does not fit the proxy.
    Unavailable(Digest, Failure),
    /// That module can be published again, from that path.
    Restored(Digest, PathBuf),
    /// The file of the running module is gone, though Envoy may still have it loaded.
    Missing,
    /// With `true`, also forget rollbacks and Envoy's refusals, and start the pull and the trial anew.
    Refresh(bool),
    /// To the saved version with that id.
    Rollback(Digest),
    Promote,
    /// A Secret or the connected Envoy has changed, or a host is back, so an attempt that failed may now succeed.
    ConditionsChanged,
    /// The signature rules have changed. It is about each version in turn.
    Vetted(Vec<Vetting>),
    /// The signature rules refuse the version with that id, whose module is missing.
    Untrusted(Digest, Failure),
    /// Time has passed.
    Tick,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(in crate::plugins) enum Role {
    Wanted,
    Fallback,
}

pub(in crate::plugins) struct Job {
    pub(in crate::plugins) role: Role,
    pub(in crate::plugins) choice: Choice,
    pub(in crate::plugins) trial: TrialMode,
    /// Whether to look for more signatures, though those in the cache will do.
    pub(in crate::plugins) is_thorough: bool,
    /// Whether to run the trial even if its verdict is stored.
    pub(in crate::plugins) reruns_trial: bool,
    /// The version that a new one would replace. It gets the same trial if that is inconclusive.
    pub(in crate::plugins) incumbent: Option<Version>,
}

/// A version that was fetched, and fits the proxy.
pub(in crate::plugins) struct Found {
    pub(in crate::plugins) version: Version,
    /// Why the source could not confirm it.
    pub(in crate::plugins) stale: Option<String>,
    /// The signature rule that it fails, if that rule only warns.
    pub(in crate::plugins) signature_warning: Option<Failure>,
    /// The trial's whole report, unless the version passed or had none.
    pub(in crate::plugins) trial_problem: Option<TrialProblem>,
    /// The id of the job's incumbent and its verdict, if it was tried.
    pub(in crate::plugins) incumbent_verdict: Option<(Digest, Verdict)>,
}

pub(in crate::plugins) enum TrialProblem {
    Failed(String),
    Inconclusive(String),
    NotRun(String),
}
