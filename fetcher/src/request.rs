use std::{fmt, sync::Arc};

use larder_cache::{Digest, Module, Store};
use larder_credentials::Secret;

use crate::{Approval, Error, Policy, Source};

/// Which module is wanted, and on what terms.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Request {
    /// Where it comes from.
    pub source: Source,
    /// When to ask the source. `None` is [`Source::default_policy`].
    pub policy: Option<Policy>,
    /// The digest that the index, the manifest or the module must have.
    pub pin: Option<Digest>,
    /// The name of the only Secret whose credentials may be used.
    pub secret: Option<String>,
    /// Stands in for the Secret that `secret` names, which then need not exist.
    pub secret_contents: Option<Arc<Secret>>,
    /// `Always` is a hit while this equals the version last confirmed with the source.
    pub version: Option<String>,
    /// Whether the module is kept from eviction for a minute, which is the default. A caller that
    /// holds the module itself turns it off.
    pub takes_lease: bool,
}

impl Request {
    /// A request with the default policy and no pin.
    pub fn new(source: Source) -> Self {
        Self {
            source,
            policy: None,
            pin: None,
            secret: None,
            secret_contents: None,
            version: None,
            takes_lease: true,
        }
    }

    /// The policy that applies: the one given, else the source's default.
    pub fn effective_policy(&self) -> Policy {
        self.policy.unwrap_or_else(|| self.source.default_policy())
    }

    /// The cache as this request uses it.
    pub(crate) fn store(&self, store: &Store) -> Store {
        store.clone()
    }
}

/// A module that is ready to load.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Answer {
    /// What it took.
    pub outcome: Outcome,
    /// The module. Its path stays valid for at least a minute, if the request takes a lease.
    pub module: Module,
    /// The digest of its manifest, if it came from a registry.
    pub manifest: Option<Digest>,
    /// The digest of the index that led to the manifest, if there was one.
    pub index: Option<Digest>,
    /// Why the outcome is [`Outcome::Stale`].
    pub failure: Option<Error>,
    /// Who signed it, if a rule asks.
    pub approval: Approval,
}

/// How an [`Answer`] came about. It prints as the name that the HTTP API uses.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Outcome {
    /// It was cached, and the source was not asked.
    Hit,
    /// The source gave something new.
    Pulled,
    /// The source confirmed the cached copy.
    Revalidated,
    /// The source should have been asked, but is failing.
    Stale,
}

impl Outcome {
    /// The stable name, such as `hit`.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Hit => "hit",
            Self::Pulled => "pulled",
            Self::Revalidated => "revalidated",
            Self::Stale => "stale",
        }
    }
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.as_str())
    }
}

/// What [`Fetcher::fetch`](crate::Fetcher::fetch) would do.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
#[allow(clippy::large_enum_variant, reason = "callers match on it, and it is never stored")]
pub enum Plan {
    /// Give this, without a request.
    Hit(Answer),
    /// Ask the source whether the cached copy is current.
    Revalidate,
    /// Pull the module.
    Pull,
}
