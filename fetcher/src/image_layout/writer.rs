//! Writes a layout as a tar. The same contents give the same bytes. Every method here blocks.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    fs::File,
    io::{self, BufWriter, Read},
};

use larder_cache::Digest;
use oci_client::manifest::{
    ImageIndexEntry, OCI_IMAGE_INDEX_MEDIA_TYPE, OCI_IMAGE_MEDIA_TYPE, OciImageIndex,
};
use serde::Serialize;
use serde_json::json;

use super::{CONTAINERD_NAME, KEY, REF_NAME, URL, manifest::LayoutManifest};
use crate::{
    request::{Request, Source},
    sources::oci::referrers_tag,
};

pub(super) struct LayoutWriter {
    archive: tar::Builder<BufWriter<File>>,
    blobs: HashSet<Digest>,
    images: Vec<(Request, ImageIndexEntry)>,
    /// The signatures' manifests, each with the digest that it signs, newest first.
    signatures: Vec<(Digest, String)>,
}

impl LayoutWriter {
    pub(super) fn new(file: File) -> io::Result<Self> {
        let archive = tar::Builder::new(BufWriter::new(file));
        let (blobs, images, signatures) = Default::default();
        let mut writer = Self { archive, blobs, images, signatures };
        writer.text("oci-layout", r#"{"imageLayoutVersion":"1.0.0"}"#)?;
        for folder in ["blobs/", "blobs/sha256/"] {
            let mut header = header(0, 0o755);
            header.set_entry_type(tar::EntryType::Directory);
            writer.archive.append_data(&mut header, folder, io::empty())?;
        }
        Ok(writer)
    }

    pub(super) fn has(&self, digest: &Digest) -> bool {
        self.blobs.contains(digest)
    }

    pub(super) fn blob(&mut self, digest: Digest, size: u64, bytes: impl Read) -> io::Result<()> {
        if !self.blobs.insert(digest) {
            return Ok(());
        }
        let path = format!("blobs/sha256/{}", digest.hex());
        self.archive.append_data(&mut header(size, 0o644), path, bytes)
    }

    pub(super) fn document(&mut self, text: &str) -> io::Result<()> {
        self.blob(Digest::of(text), text.len() as u64, text.as_bytes())
    }

    pub(super) fn list(&mut self, request: Request, outermost: &str) {
        self.images.push((request, index_entry(outermost)));
    }

    pub(super) fn attach(&mut self, subject: Digest, manifest: String) {
        if !self.signatures.iter().any(|known| (known.0, &known.1) == (subject, &manifest)) {
            self.signatures.push((subject, manifest));
        }
    }

    /// Returns each image's tag.
    pub(super) fn finish(mut self) -> io::Result<Vec<String>> {
        let sources = self.sources();
        let (tags, mut entries) = (tags(&sources), Vec::new());
        for (((_, image), source), tag) in self.images.iter().zip(&sources).zip(&tags) {
            let url = source.to_string();
            let annotations = [
                (REF_NAME, Some(tag.clone())),
                (CONTAINERD_NAME, url.strip_prefix("oci://").map(Into::into)),
                (URL, Some(url)),
                (KEY, source.is_redacted().then(|| source.name().key().to_string())),
            ];
            entries.push(annotated(image.clone(), annotations));
        }
        // Signatures get the tags that cosign looks at, so that any tool can push them on.
        let (mut tagged, mut referrers) = (HashSet::new(), BTreeMap::new());
        for (subject, manifest) in &self.signatures {
            let entry = index_entry(manifest);
            let parsed = LayoutManifest::parse(manifest.as_bytes()).unwrap_or_default();
            if parsed.subject.is_some() {
                let referrer = ImageIndexEntry { annotations: parsed.annotations, ..entry.clone() };
                referrers.entry(*subject).or_insert_with(Vec::new).push(referrer);
                entries.push(entry);
            } else {
                let tag = tagged.insert(*subject).then(|| referrers_tag(*subject) + ".sig");
                entries.push(annotated(entry, [(REF_NAME, tag)]));
            }
        }
        for (subject, referrers) in referrers {
            let text = index(referrers);
            self.document(&text)?;
            entries.push(annotated(index_entry(&text), [(REF_NAME, Some(referrers_tag(subject)))]));
        }
        self.text("index.json", &index(entries))?;
        self.archive.into_inner()?.into_inner()?.sync_all()?;
        Ok(tags)
    }

    /// The URL of each image. Pins can select several images under one URL. The image without a
    /// pin, or else the first, keeps that URL, and the others are named by their digests.
    fn sources(&self) -> Vec<Source> {
        let mut owners = HashMap::new();
        let unpinned = self.images.iter().filter(|(request, _)| request.pin.is_none());
        for (request, image) in unpinned.chain(&self.images) {
            owners.entry(request.source.name().key()).or_insert(&image.digest);
        }
        let source = |(Request { source, .. }, image): &(Request, ImageIndexEntry)| {
            let other =
                image.digest.parse().ok().filter(|_| *owners[&source.name().key()] != image.digest);
            other.and_then(|digest| source.at(digest)).unwrap_or_else(|| source.clone())
        };
        self.images.iter().map(source).collect()
    }

    fn text(&mut self, name: &str, text: &str) -> io::Result<()> {
        self.archive.append_data(&mut header(text.len() as u64, 0o644), name, text.as_bytes())
    }
}

/// Serialises with sorted keys, as every release has, so that the digests in an export stay the same.
pub(super) fn sorted_json(document: impl Serialize) -> String {
    let mut value = json!(document);
    value.sort_all_objects();
    value.to_string()
}

fn index(manifests: Vec<ImageIndexEntry>) -> String {
    sorted_json(OciImageIndex {
        schema_version: 2,
        media_type: Some(OCI_IMAGE_INDEX_MEDIA_TYPE.into()),
        manifests,
        artifact_type: None,
        annotations: None,
    })
}

/// The descriptor of the index or manifest `text`.
fn index_entry(text: &str) -> ImageIndexEntry {
    let parsed = LayoutManifest::parse(text.as_bytes()).unwrap_or_default();
    let by_shape =
        if parsed.manifests.is_some() { OCI_IMAGE_INDEX_MEDIA_TYPE } else { OCI_IMAGE_MEDIA_TYPE };
    ImageIndexEntry {
        media_type: parsed.media_type.unwrap_or(by_shape.into()),
        digest: Digest::of(text).to_string(),
        size: text.len() as i64,
        platform: None,
        annotations: None,
        artifact_type: parsed.artifact_type,
    }
}

/// Adds the annotations that have a value.
fn annotated<const N: usize>(
    mut entry: ImageIndexEntry,
    annotations: [(&str, Option<String>); N],
) -> ImageIndexEntry {
    for (key, value) in annotations {
        if let Some(value) = value {
            entry.annotations.get_or_insert_default().insert(key.into(), value);
        }
    }
    entry
}

fn header(size: u64, mode: u32) -> tar::Header {
    let mut header = tar::Header::new_ustar();
    header.set_size(size);
    header.set_mode(mode);
    header.set_uid(0);
    header.set_gid(0);
    header.set_mtime(0);
    header
}

/// Gives each image a distinct tag, since other tools pick an image by its tag.
fn tags(sources: &[Source]) -> Vec<String> {
    let own = |source: &Source| source.reference()?.tag.clone();
    let mut uses = HashMap::new();
    for tag in sources.iter().filter_map(own) {
        *uses.entry(tag).or_insert(0) += 1;
    }
    let mut taken: HashSet<_> = uses.keys().cloned().collect();
    let tag = |source: &Source| {
        own(source).filter(|tag| uses[tag] == 1).unwrap_or_else(|| {
            let url = source.to_string();
            let name = url.split('?').next().and_then(|url| url.rsplit('/').next());
            let words = name.unwrap_or_default().split('@').next().unwrap_or_default();
            let words =
                words.split(|c: char| !c.is_ascii_alphanumeric()).filter(|it| !it.is_empty());
            let mut name = words.collect::<Vec<_>>().join("-");
            name.truncate(100);
            let name = if name.is_empty() { "module".into() } else { name };
            let numbered = (2..).map(|number| format!("{name}-{number}"));
            let mut candidates = [name.clone()].into_iter().chain(numbered);
            candidates.find(|tag| taken.insert(tag.clone())).unwrap_or_default()
        })
    };
    sources.iter().map(tag).collect()
}
