//! Opens a layout, and sorts the entries of its `index.json` into images and their signatures.

use std::{
    collections::{HashMap, HashSet},
    path::Path,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
};

use larder_cache::Digest;

use super::{
    CONTAINERD_NAME, Image, REF_NAME, URL,
    files::LayoutFiles,
    manifest::{LayoutDescriptor, LayoutManifest},
    naming,
};
use crate::{
    error::{Code, Error, printable},
    sources::oci::MAX_MANIFEST,
    verify::{Attachment, AttachmentKind, signed_digest},
};

/// An OCI image layout to import from: a directory, or a tar of one.
pub struct Layout {
    index: Arc<LayoutIndex>,
    images: Vec<LayoutDescriptor>,
}

pub(super) struct LayoutIndex {
    pub(super) files: LayoutFiles,
    /// The manifests that are attached to each digest.
    pub(super) attachments: HashMap<Digest, Vec<Digest>>,
    metadata_bytes: AtomicUsize,
}

impl LayoutIndex {
    /// Counts manifests and signatures against a limit for the whole import. The cache stores them
    /// for each name, and its own size limit does not cover them.
    pub(super) fn count_metadata(&self, bytes: usize) -> Result<(), Error> {
        let detail =
            "its images have more than 64 MiB of manifests and signatures; import fewer at once";
        let is_within = self.metadata_bytes.fetch_add(bytes, Ordering::Relaxed) <= 64 << 20;
        is_within.then_some(()).ok_or_else(|| Error::new(Code::TooLarge, detail))
    }
}

impl Layout {
    /// Opens the layout and reads its index. This blocks.
    pub fn open(path: &Path) -> Result<Self, Error> {
        Self::read(LayoutFiles::open(path)?)
    }

    /// The layout's images, each under the URL that the layout gives it.
    ///
    /// `name` is for layouts that give no URLs, or only tags. If it is a repository, all such
    /// images go there, each with its tag. If it is a whole URL, it picks the only image, or else
    /// the one with that name, tag or digest.
    pub fn images(&self, name: Option<&str>) -> Result<Vec<Result<Image, Error>>, Error> {
        let named = naming::assign(&self.images, name)?.into_iter().map(|named| {
            let (source, digest) = named?;
            Ok(Image { source, digest, index: self.index.clone() })
        });
        Ok(named.collect())
    }

    fn read(files: LayoutFiles) -> Result<Self, Error> {
        let index = LayoutManifest::parse(&files.index(MAX_MANIFEST)?).map_err(|error| {
            let cause = printable(&error.to_string(), 200);
            Error::new(Code::InvalidModule, format!("its index.json is damaged: {cause}"))
        })?;
        let mut summarizer =
            Summarizer { files: &files, seen: HashMap::new(), inner: HashSet::new() };
        let (mut images, mut attachments) = (Vec::new(), HashMap::<_, Vec<_>>::new());
        let mut expanded = HashSet::new();
        for entry in index.manifests.unwrap_or_default() {
            let tagged = tagged_subject(&entry);
            let Some(digest) = entry.digest() else {
                images.extend(tagged.is_none().then_some(entry));
                continue;
            };
            let ManifestSummary { subject, children, is_attachment } = summarizer.summary(digest);
            match tagged.or(subject.filter(|_| is_attachment || !has_name(&entry))) {
                Some(subject) if children.is_empty() => {
                    attachments.entry(subject).or_default().push(digest);
                }
                Some(subject) if expanded.insert(digest) => {
                    attachments.entry(subject).or_default().extend(children)
                }
                Some(_) => {}
                None if entry.annotation("kind") == Some("dev.cosignproject.cosign/atts") => {}
                None => images.push(entry),
            }
        }
        // oras also lists the entries of an index, and a tagged manifest may appear again without
        // its tag.
        let mut known = summarizer.inner;
        known.extend(images.iter().filter(|it| has_name(it)).filter_map(LayoutDescriptor::digest));
        images.retain(|it| has_name(it) || it.digest().is_none_or(|digest| known.insert(digest)));
        if images.is_empty() {
            return Err(Error::new(Code::NoModule, "its index.json lists no image"));
        }
        Ok(Self {
            index: Arc::new(LayoutIndex {
                files,
                attachments,
                metadata_bytes: AtomicUsize::new(0),
            }),
            images,
        })
    }
}

/// Reads each manifest once, however often it is listed.
struct Summarizer<'a> {
    files: &'a LayoutFiles,
    seen: HashMap<Digest, ManifestSummary>,
    /// The digests that some index lists as its entries.
    inner: HashSet<Digest>,
}

#[derive(Clone, Default)]
struct ManifestSummary {
    subject: Option<Digest>,
    /// The entries of an index, which may be referrers.
    children: Vec<Digest>,
    is_attachment: bool,
}

impl Summarizer<'_> {
    /// An unreadable manifest is treated as an image, whose import then says what is wrong.
    fn summary(&mut self, digest: Digest) -> ManifestSummary {
        let summary = self.seen.entry(digest).or_insert_with(|| {
            let text = self.files.manifest(digest, MAX_MANIFEST).unwrap_or_default();
            let manifest = LayoutManifest::parse(text.as_bytes()).unwrap_or_default();
            let attachment =
                Attachment::parse(&text).filter(|it| it.kind() <= AttachmentKind::Bundle);
            // `cosign save` gives a legacy signature neither a tag nor a subject.
            let signed = || {
                let payload = *attachment.as_ref()?.blobs().first()?;
                signed_digest(&self.files.document(payload, MAX_PAYLOAD).ok()?)
            };
            self.inner.extend(manifest.children());
            ManifestSummary {
                subject: manifest
                    .subject
                    .as_ref()
                    .and_then(LayoutDescriptor::digest)
                    .or_else(signed),
                children: manifest.children().take(MAX_REFERRERS).collect(),
                is_attachment: attachment.is_some(),
            }
        });
        summary.clone()
    }
}

/// The signed digest in one of cosign's tags, such as `sha256-<hex>.sig`.
fn tagged_subject(entry: &LayoutDescriptor) -> Option<Digest> {
    let tag = entry.annotation(REF_NAME)?.rsplit(':').next()?;
    let hex = tag.strip_prefix("sha256-")?.split('.').next()?;
    hex.parse().ok().filter(|_| entry.annotation(URL).is_none())
}

fn has_name(entry: &LayoutDescriptor) -> bool {
    [URL, CONTAINERD_NAME, REF_NAME].iter().any(|key| entry.annotation(key).is_some())
}

const MAX_PAYLOAD: usize = 16 << 10;
const MAX_REFERRERS: usize = 1000;
