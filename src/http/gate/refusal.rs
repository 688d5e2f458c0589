//! The gate's errors, in the form of the distribution specification.
//!
//! Each message is fixed text. A plugin's own error may name its source or repeat what it logged.

use axum::{
    Json,
    http::{StatusCode, header},
    response::{AppendHeaders, IntoResponse, Response},
};
use larder_plugins::GateEntry;
use serde_json::json;

pub(super) enum Refusal {
    Unauthorized,
    /// The gate has no login to compare with.
    NoLogin,
    ReadOnly,
    UnknownRoute,
    UnknownName,
    UnknownManifest,
    UnknownBlob,
    /// No release may run, for this reason, and only a person can change that.
    NoGoodRelease(&'static str),
    /// There is no release for now, for this reason.
    NoReleaseYet(&'static str),
    Unreadable,
    /// The range lies outside of a module of this size.
    BadRange(u64),
}

impl Refusal {
    pub(super) fn no_release(entry: &GateEntry) -> Self {
        match entry.code.as_deref().filter(|_| !entry.is_pending) {
            None => Self::NoReleaseYet("its release is still being checked"),
            Some("unavailable") => Self::NoReleaseYet("its source cannot be reached"),
            Some("not_cached" | "cache_full" | "disk_error") => {
                Self::NoReleaseYet("the gate's cache lacks its module")
            }
            Some("not_found") => Self::NoGoodRelease("its source has no such release"),
            Some("access_denied" | "forbidden_source") => {
                Self::NoGoodRelease("the gate may not pull from its source")
            }
            Some("untrusted_module") => {
                Self::NoGoodRelease("its release is denied, or lacks a required signature")
            }
            Some("checksum_mismatch") => Self::NoGoodRelease("its release has the wrong digest"),
            Some("rolled_back") => Self::NoGoodRelease("its release was rolled back"),
            Some("config_unavailable" | "invalid_request") => {
                Self::NoGoodRelease("its settings cannot be read")
            }
            Some(_) => Self::NoGoodRelease("its release did not pass the checks"),
        }
    }

    /// The metric's label.
    pub(super) fn result(&self) -> &'static str {
        match self {
            Self::Unauthorized | Self::NoLogin => "unauthorized",
            Self::ReadOnly | Self::UnknownRoute | Self::BadRange(_) => "invalid",
            Self::UnknownName | Self::UnknownManifest | Self::UnknownBlob => "not_found",
            Self::NoGoodRelease(_) | Self::NoReleaseYet(_) | Self::Unreadable => "no_release",
        }
    }
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        let (status, code, message) = match self {
            Self::Unauthorized => (401, "UNAUTHORIZED", "the gate needs a valid login"),
            Self::NoLogin => (503, "UNAVAILABLE", "the gate cannot read its own login"),
            Self::ReadOnly => {
                (405, "UNSUPPORTED", "the gate is read-only; push to the plugin's source")
            }
            Self::UnknownRoute => {
                (404, "UNSUPPORTED", "the gate serves /v2/NAME/ and /modules/NAME.wasm")
            }
            Self::UnknownName => (
                404,
                "NAME_UNKNOWN",
                "no plugin of that name is declared, and no resource of that name follows a tag",
            ),
            Self::UnknownManifest => (
                404,
                "MANIFEST_UNKNOWN",
                "the gate has only the tag `current`, and the digests of saved versions that are not denied",
            ),
            Self::UnknownBlob => {
                (404, "BLOB_UNKNOWN", "no saved version that may run has this blob")
            }
            Self::BadRange(_) => (416, "SIZE_INVALID", "the range lies outside of the module"),
            Self::NoGoodRelease(why) => (404, "MANIFEST_UNKNOWN", why),
            Self::NoReleaseYet(why) => (503, "UNAVAILABLE", why),
            Self::Unreadable => {
                (503, "UNAVAILABLE", "the gate cannot read the module from its cache")
            }
        };
        let message = match self {
            Self::NoGoodRelease(_) | Self::NoReleaseYet(_) => {
                format!(
                    "the gate has no good version of this plugin: {message}; `larder status` at the gate says more"
                )
            }
            _ => message.to_owned(),
        };
        let header = match self {
            Self::Unauthorized => Some((header::WWW_AUTHENTICATE, CHALLENGE.to_owned())),
            Self::ReadOnly => Some((header::ALLOW, "GET, HEAD".into())),
            Self::BadRange(size) => Some((header::CONTENT_RANGE, format!("bytes */{size}"))),
            _ => None,
        };
        let status = StatusCode::from_u16(status).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
        let body = Json(json!({"errors": [{"code": code, "message": message}]}));
        (status, AppendHeaders(header), body).into_response()
    }
}

/// Istio refuses a challenge whose realm is not a URL with a DNS name. No client ever contacts it.
const CHALLENGE: &str = r#"Basic realm="https://larder.invalid/""#;
