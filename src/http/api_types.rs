//! The JSON types that the HTTP API and `--json` share. Users' scripts depend on their fields.

use std::fmt::Display;

use axum::http::StatusCode;
use larder_cache::{Digest, Entry, Listing, Module};
use larder_controller::ControllerStatus;
use larder_envoy::UpstreamStatus;
use larder_fetcher::{Answer, Code, Error, Fetcher, Source};
use larder_plugins::{
    Status,
    text::{comma_list, href, signed_by, timestamp},
};
use serde::{Deserialize, Serialize};

use crate::format::count;

/// The result of fetching one URL.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Lookup {
    url: String,
    outcome: &'static str,
    #[serde(flatten)]
    module: ModuleFile,
    #[serde(flatten)]
    digests: Digests,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    signed_by: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) warning: Option<String>,
}

impl Lookup {
    pub(crate) fn new(source: &Source, answer: &Answer) -> Self {
        Self {
            url: source.to_string(),
            outcome: answer.outcome.as_str(),
            module: (&answer.module).into(),
            digests: Digests { manifest_digest: answer.manifest, index_digest: answer.index },
            signed_by: answer.signature_check.signers.clone(),
            warning: (answer.failure.iter().chain(&answer.signature_check.warning))
                .map(Error::to_string)
                .reduce(|first, second| first + "; " + &second),
        }
    }
}

/// A module in the cache, with the path and the route at which it can be read.
#[derive(Serialize)]
pub(crate) struct ModuleFile {
    sha256: String,
    size: u64,
    path: String,
    href: String,
}

impl From<&Module> for ModuleFile {
    fn from(module: &Module) -> Self {
        Self {
            sha256: module.digest.hex(),
            size: module.size,
            path: module.path.to_string_lossy().into_owned(),
            href: href(&module.digest),
        }
    }
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Digests {
    manifest_digest: Option<Digest>,
    index_digest: Option<Digest>,
}

/// One element of `/v1/modules`, or one line of `larder list --json`.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct ListedModule {
    #[serde(flatten)]
    module: ModuleFile,
    pinned: bool,
    held: bool,
    last_used: String,
    pub(crate) sources: Vec<ListedSource>,
}

/// A URL that leads to a cached module.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct ListedSource {
    pub(crate) url: String,
    #[serde(flatten)]
    digests: Digests,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    signed_by: Vec<String>,
    /// Why the image at this URL does not satisfy its signature rule.
    #[serde(skip_serializing_if = "Option::is_none")]
    untrusted: Option<String>,
}

impl ListedSource {
    /// Checks the stored signatures against the current rules. This blocks.
    pub(crate) fn new(fetcher: &Fetcher, entry: &Entry) -> Self {
        let subjects: Vec<_> = entry.index.into_iter().chain(entry.manifest).collect();
        let source = entry.label.parse().ok();
        let (signed_by, untrusted) =
            match source.map(|source| fetcher.verify_signatures(&source, &subjects)) {
                Some(Ok(signature_check)) => (signature_check.signers, signature_check.warning),
                other => (Vec::new(), other.and_then(Result::err)),
            };
        Self {
            url: entry.label.clone(),
            digests: Digests { manifest_digest: entry.manifest, index_digest: entry.index },
            signed_by,
            untrusted: untrusted.map(|error| error.to_string()),
        }
    }

    pub(crate) fn describe_trust(&self) -> Option<String> {
        self.untrusted.clone().or_else(|| signed_by(&self.signed_by))
    }
}

impl ListedModule {
    /// This blocks.
    pub(crate) fn new(fetcher: &Fetcher, listing: &Listing) -> Self {
        let sources = listing.entries.iter().map(|entry| ListedSource::new(fetcher, entry));
        Self {
            module: (&listing.module).into(),
            pinned: listing.pinned,
            held: listing.held,
            last_used: timestamp(listing.last_used),
            sources: sources.collect(),
        }
    }
}

/// The answer of `/v1/status`.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Overview {
    pub(crate) ready: bool,
    pub(crate) config_error: Option<String>,
    /// Keys that have changed in the file, and take effect at the next start.
    pub(crate) restart_needed: Vec<String>,
    pub(crate) plugins: Vec<Status>,
    /// Plugins that are no longer declared, but are still served.
    pub(crate) removed: Vec<Status>,
    /// Names that an Envoy has subscribed to, and that no plugin has.
    #[serde(default)]
    pub(crate) undeclared: Vec<String>,
    pub(crate) upstream: Option<UpstreamStatus>,
    #[serde(default)]
    pub(crate) gate: Option<GateStatus>,
    #[serde(default)]
    pub(crate) controller: Option<ControllerStatus>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct GateStatus {
    pub(crate) listen: String,
    /// Why the gate can serve nobody.
    pub(crate) error: Option<String>,
}

impl Display for GateStatus {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match &self.error {
            Some(error) => write!(f, "the gate on {} cannot serve: {error}", self.listen),
            None => write!(f, "the gate serves on {}", self.listen),
        }
    }
}

impl Overview {
    /// Lists each plugin that is served exactly once.
    pub(crate) fn all_plugins(&self) -> impl Iterator<Item = &Status> {
        self.plugins.iter().chain(self.removed.iter().filter(|status| !status.is_listed()))
    }

    pub(crate) fn describe_undeclared(&self) -> Option<String> {
        let names = comma_list(&self.undeclared)?;
        Some(format!("Envoy asks for plugins that are not declared: {names}"))
    }

    pub(crate) fn describe_controller(&self) -> Option<String> {
        let ControllerStatus { leader, resources, .. } = self.controller.as_ref()?;
        let role = match leader {
            true => "this replica is the leader",
            false => "this replica is not the leader, so it asks no tag for a new release",
        };
        Some(format!("the controller watches {}; {role}", count(resources.len(), "plugin")))
    }

    pub(crate) fn describe_upstream(&self) -> Option<String> {
        let UpstreamStatus { url, streams, error } = self.upstream.as_ref()?;
        let failure = error.as_ref().map(|error| format!("; the last one failed: {error}"));
        Some(format!(
            "relaying {} to {url}{}",
            count(*streams, "stream"),
            failure.unwrap_or_default()
        ))
    }
}

/// An error in the form of RFC 9457's problem details.
#[derive(Serialize)]
pub(crate) struct Problem {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) url: Option<String>,
    title: &'static str,
    pub(crate) status: u16,
    pub(crate) code: &'static str,
    pub(crate) detail: String,
}

impl Problem {
    pub(crate) fn new(code: Code, detail: impl Display) -> Self {
        let status = match code {
            Code::InvalidRequest => StatusCode::BAD_REQUEST,
            Code::ForbiddenSource | Code::AccessDenied => StatusCode::FORBIDDEN,
            Code::NotFound | Code::NotCached => StatusCode::NOT_FOUND,
            Code::Unavailable => StatusCode::SERVICE_UNAVAILABLE,
            Code::CacheFull => StatusCode::INSUFFICIENT_STORAGE,
            Code::DiskError => StatusCode::INTERNAL_SERVER_ERROR,
            _ => StatusCode::UNPROCESSABLE_ENTITY,
        };
        Self::with_status(status, code, detail)
    }

    pub(crate) fn with_status(status: StatusCode, code: Code, detail: impl Display) -> Self {
        let title = status.canonical_reason().unwrap_or_default();
        Self {
            url: None,
            title,
            status: status.as_u16(),
            code: code.as_str(),
            detail: detail.to_string(),
        }
    }

    pub(crate) fn with_url(self, url: impl Display) -> Self {
        Self { url: Some(url.to_string()), ..self }
    }
}

impl From<Error> for Problem {
    fn from(error: Error) -> Self {
        Self::new(error.code(), error)
    }
}
