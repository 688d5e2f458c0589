//! What is remembered of a plugin across restarts. It is saved, so fields are only ever added.

use std::path::PathBuf;

use larder_cache::{Digest, DigestPrefix};
use larder_fetcher::{Code, Error};
use larder_preflight::Verdict;
use serde::{Deserialize, Serialize};

use super::{Settings, Slot};

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Memory {
    /// The fingerprint of the latest declaration.
    pub(super) declared: Option<Digest>,
    pub(super) slot: Slot,
    /// The good ones. The first runs, and the second is the previous one.
    pub(super) versions: Vec<Version>,
    pub(super) accepted: Option<Accepted>,
    pub(super) rejections: Vec<Rejection>,
    /// Why the wanted version does not run, or should not.
    pub(super) trouble: Option<Failure>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) relayed: Option<Relayed>,
}

/// How a control plane has named it.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct Relayed {
    /// In the status. It differs from `name` where two Envoys use that.
    pub(super) key: String,
    pub(super) name: String,
    /// The id of the Envoy that it is for.
    pub(super) node: String,
    pub(super) url: String,
}

impl Memory {
    /// Whether the trouble is that Envoy has refused the wanted version.
    pub(super) fn is_rejected(&self) -> bool {
        let refusals = self.rejections.iter().filter(|rejection| !rejection.is_rollback);
        refusals.map(|refusal| Some(&refusal.failure)).any(|it| it == self.trouble.as_ref())
    }

    /// Where among the versions the one is that Envoy last acknowledged.
    pub(super) fn place_of_accepted(&self) -> Option<usize> {
        let accepted = self.accepted?;
        self.versions.iter().position(|version| version.id() == accepted.id)
    }
}

/// A module together with its settings.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Version {
    /// Without password or query.
    pub(super) url: String,
    pub(super) module: Digest,
    pub(super) manifest: Option<Digest>,
    pub(super) index: Option<Digest>,
    pub(super) size: u64,
    /// Looked up afresh at each start, since the cache may have moved.
    #[serde(skip)]
    pub(super) path: PathBuf,
    pub(super) settings: Settings,
    /// `None` if there was no trial.
    pub(super) verdict: Option<Verdict>,
    pub(super) is_fallback: bool,
    /// Found out afresh at each start, since the rules may have changed.
    #[serde(skip)]
    pub(super) vetting: Vetting,
}

/// What the signature rules make of a version.
#[derive(Clone, Default, PartialEq)]
pub(super) struct Vetting {
    pub(super) signers: Vec<String>,
    pub(super) refusal: Option<Failure>,
}

impl Version {
    pub(super) fn id(&self) -> Digest {
        Digest::of(format!("{} {}", self.module, self.settings.hash()))
    }

    /// What a signature may name, outermost first.
    pub(super) fn subjects(&self) -> Vec<Digest> {
        self.index.into_iter().chain(self.manifest).collect()
    }

    /// Why it must not run, if so.
    pub(super) fn ban(&self, denied: &[DigestPrefix]) -> Option<Ban> {
        let is_denied = |digest: &Digest| denied.iter().any(|prefix| prefix.matches(digest));
        match self.subjects().into_iter().chain([self.module]).find(is_denied) {
            Some(digest) => {
                let detail =
                    format!("checking denyDigests: {digest} is listed; use another release");
                Some(Ban {
                    cause: "denyDigests",
                    failure: Failure::new(Code::UntrustedModule, detail),
                })
            }
            None => {
                self.vetting.refusal.clone().map(|failure| Ban { cause: "signatures", failure })
            }
        }
    }
}

pub(super) struct Ban {
    pub(super) cause: &'static str,
    pub(super) failure: Failure,
}

/// What Envoy last acknowledged.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) struct Accepted {
    pub(crate) id: Digest,
    pub(crate) module: Digest,
}

/// A version that passed preflight, and must not be published again all the same.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Rejection {
    pub(super) id: Digest,
    /// Otherwise Envoy refused it.
    pub(super) is_rollback: bool,
    pub(super) failure: Failure,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Failure {
    pub(super) code: String,
    pub(super) detail: String,
    /// The fault is in the module, so the cached copy is no use and only the source can help.
    pub(super) is_verdict: bool,
}

impl Failure {
    pub(crate) fn new(code: Code, detail: String) -> Self {
        use Code::{IncompatibleModule, InvalidModule, NoModule, TooLarge, UntrustedModule};
        let is_verdict = matches!(
            code,
            IncompatibleModule | InvalidModule | NoModule | TooLarge | UntrustedModule
        );
        Self { code: code.to_string(), detail, is_verdict }
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::new(error.code(), error.to_string())
    }
}
