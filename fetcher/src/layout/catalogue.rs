//! Sorts what a layout's index lists into images and their signatures.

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
    files::Files,
    naming,
    parts::{Descriptor, Parts},
};
use crate::{
    Code, Error,
    error::printable,
    oci::MAX_MANIFEST,
    signatures::{Attachment, Kind, signed_digest},
};

/// An OCI image layout to import from: a directory, or a tar of one.
pub struct Layout {
    catalogue: Arc<Catalogue>,
    images: Vec<Descriptor>,
}

pub(super) struct Catalogue {
    pub(super) files: Files,
    /// The manifests that are attached to each digest.
    pub(super) attachments: HashMap<Digest, Vec<Digest>>,
    spent: AtomicUsize,
}

impl Catalogue {
    /// The cache keeps manifests and signatures for each name, and its size limit does not count them.
    pub(super) fn spend(&self, bytes: usize) -> Result<(), Error> {
        let detail =
            "its images have more than 64 MiB of manifests and signatures; import fewer at once";
        let is_within = self.spent.fetch_add(bytes, Ordering::Relaxed) <= 64 << 20;
        is_within.then_some(()).ok_or_else(|| Error::new(Code::TooLarge, detail))
    }
}

impl Layout {
    /// Reads its index. This blocks.
    pub fn open(path: &Path) -> Result<Self, Error> {
        Self::read(Files::open(path)?)
    }

    /// Its images, each under the URL that the layout gives it.
    ///
    /// `name` is for layouts that give none, or only tags. A repository takes all such images, each
    /// with its tag. A whole URL takes the only image, or else the one with that name, tag or digest.
    pub fn images(&self, name: Option<&str>) -> Result<Vec<Result<Image, Error>>, Error> {
        let named = naming::assign(&self.images, name)?.into_iter().map(|named| {
            let (source, digest) = named?;
            Ok(Image { source, digest, catalogue: self.catalogue.clone() })
        });
        Ok(named.collect())
    }

    fn read(files: Files) -> Result<Self, Error> {
        let index = Parts::parse(&files.index(MAX_MANIFEST)?).map_err(|error| {
            let cause = printable(&error.to_string(), 200);
            Error::new(Code::InvalidModule, format!("its index.json is damaged: {cause}"))
        })?;
        let mut sorter = Sorter { files: &files, seen: HashMap::new(), inner: HashSet::new() };
        let (mut images, mut attachments) = (Vec::new(), HashMap::<_, Vec<_>>::new());
        let mut expanded = HashSet::new();
        for entry in index.manifests.unwrap_or_default() {
            let tagged = tagged_subject(&entry);
            let Some(digest) = entry.digest() else {
                images.extend(tagged.is_none().then_some(entry));
                continue;
            };
            let Shape { subject, children, is_attachment } = sorter.shape(digest);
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
        // oras also lists what an index holds, and a tagged manifest may appear without its tag.
        let mut known = sorter.inner;
        known.extend(images.iter().filter(|it| has_name(it)).filter_map(Descriptor::digest));
        images.retain(|it| has_name(it) || it.digest().is_none_or(|digest| known.insert(digest)));
        if images.is_empty() {
            return Err(Error::new(Code::NoModule, "its index.json lists no image"));
        }
        Ok(Self {
            catalogue: Arc::new(Catalogue { files, attachments, spent: AtomicUsize::new(0) }),
            images,
        })
    }
}

/// Reads each manifest once, however often it is listed.
struct Sorter<'a> {
    files: &'a Files,
    seen: HashMap<Digest, Shape>,
    inner: HashSet<Digest>,
}

#[derive(Clone, Default)]
struct Shape {
    subject: Option<Digest>,
    /// Of an index, as far as they can matter as its referrers.
    children: Vec<Digest>,
    is_attachment: bool,
}

impl Sorter<'_> {
    /// One that cannot be read looks like an image, whose import then says what is wrong.
    fn shape(&mut self, digest: Digest) -> Shape {
        let shape = self.seen.entry(digest).or_insert_with(|| {
            let text = self.files.manifest(digest, MAX_MANIFEST).unwrap_or_default();
            let parts = Parts::parse(text.as_bytes()).unwrap_or_default();
            let attachment = Attachment::parse(&text).filter(|it| it.kind() <= Kind::Bundle);
            // `cosign save` gives a legacy signature neither a tag nor a subject.
            let signed = || {
                let payload = *attachment.as_ref()?.blobs().first()?;
                signed_digest(&self.files.document(payload, MAX_PAYLOAD).ok()?)
            };
            self.inner.extend(parts.children());
            Shape {
                subject: parts.subject.as_ref().and_then(Descriptor::digest).or_else(signed),
                children: parts.children().take(MAX_REFERRERS).collect(),
                is_attachment: attachment.is_some(),
            }
        });
        shape.clone()
    }
}

/// From cosign's tags, such as `sha256-<hex>.sig`.
fn tagged_subject(entry: &Descriptor) -> Option<Digest> {
    let tag = entry.annotation(REF_NAME)?.rsplit(':').next()?;
    let hex = tag.strip_prefix("sha256-")?.split('.').next()?;
    hex.parse().ok().filter(|_| entry.annotation(URL).is_none())
}

fn has_name(entry: &Descriptor) -> bool {
    [URL, CONTAINERD_NAME, REF_NAME].iter().any(|key| entry.annotation(key).is_some())
}

const MAX_PAYLOAD: usize = 16 << 10;
const MAX_REFERRERS: usize = 1000;
