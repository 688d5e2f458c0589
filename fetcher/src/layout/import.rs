//! An import is a pull whose repository is a layout.

use std::{collections::HashSet, sync::Arc};

use larder_cache::{Digest, Provenance, Store};

use super::catalogue::Catalogue;
use crate::{
    Answer, Code, Error, Fetcher, Request, Source, blocking,
    cached::Cached,
    download::Consumer,
    oci::{Blob, MAX_MANIFEST, Repository, take},
    pull::Pull,
    signatures::{Attachment, Kind, MAX_EVIDENCE},
    unpack::{Layer, LayerReader},
};

/// An image in a [`Layout`](super::Layout).
#[derive(Clone)]
pub struct Image {
    pub(super) source: Source,
    pub(super) digest: Digest,
    pub(super) catalogue: Arc<Catalogue>,
}

impl Image {
    /// The URL that it is imported under.
    pub fn source(&self) -> &Source {
        &self.source
    }
}

impl Fetcher {
    /// Points the image's URL at its module, after the checks of a pull. It makes no request.
    pub async fn import(&self, image: &Image, pin: Option<Digest>) -> Result<Answer, Error> {
        let request = Request { pin, ..Request::new(image.source.clone()) };
        self.0.allow(&request)?;
        if let Some(named) = image.source.digest().filter(|named| *named != image.digest) {
            let detail = format!("the URL names {named}, and the layout has {}", image.digest);
            return Err(Error::new(Code::ChecksumMismatch, detail));
        }
        let (pull, mut image) = (Pull::apart(&self.0, &request), image.clone());
        let imported = pull.exclusively(request.source.name().key(), async {
            let (rules, wanted) = (self.0.rules.clone(), request.clone());
            let find = move |store: &Store| match store.entry(wanted.source.name()) {
                Some(entry)
                    if !wanted.source.may_print_as(&entry.label) && wanted.source.is_redacted() =>
                {
                    Err(Error::new(
                        Code::InvalidRequest,
                        "the layout gives it the key of another URL",
                    ))
                }
                _ => Cached::find(store, &rules, &wanted, |_| false),
            };
            let cached = pull.on_store(find).await?;
            let text = image.manifest(image.digest).await?;
            take(&pull, &mut image, text, Provenance::default(), cached.as_ref()).await
        });
        self.0.release(imported.await?).await
    }
}

impl Repository for Image {
    const IS_LOCAL: bool = true;

    async fn manifest(&mut self, digest: Digest) -> Result<String, Error> {
        let catalogue = self.catalogue.clone();
        let text = blocking(move || catalogue.files.manifest(digest, MAX_MANIFEST)).await?;
        self.catalogue.spend(text.len())?;
        // From a registry the same would be an outage.
        match super::parts::Parts::parse(text.as_bytes()) {
            Ok(parts) if parts.manifests.is_some() || parts.layers.is_some() => Ok(text),
            _ => Err(Error::new(Code::NoModule, format!("{digest} is no index and no manifest"))),
        }
    }

    async fn layer(&mut self, blob: &Blob, reader: LayerReader) -> Result<Layer, Error> {
        let (catalogue, digest) = (self.catalogue.clone(), blob.digest);
        blocking(move || catalogue.files.read(digest, reader.limit(), |blob| reader.read(blob)))
            .await
    }

    async fn small_blob(&mut self, digest: Digest, limit: usize) -> Result<Vec<u8>, Error> {
        let catalogue = self.catalogue.clone();
        let blob = blocking(move || catalogue.files.document(digest, limit)).await?;
        self.catalogue.spend(blob.len()).map(|()| blob)
    }

    async fn attachments(&mut self, subject: Digest, found: &mut Vec<String>) -> Result<(), Error> {
        let (mut seen, mut size, mut other, mut outcome) = (HashSet::new(), 0, None, Ok(()));
        let attached = self.catalogue.attachments.get(&subject).cloned().unwrap_or_default();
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
            if size > MAX_EVIDENCE {
                let detail = format!("what is attached to {subject} has over {MAX_EVIDENCE} bytes");
                return Err(Error::new(Code::TooLarge, detail));
            }
            match Attachment::parse(&text).map(|attachment| attachment.kind()) {
                Some(Kind::Legacy | Kind::Bundle) => found.push(text),
                Some(Kind::Unverifiable(_)) => other = Some(text),
                _ => {}
            }
        }
        found.extend(other.filter(|_| found.is_empty()));
        outcome
    }
}
