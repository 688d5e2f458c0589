//! What a fetch returns.

use std::fmt;

use larder_cache::{Digest, Module};

use crate::error::Error;

/// A module that is ready to load.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Answer {
    /// Whether the module came from the cache or from its source.
    pub outcome: Outcome,
    /// The module. Its path stays valid for at least a minute, if the request takes a lease.
    pub module: Module,
    /// The digest of its manifest, if it came from a registry.
    pub manifest: Option<Digest>,
    /// The digest of the index that led to the manifest, if there was one.
    pub index: Option<Digest>,
    /// Why the outcome is [`Outcome::Stale`].
    pub failure: Option<Error>,
    /// Who signed the module, if a signature rule covers its source.
    pub signature_check: SignatureCheck,
}

/// The result of the signature rules for a module that passed them.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct SignatureCheck {
    /// Descriptions of the keys and identities that satisfied a rule.
    pub signers: Vec<String>,
    /// Why a rule that only warns is not satisfied.
    pub warning: Option<Error>,
}

/// How an [`Answer`] came about. It prints as the name that the HTTP API uses.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Outcome {
    /// The module was cached, and the source was not asked.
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
    /// Return this answer, without a request.
    Hit(Answer),
    /// Ask the source whether the cached copy is current.
    Revalidate,
    /// Pull the module.
    Pull,
}
