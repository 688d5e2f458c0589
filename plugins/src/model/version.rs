//! A version is a module together with its settings. Versions are saved, so fields are only ever
//! added.

use std::path::PathBuf;

use larder_cache::{Digest, DigestPrefix};
use larder_fetcher::{Code, ModuleImage};
use larder_preflight::Verdict;
use serde::{Deserialize, Serialize};

use super::{Failure, SharedSettings};

#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Version {
    /// The URL that it came from, without password or query.
    pub(crate) url: String,
    pub(crate) module: Digest,
    pub(crate) manifest: Option<Digest>,
    pub(crate) index: Option<Digest>,
    pub(crate) size: u64,
    /// The module's file. It is looked up at each start, because the cache may have moved. It is
    /// `None` while the module is missing from the cache, or does not fit the proxy.
    #[serde(skip)]
    pub(crate) path: Option<PathBuf>,
    pub(crate) settings: SharedSettings,
    /// `None` if there was no trial.
    pub(crate) verdict: Option<Verdict>,
    /// Why the verdict is not a pass, or what went wrong in a built-in exchange.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) trial_reason: Option<String>,
    pub(crate) is_fallback: bool,
    /// This is verified again at each start, because the rules may have changed.
    #[serde(skip)]
    pub(crate) signatures: SignatureStatus,
    #[serde(default)]
    pub(crate) record: RunRecord,
}

/// What has happened to a version since it was first published.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub(crate) struct RunRecord {
    pub(crate) published_at: Option<String>,
    pub(crate) ended_at: Option<String>,
    pub(crate) end_reason: Option<String>,
    /// A rolled-back version stays saved, but only the operator can have it published again.
    pub(crate) is_rolled_back: bool,
    /// The operator has overridden its trial.
    pub(crate) is_promoted: bool,
    /// It has crashed in Envoy, so the sidecar never goes back to it by itself.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub(crate) has_crashed: bool,
    /// The revision of the values that it last ran with, which need no trial after a restart.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) values_revision: Option<Digest>,
}

/// The result of checking a version against the signature rules.
#[derive(Clone, Default, PartialEq)]
pub(crate) struct SignatureStatus {
    pub(crate) signers: Vec<String>,
    pub(crate) refusal: Option<Failure>,
}

/// Identifies a version without holding its settings.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct VersionRef {
    /// The hash of the module's digest and the settings.
    pub id: Digest,
    /// The module's digest.
    pub module: Digest,
}

impl Version {
    pub(crate) fn id(&self) -> Digest {
        Self::id_of(self.module, &self.settings)
    }

    pub(crate) fn id_of(module: Digest, settings: &SharedSettings) -> Digest {
        Digest::of(format!("{module} {}", settings.hash()))
    }

    /// Whether the module is available and the version is not rolled back.
    pub(crate) fn is_publishable(&self) -> bool {
        self.path.is_some() && !self.record.is_rolled_back
    }

    /// The digests that a signature may be for: the index, then the manifest.
    pub(crate) fn subjects(&self) -> Vec<Digest> {
        self.index.into_iter().chain(self.manifest).collect()
    }

    /// Whether the prefix matches the digest of the module, of an image of it, or of the settings.
    pub(crate) fn is_named_by(&self, prefix: &DigestPrefix) -> bool {
        let others = [self.module, self.settings.hash(), self.gate_image()];
        self.subjects().iter().chain(&others).any(|digest| prefix.matches(digest))
    }

    /// The digest that a proxy which pulls from the gate knows this version by.
    fn gate_image(&self) -> Digest {
        ModuleImage::new(self.module, self.size).digest
    }

    pub(crate) fn to_ref(&self) -> VersionRef {
        VersionRef { id: self.id(), module: self.module }
    }

    /// Why `denyDigests` or a signature rule forbids this version, if one does.
    pub(crate) fn denial(&self, denied: &[DigestPrefix]) -> Option<Denial> {
        let is_denied = |digest: &Digest| denied.iter().any(|listed| listed.matches(digest));
        match self.subjects().into_iter().chain([self.module, self.gate_image()]).find(is_denied) {
            Some(digest) => {
                let detail =
                    format!("checking denyDigests: {digest} is listed; use another release");
                let failure = Failure::new(Code::UntrustedModule, detail);
                Some(Denial { cause: Denial::DENY_DIGESTS, failure })
            }
            None => (self.signatures.refusal.clone())
                .map(|failure| Denial { cause: Denial::SIGNATURES, failure }),
        }
    }
}

/// Why a version must not run.
pub(crate) struct Denial {
    /// The audit log's `cause`.
    pub(crate) cause: &'static str,
    pub(crate) failure: Failure,
}

impl Denial {
    pub(crate) const DENY_DIGESTS: &str = "denyDigests";
    pub(crate) const SIGNATURES: &str = "signatures";
}
