//! Reads manifests and indexes by their fields, whatever media type they state, and chooses what to
//! download.

use std::collections::HashSet;

use larder_cache::Digest;
use serde::Deserialize;
use serde_json::Number;

use crate::{
    error::{Code, Error, printable},
    module_image::MODULE_LAYER_TYPE,
    unpack::{LayerRole, is_html},
};

pub(crate) enum Manifest {
    /// An index, and the digest of the entry to follow.
    Index(Digest),
    /// An image, and the layers that may hold the module, topmost first.
    Image(Vec<Blob>),
}

/// A layer that may hold the module.
pub(crate) struct Blob {
    pub(crate) digest: Digest,
    pub(crate) size: Option<u64>,
    pub(super) role: LayerRole,
    /// Whether this is the image's last layer.
    pub(super) is_last: bool,
}

impl Manifest {
    pub(crate) fn parse(text: &str, max_module_size: u64) -> Result<Self, Error> {
        match RawManifest::parse(text)? {
            RawManifest { layers: Some(layers), .. } if !layers.is_empty() => {
                choose_layers(&layers, max_module_size).map(Self::Image)
            }
            RawManifest { manifests: Some(entries), .. } => choose_entry(&entries).map(Self::Index),
            RawManifest { schema_version: Some(1), .. } => Err(no_module(
                "the manifest has the obsolete schema 1; push the image again with a current tool",
            )),
            RawManifest { schema_version: Some(_), .. } => {
                Err(no_module("the image has no layers").with_note(media_types(text)))
            }
            _ => Err(not_a_manifest(text.as_bytes(), "it lists neither layers nor manifests")),
        }
    }
}

/// Says what kind of artifact a manifest describes, for one that holds no module.
pub(super) fn media_types(text: &str) -> String {
    let document = RawManifest::parse(text).unwrap_or_default();
    let of_config = document.config.as_ref().and_then(|config| config.media_type.as_deref());
    let own = [document.artifact_type.as_deref(), of_config];
    let of_layers = document.layers.iter().flatten().map(|layer| layer.media_type.as_deref());
    let mut seen = HashSet::new();
    let all: Vec<_> =
        own.into_iter().chain(of_layers).flatten().filter(|it| seen.insert(*it)).collect();
    match all[..] {
        [] => "it names no media type".into(),
        _ => format!("its media types are {}", printable(&all.join(", "), 600)),
    }
}

/// The error for a body that is no manifest. It usually comes from a proxy or a login page in front
/// of the registry, so it counts as an outage.
pub(super) fn not_a_manifest(body: &[u8], problem: &str) -> Error {
    let detail = if is_html(body) {
        "the answer is an HTML page, perhaps a login page; check the host, and any proxy in between"
            .to_owned()
    } else {
        format!("the answer is not a manifest: {}", printable(problem, 200))
    };
    Error::new(Code::Unavailable, detail)
}

fn choose_entry(entries: &[Descriptor]) -> Result<Digest, Error> {
    let images = entries.iter().filter(|entry| !entry.is_attestation());
    match images.min_by_key(|entry| entry.platform_rank()) {
        Some(entry) => entry.digest(),
        None => {
            Err(no_module(format!("the index lists no image, and {} attestations", entries.len())))
        }
    }
}

fn choose_layers(layers: &[Descriptor], max_module_size: u64) -> Result<Vec<Blob>, Error> {
    if layers.len() > MAX_LAYERS {
        return Err(Error::new(
            Code::TooLarge,
            format!("the image has more than {MAX_LAYERS} layers"),
        ));
    }
    let mut modules: Vec<&Descriptor> =
        layers.iter().filter(|layer| layer.is_typed_as_module()).collect();
    if modules.is_empty() {
        modules = layers.iter().filter(|layer| layer.file_name().ends_with(".wasm")).collect();
    }
    if modules.iter().any(|layer| layer.file_name() == "plugin.wasm") {
        modules.retain(|layer| layer.file_name() == "plugin.wasm");
    }
    modules.dedup_by_key(|layer| &layer.digest);
    let blob = |layer: &Descriptor, role| {
        let is_last = layers.last().is_some_and(|last| last.digest == layer.digest);
        Ok(Blob { digest: layer.digest()?, size: layer.size(), role, is_last })
    };
    match modules[..] {
        [] => {
            layers.iter().rev().map(|layer| blob(layer, LayerRole::Layer(layer.label()))).collect()
        }
        [module] => match module.size() {
            Some(size) if size > max_module_size && module.is_typed_as_module() => Err(Error::new(
                Code::TooLarge,
                format!(
                    "the module has {size} bytes, and the limit is {max_module_size}; raise maxModuleSize if that is expected"
                ),
            )),
            _ => Ok(vec![blob(module, LayerRole::Module)?]),
        },
        _ => {
            let labels = printable(
                &modules.iter().map(|layer| layer.label()).collect::<Vec<_>>().join(", "),
                1000,
            );
            Err(no_module(format!(
                "the image holds several modules ({labels}); name one plugin.wasm, or push them apart"
            )))
        }
    }
}

fn no_module(detail: impl Into<String>) -> Error {
    Error::new(Code::NoModule, detail)
}

/// An index or a manifest. Every field is optional, since some tools leave out a config, a media
/// type or a size, or write `null`. `oci-client`'s types would refuse those.
#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct RawManifest {
    schema_version: Option<u64>,
    pub(crate) media_type: Option<String>,
    artifact_type: Option<String>,
    config: Option<Config>,
    pub(crate) manifests: Option<Vec<Descriptor>>,
    pub(crate) layers: Option<Vec<Descriptor>>,
}

impl RawManifest {
    pub(crate) fn parse(text: &str) -> Result<Self, Error> {
        serde_json::from_str(text.trim_start_matches('\u{feff}'))
            .map_err(|error| not_a_manifest(text.as_bytes(), &error.to_string()))
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Config {
    media_type: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Descriptor {
    /// Parsed only if chosen, since other entries may use other algorithms.
    digest: String,
    pub(crate) media_type: Option<String>,
    size: Option<Number>,
    platform: Option<Box<Platform>>,
    annotations: Option<Box<Annotations>>,
}

#[derive(Deserialize)]
struct Platform {
    os: Option<String>,
    architecture: Option<String>,
}

#[derive(Deserialize)]
struct Annotations {
    #[serde(rename = "org.opencontainers.image.title")]
    title: Option<String>,
    #[serde(rename = "vnd.docker.reference.type")]
    reference_type: Option<String>,
}

impl Descriptor {
    pub(crate) fn digest(&self) -> Result<Digest, Error> {
        self.digest.parse().map_err(|_| {
            no_module(format!(
                "the manifest names `{}`, which is not a SHA-256 digest",
                printable(&self.digest, 80)
            ))
        })
    }

    pub(crate) fn size(&self) -> Option<u64> {
        self.size.as_ref()?.as_u64().filter(|size| *size > 0)
    }

    fn title(&self) -> Option<&str> {
        self.annotations.as_ref()?.title.as_deref()
    }

    fn file_name(&self) -> &str {
        self.title().and_then(|title| title.rsplit('/').next()).unwrap_or_default()
    }

    fn label(&self) -> String {
        self.title().map_or_else(|| format!("layer {}", self.digest), str::to_owned)
    }

    fn is_typed_as_module(&self) -> bool {
        self.media_type.as_deref().is_some_and(|media_type| MODULE_TYPES.contains(&media_type))
    }

    /// The operating system and the architecture.
    pub(crate) fn platform(&self) -> (&str, &str) {
        self.platform.as_ref().map_or(("", ""), |platform| {
            (
                platform.os.as_deref().unwrap_or_default(),
                platform.architecture.as_deref().unwrap_or_default(),
            )
        })
    }

    pub(crate) fn has_platform(&self) -> bool {
        self.platform.is_some()
    }

    /// Lower is better. An image for `wasip2` or `js` seldom holds what a proxy can load.
    fn platform_rank(&self) -> u8 {
        match self.platform() {
            ("wasip1", _) => 0,
            // The older name of the same platform.
            ("wasi", _) => 1,
            ("linux", "amd64") => 2,
            (os, architecture) if os.starts_with("wasi") || architecture.starts_with("wasm") => 3,
            _ => 4,
        }
    }

    fn is_attestation(&self) -> bool {
        let kind =
            self.annotations.as_ref().and_then(|annotations| annotations.reference_type.as_deref());
        self.platform() == ("unknown", "unknown") || kind == Some("attestation-manifest")
    }
}

const MODULE_TYPES: [&str; 3] =
    ["application/wasm", MODULE_LAYER_TYPE, oci_client::manifest::WASM_LAYER_MEDIA_TYPE];
/// Docker allows 127 layers.
const MAX_LAYERS: usize = 256;
