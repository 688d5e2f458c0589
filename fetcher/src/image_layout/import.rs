//! Imports an image from a layout, with the same code as a pull from a registry.

use std::{collections::HashSet, sync::Arc};

use larder_cache::{Digest, Provenance, Store};

use super::index::LayoutIndex;
use crate::{
    blocking::blocking,
    error::{Code, Error},
    fetcher::Fetcher,
    pull::CachedModule,
    request::{Answer, Request, Source},
    sources::oci::{Blob, MAX_MANIFEST, Repository, pull_image},
    unpack::{BodyConsumer, Layer, LayerReader},
    verify::{Attachment, AttachmentKind, MAX_SIGNATURE_BYTES},
};

/// An image in a [`Layout`](super::Layout).
#[derive(Clone)]
pub struct Image {
    pub(super) source: Source,
    pub(super) digest: Digest,
    pub(super) index: Arc<LayoutIndex>,
}

impl Image {
    /// The URL that the image is imported under.
    pub fn source(&self) -> &Source {
        &self.source
    }
}

impl Fetcher {
    /// Points the image's URL at its module, after the checks of a pull. It makes no request.
    pub async fn import(&self, image: &Image, pin: Option<Digest>) -> Result<Answer, Error> {
        let request = Request { pin, ..Request::new(image.source.clone()) };
        self.context.check_request(&request)?;
        if let Some(named) = image.source.digest().filter(|named| *named != image.digest) {
            let detail = format!("the URL names {named}, and the layout has {}", image.digest);
            return Err(Error::new(Code::ChecksumMismatch, detail));
        }
        let (pull, mut image) = (self.unshared_pull(&request), image.clone());
        let imported = pull.with_lock(request.source.name().key(), async {
            let (signature_policy, wanted) =
                (self.context.signature_policy.clone(), request.clone());
            let find = move |store: &Store| match store.entry(wanted.source.name()) {
                Some(entry)
                    if !wanted.source.may_print_as(&entry.label) && wanted.source.is_redacted() =>
                {
                    Err(Error::new(
                        Code::InvalidRequest,
                        "the layout gives it the key of another URL",
                    ))
                }
                _ => CachedModule::find(store, &signature_policy, &wanted, |_| false),
            };
            let cached = pull.with_store(find).await?;
            let text = image.manifest(image.digest).await?;
            pull_image(&pull, &mut image, text, Provenance::default(), cached.as_ref()).await
        });
        self.context.recheck(imported.await?).await
    }
}

impl Repository for Image {
    const IS_LOCAL: bool = true;

    async fn manifest(&mut self, digest: Digest) -> Result<String, Error> {
        let index = self.index.clone();
        let text = blocking(move || index.files.manifest(digest, MAX_MANIFEST)).await?;
        self.index.count_metadata(text.len())?;
        // `pull_image` would report a malformed manifest as an outage, which a layout cannot have.
        match super::manifest::LayoutManifest::parse(text.as_bytes()) {
            Ok(manifest) if manifest.manifests.is_some() || manifest.layers.is_some() => Ok(text),
            _ => Err(Error::new(Code::NoModule, format!("{digest} is no index and no manifest"))),
        }
    }

    async fn layer(&mut self, blob: &Blob, reader: LayerReader) -> Result<Layer, Error> {
        let (index, digest) = (self.index.clone(), blob.digest);
        blocking(move || index.files.read(digest, reader.limit(), |blob| reader.read(blob))).await
    }

    async fn small_blob(&mut self, digest: Digest, limit: usize) -> Result<Vec<u8>, Error> {
        let index = self.index.clone();
        let blob = blocking(move || index.files.document(digest, limit)).await?;
        self.index.count_metadata(blob.len()).map(|()| blob)
    }

    async fn attachments(&mut self, subject: Digest, found: &mut Vec<String>) -> Result<(), Error> {
        let (mut seen, mut size, mut other, mut outcome) = (HashSet::new(), 0, None, Ok(()));
        let attached = self.index.attachments.get(&subject).cloned().unwrap_or_default();
        for digest in attached.into_iter().filter(|digest| seen.insert(*digest)) {
            let text = match self.manifest(digest).await {
                Ok(text) => text,
                Err(error) => {
                    outcome = outcome.and(if error.code() == Code::NotFound {
                        Ok(())
                    } else {
                        Err(error)
                    });
                    continue;
                }
            };
            size += text.len();
            if size > MAX_SIGNATURE_BYTES {
                let detail =
                    format!("what is attached to {subject} has over {MAX_SIGNATURE_BYTES} bytes");
                return Err(Error::new(Code::TooLarge, detail));
            }
            match Attachment::parse(&text).map(|attachment| attachment.kind()) {
                Some(AttachmentKind::Legacy | AttachmentKind::Bundle) => found.push(text),
                Some(AttachmentKind::Unverifiable(_)) => other = Some(text),
                _ => {}
            }
        }
        found.extend(other.filter(|_| found.is_empty()));
        outcome
    }
}
