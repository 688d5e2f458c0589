//! What callers pass in and get back: requests, source URLs, options and answers.

mod answer;
mod mirror;
mod options;
mod pattern;
mod policy;
mod reference;
mod source;
mod tag_range;

use std::sync::Arc;

use larder_cache::{Digest, Store};
use larder_credentials::Secret;

pub use self::{
    answer::{Answer, Outcome, Plan, SignatureCheck},
    mirror::Mirror,
    options::{Admission, Event, Observer, Options, RegistryOptions},
    pattern::Pattern,
    policy::Policy,
    source::Source,
    tag_range::TagRange,
};
pub(crate) use self::{reference::Reference, source::Location};

/// Which module to fetch, and how.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Request {
    /// Where the module comes from.
    pub source: Source,
    /// If this is set, the highest tag in the range takes the place of the source's own tag.
    pub semver: Option<TagRange>,
    /// When to ask the source. `None` is [`Source::default_policy`].
    pub policy: Option<Policy>,
    /// The digest that the index, the manifest or the module must have.
    pub pin: Option<Digest>,
    /// The name of the only Secret whose credentials may be used.
    pub secret: Option<String>,
    /// The contents of the Secret that `secret` names, which then need not exist.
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
            semver: None,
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

    /// The URL to show. Under a range it has no tag, since that is not known yet.
    pub fn url(&self) -> String {
        let repository = self.source.repository().filter(|_| self.semver.is_some());
        repository.unwrap_or_else(|| self.source.to_string())
    }

    /// The request for one tag of the same repository. `None` unless the source is in a registry.
    pub fn for_tag(&self, tag: &str) -> Option<Self> {
        let source = format!("{}:{tag}", self.source.repository()?).parse().ok()?;
        Some(Self { source, semver: None, ..self.clone() })
    }

    /// The store to use for this request, with or without leases.
    pub(crate) fn store(&self, store: &Store) -> Store {
        if self.takes_lease { store.clone() } else { store.without_leases() }
    }
}
