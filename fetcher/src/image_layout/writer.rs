//! Writes a layout as a tar. The same contents give the same bytes. All of this blocks.

use std::{
    collections::{HashMap, HashSet},
    fs::File,
    io::{self, BufWriter, Read},
};

use larder_cache::Digest;
use serde_json::json;

use super::{
    CONTAINERD_NAME, KEY, REF_NAME, URL,
    manifest::{INDEX, LayoutDescriptor, LayoutManifest},
};
use crate::{
    request::{Request, Source},
    sources::oci::referrers_tag,
};

pub(super) struct LayoutWriter {
    archive: tar::Builder<BufWriter<File>>,
    blobs: HashSet<Digest>,
    images: Vec<(Request, LayoutDescriptor)>,
    /// Each with its subject, newest first.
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
        self.images.push((request, LayoutDescriptor::of_manifest(outermost)));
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
        for (((_, descriptor), source), tag) in self.images.iter().zip(&sources).zip(&tags) {
            let url = source.to_string();
            let key = source.is_redacted().then(|| source.name().key().to_string());
            let descriptor = (descriptor.clone().annotated(REF_NAME, Some(tag.clone())))
                .annotated(CONTAINERD_NAME, url.strip_prefix("oci://").map(Into::into));
            entries.push(descriptor.annotated(URL, Some(url)).annotated(KEY, key));
        }
        // Under the tags that cosign looks at, so that any tool can push them on.
        let (mut tagged, mut referrers) = (HashSet::new(), std::collections::BTreeMap::new());
        for (subject, manifest) in &self.signatures {
            let descriptor = LayoutDescriptor::of_manifest(manifest);
            let parsed = LayoutManifest::parse(manifest.as_bytes()).unwrap_or_default();
            if parsed.subject.is_some() {
                let referrer =
                    LayoutDescriptor { annotations: parsed.annotations, ..descriptor.clone() };
                referrers.entry(*subject).or_insert_with(Vec::new).push(referrer);
                entries.push(descriptor);
            } else {
                let tag = tagged.insert(*subject).then(|| referrers_tag(*subject) + ".sig");
                entries.push(descriptor.annotated(REF_NAME, tag));
            }
        }
        for (subject, referrers) in referrers {
            let text = index(&referrers);
            self.document(&text)?;
            entries.push(
                LayoutDescriptor::of_manifest(&text)
                    .annotated(REF_NAME, Some(referrers_tag(subject))),
            );
        }
        self.text("index.json", &index(&entries))?;
        self.archive.into_inner()?.into_inner()?.sync_all()?;
        Ok(tags)
    }

    /// Pins can choose several images under one URL. The URL goes to the one without a pin, or else
    /// to the first, and the others go by their digests.
    fn sources(&self) -> Vec<Source> {
        let mut owners = HashMap::new();
        let unpinned = self.images.iter().filter(|(request, _)| request.pin.is_none());
        for (request, image) in unpinned.chain(&self.images) {
            owners.entry(request.source.name().key()).or_insert(&image.digest);
        }
        let source = |(Request { source, .. }, image): &(Request, LayoutDescriptor)| {
            let other = image.digest().filter(|_| *owners[&source.name().key()] != image.digest);
            other.and_then(|digest| source.at(digest)).unwrap_or_else(|| source.clone())
        };
        self.images.iter().map(source).collect()
    }

    fn text(&mut self, name: &str, text: &str) -> io::Result<()> {
        self.archive.append_data(&mut header(text.len() as u64, 0o644), name, text.as_bytes())
    }
}

fn index(entries: &[LayoutDescriptor]) -> String {
    json!({"schemaVersion": 2, "mediaType": INDEX, "manifests": entries}).to_string()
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

/// Other tools pick an image by its tag, so each needs its own.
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
