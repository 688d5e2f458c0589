//! Fetches manifests and blobs from a registry, with retries.

use larder_cache::Digest;
use reqwest::header::{ACCEPT, HeaderMap};

use super::{Blob, RegistrySession, Repository, manifest::not_a_manifest};
use crate::{
    error::{Code, Error},
    net::{HttpReply, with_header},
    pull::{Downloadable, ExpectedBody, download},
    unpack::{BodyConsumer, Layer, LayerReader, is_html},
};

impl RegistrySession<'_> {
    /// The body is hashed, since `Docker-Content-Digest` may be absent or wrong.
    pub(super) async fn get_manifest(
        &mut self,
        path: &str,
        expected: Option<Digest>,
    ) -> Result<String, Error> {
        let result = self.document(path, MAX_MANIFEST).await;
        let (_, body) = result.map_err(|error| match error.code() {
            Code::NotFound => error.with_note("check the repository and the tag"),
            Code::AccessDenied if !matches!(error.status, Some(412 | 451)) => {
                error.with_note("check the repository's name and the login")
            }
            _ => error,
        })?;
        self.sees_repository = true;
        String::from_utf8(check_digest(body, expected)?)
            .map_err(|error| not_a_manifest(error.as_bytes(), "it is not UTF-8"))
    }

    /// The index or manifest that the reference itself names.
    pub(crate) async fn outermost_manifest(&mut self) -> Result<String, Error> {
        let reference = self.endpoint.reference.clone();
        self.manifest_at(&reference.selector(), reference.digest).await
    }

    pub(super) async fn document(
        &mut self,
        path: &str,
        limit: usize,
    ) -> Result<(HttpReply, Vec<u8>), Error> {
        let mut retries = self.endpoint.retries();
        loop {
            let attempt = async {
                let mut reply = self.get(path, accepting_manifests()).await?;
                reply.document(limit).await.map(|body| (reply, body))
            };
            match attempt.await {
                Ok(answer) => {
                    self.pull.stall_deadline.extend();
                    return Ok(answer);
                }
                Err(error) => retries.pause(error).await?,
            }
        }
    }

    pub(crate) async fn blob<C: BodyConsumer>(
        &mut self,
        digest: Digest,
        size: Option<u64>,
        consumer: C,
    ) -> Result<C::Output, Error> {
        let (pull, retries) = (self.pull, self.endpoint.retries());
        let mut remote = RemoteBlob { session: self, path: format!("blobs/{digest}") };
        download(pull, &mut remote, ExpectedBody { digest: Some(digest), size }, consumer, retries)
            .await
            .map_err(|error| error.during(format_args!("downloading the layer {digest}")))
    }
}

impl Repository for RegistrySession<'_> {
    const IS_LOCAL: bool = false;

    async fn manifest(&mut self, digest: Digest) -> Result<String, Error> {
        self.manifest_at(&digest.to_string(), Some(digest)).await
    }

    async fn layer(&mut self, blob: &Blob, reader: LayerReader) -> Result<Layer, Error> {
        self.blob(blob.digest, blob.size, reader).await
    }

    async fn small_blob(&mut self, digest: Digest, limit: usize) -> Result<Vec<u8>, Error> {
        check_digest(self.document(&format!("blobs/{digest}"), limit).await?.1, Some(digest))
    }

    async fn attachments(&mut self, subject: Digest, found: &mut Vec<String>) -> Result<(), Error> {
        self.find_attachments(subject, found).await
    }
}

pub(super) fn accepting_manifests() -> HeaderMap {
    with_header(HeaderMap::new(), ACCEPT, MANIFEST_TYPES)
}

fn check_digest(body: Vec<u8>, expected: Option<Digest>) -> Result<Vec<u8>, Error> {
    let actual = Digest::of(&body);
    match expected.filter(|expected| *expected != actual) {
        None => Ok(body),
        Some(_) if is_html(&body) => Err(not_a_manifest(&body, "it is HTML")),
        Some(expected) => Err(Error::new(
            Code::ChecksumMismatch,
            format!(
                "asked for {expected}, the registry sent {actual}; check it, and any proxy in between"
            ),
        )),
    }
}

struct RemoteBlob<'a, 'b> {
    session: &'a mut RegistrySession<'b>,
    path: String,
}

impl Downloadable for RemoteBlob<'_, '_> {
    async fn open(&mut self, range: HeaderMap) -> Result<HttpReply, Error> {
        self.session.get(&self.path, range).await
    }
}

/// The Distribution registry answers 404 for a type that is not listed.
const MANIFEST_TYPES: &str = "application/vnd.oci.image.manifest.v1+json, \
    application/vnd.oci.image.index.v1+json, \
    application/vnd.docker.distribution.manifest.v2+json, \
    application/vnd.docker.distribution.manifest.list.v2+json, */*";
/// The same limit as containerd's.
pub(crate) const MAX_MANIFEST: usize = 4 << 20;
