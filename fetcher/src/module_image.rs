//! The image in which larder offers a module, both at the gate and in `larder push`.
//!
//! Istio, Envoy Gateway and Higress take a bare module only as one of exactly two layers. The other
//! shape that they take is a tar.gz, whose digest would depend on the compressor's version.

use larder_cache::Digest;
use oci_client::manifest::OCI_IMAGE_MEDIA_TYPE;

/// An OCI image of one module. Its bytes depend on the module alone, and never change between
/// releases of this crate.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct ModuleImage {
    /// The manifest, as JSON.
    pub manifest: String,
    /// The digest of the manifest.
    pub digest: Digest,
}

impl ModuleImage {
    /// The manifest's media type.
    pub const MEDIA_TYPE: &str = OCI_IMAGE_MEDIA_TYPE;
    /// The image's only other blob, which is both its config and its first layer.
    pub const CONFIG: &str = "{}";

    /// The image of the module with this digest and this size in bytes.
    pub fn new(module: Digest, size: u64) -> Self {
        // The text is written out, so that no change in a serializer can change the digest.
        let config = format!(
            r#"{{"mediaType":"{CONFIG_TYPE}","digest":"{}","size":{}}}"#,
            Digest::of(Self::CONFIG),
            Self::CONFIG.len()
        );
        let layer = format!(
            r#"{{"mediaType":"{MODULE_LAYER_TYPE}","digest":"{module}","size":{size},"annotations":{TITLE}}}"#
        );
        let manifest = format!(
            r#"{{"schemaVersion":2,"mediaType":"{}","config":{config},"layers":[{config},{layer}]}}"#,
            Self::MEDIA_TYPE
        );
        Self { digest: Digest::of(&manifest), manifest }
    }
}

pub(crate) const MODULE_LAYER_TYPE: &str = "application/vnd.module.wasm.content.layer.v1+wasm";
const CONFIG_TYPE: &str = "application/vnd.module.wasm.config.v1+json";
/// `oras pull` saves a layer under this name.
const TITLE: &str = r#"{"org.opencontainers.image.title":"plugin.wasm"}"#;

#[cfg(test)]
mod tests {
    use oci_client::manifest::OciImageManifest;

    use super::*;

    /// Users put this digest into their resources, so it must stay.
    #[test]
    fn the_digest_of_an_image_never_changes() {
        let image = ModuleImage::new(Digest::of(b"\0asm\x01\0\0\0"), 8);
        assert_eq!(
            image.digest.hex(),
            "4e0100730bb1dfe0e0dc105fed33f3eb67c72f2a597bcddd831a24488b9a5fd4"
        );
        let parsed: OciImageManifest = serde_json::from_str(&image.manifest).unwrap();
        assert_eq!((parsed.layers.len(), parsed.layers[1].size), (2, 8));
    }
}
