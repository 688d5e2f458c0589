//! A module together with its settings. It is saved, so fields are only ever added.

use std::path::PathBuf;

use larder_cache::{Digest, DigestPrefix};
use larder_fetcher::Code;
use larder_preflight::Verdict;
use serde::{Deserialize, Serialize};

use super::{Accepted, Failure, SharedSettings};
use crate::envoy::{ModuleCode, Resource};

#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Version {
    /// Without password or query.
    pub(super) url: String,
    pub(super) module: Digest,
    pub(super) manifest: Option<Digest>,
    pub(super) index: Option<Digest>,
    pub(super) size: u64,
    /// Looked up afresh at each start, since the cache may have moved. It is `None` while the
    /// module is missing from the cache, or does not fit the proxy.
    #[serde(skip)]
    pub(super) path: Option<PathBuf>,
    pub(super) settings: SharedSettings,
    /// `None` if there was no trial.
    pub(super) verdict: Option<Verdict>,
    /// Why the verdict is not a pass.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) trial_reason: Option<String>,
    pub(super) is_fallback: bool,
    /// Found out afresh at each start, since the rules may have changed.
    #[serde(skip)]
    pub(super) vetting: Vetting,
    #[serde(default)]
    pub(super) record: RunRecord,
}

/// What has happened to a version since it was first published.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub(super) struct RunRecord {
    pub(super) published_at: Option<String>,
    pub(super) ended_at: Option<String>,
    pub(super) end_reason: Option<String>,
    /// It stays saved so that the operator can return to it, and nothing else publishes it.
    pub(super) is_rolled_back: bool,
    /// The operator has overridden its trial.
    pub(super) is_promoted: bool,
}

/// What the signature rules make of a version.
#[derive(Clone, Default, PartialEq)]
pub(super) struct Vetting {
    pub(super) signers: Vec<String>,
    pub(super) refusal: Option<Failure>,
}

impl Version {
    pub(super) fn id(&self) -> Digest {
        Self::id_of(self.module, &self.settings)
    }

    pub(super) fn id_of(module: Digest, settings: &SharedSettings) -> Digest {
        Digest::of(format!("{module} {}", settings.hash()))
    }

    pub(super) fn is_publishable(&self) -> bool {
        self.path.is_some() && !self.record.is_rolled_back
    }

    /// What a signature may name, outermost first.
    pub(super) fn subjects(&self) -> Vec<Digest> {
        self.index.into_iter().chain(self.manifest).collect()
    }

    /// Whether the operator means this version by those digits.
    pub(super) fn is_named_by(&self, digits: &DigestPrefix) -> bool {
        let others = [self.module, self.settings.hash()];
        self.subjects().iter().chain(&others).any(|digest| digits.matches(digest))
    }

    /// The filter of that name that runs this version.
    pub(super) fn resource(&self, name: &str, code: ModuleCode) -> Resource {
        let identity = Accepted { id: self.id(), module: self.module };
        Resource::plugin(name, code, &self.settings, identity)
    }

    /// Why it must not run, if so.
    pub(super) fn denial(&self, denied: &[DigestPrefix]) -> Option<Denial> {
        let is_denied = |digest: &Digest| denied.iter().any(|listed| listed.matches(digest));
        match self.subjects().into_iter().chain([self.module]).find(is_denied) {
            Some(digest) => {
                let detail =
                    format!("checking denyDigests: {digest} is listed; use another release");
                let failure = Failure::new(Code::UntrustedModule, detail);
                Some(Denial { cause: Denial::DENY_DIGESTS, failure })
            }
            None => (self.vetting.refusal.clone())
                .map(|failure| Denial { cause: Denial::SIGNATURES, failure }),
        }
    }
}

pub(super) struct Denial {
    pub(super) cause: &'static str,
    pub(super) failure: Failure,
}

impl Denial {
    pub(super) const DENY_DIGESTS: &str = "denyDigests";
    pub(super) const SIGNATURES: &str = "signatures";
}
