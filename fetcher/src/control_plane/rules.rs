//! Which images and downloads Istio, Envoy Gateway and Higress accept. The last two use copies of
//! Istio's downloader, so the rules are the same for all three.

use larder_cache::{Digest, Packaging};
use oci_client::manifest::{
    IMAGE_DOCKER_LAYER_GZIP_MEDIA_TYPE, IMAGE_LAYER_GZIP_MEDIA_TYPE, IMAGE_MANIFEST_MEDIA_TYPE,
};

use super::ControlPlane;
use crate::{
    error::{Code, Error, printable},
    module_image::MODULE_LAYER_TYPE,
    request::Request,
    sources::oci::{Descriptor, RawManifest},
};

/// What a control plane selects after following some manifests.
pub(super) enum Selection {
    /// An entry of an index, whose manifest has not been read yet.
    Entry(Digest),
    /// A layer that must be the module itself.
    RawLayer(Digest),
    /// A layer that must be a gzipped tar archive.
    ArchiveLayer { digest: Digest, size: Option<u64> },
}

impl ControlPlane {
    /// Follows `manifests`, outermost first, as the control plane would for `request`.
    pub(super) fn select(
        self,
        request: &Request,
        manifests: &[String],
    ) -> Result<Selection, Error> {
        let Some((text, rest)) = manifests.split_first() else {
            return Err(Error::new(
                Code::Unavailable,
                "its record changed while it was read; try again",
            ));
        };
        let document = RawManifest::parse(text)?;
        let layers = document.layers.as_deref().unwrap_or_default();
        let Some(entries) = document.manifests.as_deref().filter(|_| layers.is_empty()) else {
            let selection = self.select_layer(document.media_type.as_deref(), layers)?;
            return self.check_digest(request, Digest::of(text)).map(|()| selection);
        };
        let entry = self.select_entry(entries)?;
        match rest.first() {
            Some(next) if Digest::of(next) == entry => self.select(request, rest),
            _ => Ok(Selection::Entry(entry)),
        }
    }

    pub(super) fn check_raw_layer(self, layer: Digest, module: Digest) -> Result<(), Error> {
        if layer == module {
            return Ok(());
        }
        let problem = format!(
            "it loads the layer of the type {MODULE_LAYER_TYPE} as it is, and that is not the bare module"
        );
        Err(self.refusal(&problem, REPACK))
    }

    pub(super) fn check_archive_layer(
        self,
        layer: &Packaging,
        module: Digest,
    ) -> Result<(), Error> {
        let problem = match &layer.first_plugin_wasm {
            _ if layer.compression != ["gzip"] => {
                "the last layer is not compressed once with gzip, as its media type says".into()
            }
            None => "it looks only for a file named plugin.wasm in the last layer, which has none"
                .into(),
            Some(entry) if entry.module.is_none() => {
                format!("it loads {}, which is a link or no valid module", entry.path)
            }
            Some(entry) if entry.module != Some(module) => format!(
                "it would load the first plugin.wasm of the last layer, {}, which is not the image's module",
                entry.path
            ),
            Some(_) => return Ok(()),
        };
        Err(self.refusal(&problem, REPACK))
    }

    /// Checks the packaging of a module from an HTTP server.
    pub(super) fn check_download(self, download: &Packaging, module: Digest) -> Result<(), Error> {
        let problem = match &download.first_entry {
            _ if download.compression.iter().any(|name| name != "gzip") => {
                "it undoes no compression but gzip".into()
            }
            Some(entry) if entry.module != Some(module) => {
                format!(
                    "it loads an archive's first entry, {}, which is not the module",
                    entry.path
                )
            }
            _ => return Ok(()),
        };
        Err(self
            .refusal(&problem, "publish the module itself, or a tar.gz that holds nothing else"))
    }

    fn select_entry(self, entries: &[Descriptor]) -> Result<Digest, Error> {
        let fits =
            |entry: &&Descriptor| !entry.has_platform() || entry.platform() == ("linux", "amd64");
        if let Some(entry) = entries.iter().find(fits) {
            return entry.digest();
        }
        let platforms =
            entries.iter().map(Descriptor::platform).map(|(os, arch)| format!("{os}/{arch}"));
        let problem =
            format!("it takes linux/amd64 from an index, and this one has {}", list(platforms));
        Err(self.refusal(
            &problem,
            "add an image for linux/amd64, or put one image's digest in the URL",
        ))
    }

    fn select_layer(
        self,
        manifest_type: Option<&str>,
        layers: &[Descriptor],
    ) -> Result<Selection, Error> {
        let is_docker = manifest_type == Some(IMAGE_MANIFEST_MEDIA_TYPE);
        let archive_type = if is_docker {
            IMAGE_DOCKER_LAYER_GZIP_MEDIA_TYPE
        } else {
            IMAGE_LAYER_GZIP_MEDIA_TYPE
        };
        let has_type = |layer: &Descriptor, wanted| layer.media_type.as_deref() == Some(wanted);
        if let Some(last) = layers.last().filter(|last| has_type(last, archive_type)) {
            return Ok(Selection::ArchiveLayer { digest: last.digest()?, size: last.size() });
        }
        let raw = layers.iter().find(|layer| has_type(layer, MODULE_LAYER_TYPE));
        if let Some(raw) = raw.filter(|_| layers.len() == 2 && !is_docker) {
            return raw.digest().map(Selection::RawLayer);
        }
        let types = layers.iter().map(|layer| layer.media_type.clone().unwrap_or("no type".into()));
        let problem = format!(
            "it takes a last layer of the type {archive_type}, or an OCI image of exactly two layers of which one is {MODULE_LAYER_TYPE}, and this image's layers are {}",
            list(types)
        );
        Err(self.refusal(&problem, REPACK))
    }

    /// Checks the resource's `sha256`, or else the URL's digest, against the image's manifest.
    fn check_digest(self, request: &Request, image: Digest) -> Result<(), Error> {
        let (problem, remedy) = match (request.pin, request.source.digest()) {
            (Some(pin), _) if pin != image => (
                format!("its sha256 means the digest of the image's manifest, never that of the index or the module, and {} is not that", pin.hex()),
                format!("if this is the right image, set sha256 to {}", image.hex()),
            ),
            (None, Some(named)) if named != image => (
                "it compares the URL's digest with that of the image's manifest, and the URL names an index".into(),
                format!("put {image} in the URL"),
            ),
            _ => return Ok(()),
        };
        Err(Error::new(
            Code::ChecksumMismatch,
            format!("{self} would refuse it: {problem}; {remedy}"),
        ))
    }

    fn refusal(self, problem: &str, remedy: &str) -> Error {
        Error::new(Code::IncompatibleModule, format!("{self} would refuse it: {problem}; {remedy}"))
    }
}

fn list(names: impl Iterator<Item = String>) -> String {
    format!("[{}]", printable(&names.collect::<Vec<_>>().join(", "), 600))
}

const REPACK: &str = "publish the module with `larder push FILE URL`, or as an image whose last layer \
     is a tar.gz of plugin.wasm alone";
