//! What an index or a manifest points to.

use std::collections::BTreeMap;

use larder_cache::Digest;
use serde::{Deserialize, Serialize};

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

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct LayoutDescriptor {
    pub(super) media_type: Option<String>,
    /// It may use another algorithm.
    pub(super) digest: String,
    pub(super) size: Option<serde_json::Number>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) artifact_type: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) annotations: Option<BTreeMap<String, String>>,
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
    pub(super) fn of_manifest(text: &str) -> Self {
        let parts = LayoutManifest::parse(text.as_bytes()).unwrap_or_default();
        let by_shape = if parts.manifests.is_some() { INDEX } else { MANIFEST };
        Self {
            media_type: parts.media_type.or(Some(by_shape.into())),
            digest: Digest::of(text).to_string(),
            size: Some(text.len().into()),
            artifact_type: parts.artifact_type,
            annotations: None,
        }
    }

    pub(super) fn digest(&self) -> Option<Digest> {
        self.digest.parse().ok()
    }

    pub(super) fn annotation(&self, key: &str) -> Option<&str> {
        self.annotations.as_ref()?.get(key).map(|value| value.trim()).filter(|it| !it.is_empty())
    }

    pub(super) fn annotated(mut self, key: &str, value: Option<String>) -> Self {
        if let Some(value) = value {
            self.annotations.get_or_insert_default().insert(key.into(), value);
        }
        self
    }
}

pub(super) const MANIFEST: &str = "application/vnd.oci.image.manifest.v1+json";
pub(super) const INDEX: &str = "application/vnd.oci.image.index.v1+json";
