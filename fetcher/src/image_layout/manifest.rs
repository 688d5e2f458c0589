//! The parts of an index or a manifest that import and export read.
//!
//! `oci-client`'s types would refuse a document without a schema version, a config, media types or
//! sizes, and one type must take both an index and a manifest.

use std::collections::BTreeMap;

use larder_cache::Digest;
use serde::Deserialize;

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct LayoutManifest {
    pub(super) media_type: Option<String>,
    pub(super) artifact_type: Option<String>,
    pub(super) manifests: Option<Vec<LayoutDescriptor>>,
    pub(super) config: Option<LayoutDescriptor>,
    pub(super) layers: Option<Vec<LayoutDescriptor>>,
    pub(super) subject: Option<LayoutDescriptor>,
    pub(super) annotations: Option<BTreeMap<String, String>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct LayoutDescriptor {
    #[expect(dead_code, reason = "a value that is not a string is refused")]
    media_type: Option<String>,
    /// Kept as text, since it may use another algorithm than SHA-256.
    pub(super) digest: String,
    pub(super) size: Option<serde_json::Number>,
    #[expect(dead_code, reason = "a value that is not a string is refused")]
    artifact_type: Option<String>,
    annotations: Option<BTreeMap<String, String>>,
}

impl LayoutManifest {
    pub(super) fn parse(json: &[u8]) -> serde_json::Result<Self> {
        serde_json::from_slice(json.strip_prefix("\u{feff}".as_bytes()).unwrap_or(json))
    }

    pub(super) fn children(&self) -> impl Iterator<Item = Digest> {
        self.manifests.iter().flatten().filter_map(LayoutDescriptor::digest)
    }

    pub(super) fn blobs(&self) -> impl Iterator<Item = &LayoutDescriptor> {
        self.config.iter().chain(self.layers.iter().flatten())
    }
}

impl LayoutDescriptor {
    pub(super) fn digest(&self) -> Option<Digest> {
        self.digest.parse().ok()
    }

    pub(super) fn annotation(&self, key: &str) -> Option<&str> {
        self.annotations.as_ref()?.get(key).map(|value| value.trim()).filter(|it| !it.is_empty())
    }
}
