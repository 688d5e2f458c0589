//! Copies one image into an export. The cache has its manifests, module and signatures, and the
//! registry is asked for the rest by digest, so a tag that has moved on makes no difference.

use std::{
    collections::{HashMap, HashSet},
    fs::File,
    io::{self, Read, Seek},
    path::PathBuf,
};

use larder_cache::{Digest, Module};
use oci_client::{
    annotations::ORG_OPENCONTAINERS_IMAGE_TITLE,
    manifest::{OCI_IMAGE_MEDIA_TYPE, OciDescriptor, OciImageManifest},
};

use super::{
    export::{Export, write_error},
    manifest::LayoutManifest,
    writer::sorted_json,
};
use crate::{
    blocking::blocking,
    error::{Code, Error, RetryHint},
    request::{Answer, Reference},
    sources::{
        SourcePull,
        oci::{Manifest, RegistrySession, Repository, fetch_all_signatures, try_repositories},
    },
    unpack::{BodyConsumer, LayerRole, ModuleSearch},
    verify::{Attachment, AttachmentKind, SignatureRepository, SignatureSet},
};

/// Returns how many signatures the image has, and what the export lacks of it.
pub(super) async fn copy<'a>(
    export: &'a Export,
    pull: &'a SourcePull<'a>,
    answer: &'a Answer,
) -> Result<(usize, Vec<Error>), Error> {
    let mut copier = Copier {
        export,
        pull,
        answer,
        outage: answer.failure.clone(),
        documents: HashMap::from([(Digest::of("{}"), "{}".into()), (Digest::of(""), "".into())]),
        gaps: Vec::new(),
        repositories: Vec::new(),
    };
    Ok((copier.copy_image().await?, copier.gaps))
}

struct Copier<'a> {
    export: &'a Export,
    pull: &'a SourcePull<'a>,
    answer: &'a Answer,
    /// Once the registry has failed, it is not asked again.
    outage: Option<Error>,
    /// The manifests and small blobs that need no request.
    documents: HashMap<Digest, String>,
    gaps: Vec<Error>,
    /// The signature repositories, which are asked before the image's own. The list is empty until
    /// the signatures are copied.
    repositories: Vec<SignatureRepository>,
}

impl<'a> Copier<'a> {
    /// Returns how many signatures the image has.
    async fn copy_image(&mut self) -> Result<usize, Error> {
        let manifests = self.manifests().await?;
        let (Some(outermost), Some(innermost)) = (manifests.first(), manifests.last()) else {
            return Ok(0);
        };
        self.documents.extend(manifests.iter().map(|text| (Digest::of(text), text.clone())));
        let needed = match Manifest::parse(innermost, u64::MAX)? {
            Manifest::Image(blobs) => blobs.iter().map(|blob| blob.digest).collect(),
            Manifest::Index(_) => HashSet::new(),
        };
        self.copy_tree(Digest::of(outermost), &needed).await?;

        let mut count = 0;
        self.repositories =
            self.pull.context.signature_policy.repositories(&self.pull.request.source);
        let signatures = self.signatures().await?;
        for (subject, documents) in signatures.by_subject() {
            self.documents.extend(documents.iter().map(|text| (Digest::of(text), text.clone())));
            for text in documents.iter().cloned() {
                let attachment =
                    Attachment::parse(&text).filter(|it| it.kind() <= AttachmentKind::Bundle);
                if let Some(attachment) = attachment.filter(|it| !it.blobs().is_empty()) {
                    count += attachment.blobs().len();
                    self.copy_tree(Digest::of(&text), &HashSet::new()).await?;
                    self.export
                        .write(move |writer| {
                            writer.attach(subject, text);
                            Ok(())
                        })
                        .await?;
                }
            }
        }
        let (request, outermost) = (self.pull.request.clone(), outermost.clone());
        self.export
            .write(move |writer| {
                writer.list(request, &outermost);
                Ok(())
            })
            .await?;
        Ok(count)
    }

    /// The image's manifests, outermost first. A module that is not from a registry gets a new one.
    async fn manifests(&self) -> Result<Vec<String>, Error> {
        if self.answer.manifest.is_none() {
            return Ok(vec![wrapper_manifest(&self.answer.module)]);
        }
        let manifests = self.pull.provenance(self.answer).await?.manifests;
        Some(manifests).filter(|all| !all.is_empty()).ok_or_else(|| {
            Error::new(Code::Unavailable, "its record changed while it was read; try again")
        })
    }

    /// Fetches signatures even if no rule covers the image, since the importer may have rules.
    async fn signatures(&mut self) -> Result<SignatureSet, Error> {
        let subjects: Vec<_> = self.answer.index.into_iter().chain(self.answer.manifest).collect();
        let (signatures, failure) = match reference_to_ask(self.pull, self.outage.as_ref()) {
            Ok(reference) => fetch_all_signatures(self.pull, reference, &subjects).await?,
            Err(_) if subjects.is_empty() => return Ok(SignatureSet::default()),
            Err(error) => (self.pull.stored_signatures(subjects).await?, Some(error)),
        };
        if let Some(error) = failure.filter(|_| !signatures.has_documents()) {
            self.record_gap("any signatures that it has", error)?;
        }
        Ok(signatures)
    }

    async fn copy_tree(&mut self, root: Digest, needed: &HashSet<Digest>) -> Result<(), Error> {
        let (mut pending, mut seen) = (vec![root], HashSet::from([root]));
        while let Some(digest) = pending.pop() {
            let get =
                |mut session: RegistrySession<'a>| async move { session.manifest(digest).await };
            let text = match self.documents.get(&digest) {
                Some(text) => Ok(text.clone()),
                None => ask(self.pull, &self.repositories, &mut self.outage, get).await,
            };
            let text = match text {
                Ok(text) => text,
                Err(error) => {
                    self.record_gap(&format!("the manifest {digest}"), error)?;
                    continue;
                }
            };
            let parsed = LayoutManifest::parse(text.as_bytes()).unwrap_or_default();
            self.export.write(move |writer| writer.document(&text)).await?;
            pending.extend(parsed.children().filter(|child| seen.insert(*child)));
            let blobs = parsed.blobs().filter_map(|blob| Some((blob.digest()?, &blob.size)));
            let blobs: Vec<_> = blobs.filter(|(blob, _)| seen.insert(*blob)).collect();
            if seen.len() > MAX_DESCRIPTORS {
                let detail =
                    format!("the image has more than {MAX_DESCRIPTORS} manifests and blobs");
                return Err(Error::new(Code::TooLarge, detail));
            }
            for (blob, size) in blobs {
                let size = size.as_ref().and_then(|size| size.as_u64()).filter(|size| *size > 0);
                match self.copy_blob(blob, size).await {
                    Err(error) if needed.contains(&blob) => {
                        return Err(error.during("the cache keeps no layers but the bare module"));
                    }
                    Err(error) => self.record_gap(&format!("the blob {blob}"), error)?,
                    Ok(()) => {}
                }
            }
        }
        Ok(())
    }

    async fn copy_blob(&mut self, digest: Digest, size: Option<u64>) -> Result<(), Error> {
        if self.export.has(&digest) {
            return Ok(());
        }
        if let Some(text) = self.documents.get(&digest).cloned() {
            return self.export.write(move |writer| writer.document(&text)).await;
        }
        let file = if digest == self.answer.module.digest {
            let path = self.answer.module.path.clone();
            let unreadable = |error| Error::from_disk("reading the cached module", &error);
            blocking(move || File::open(path).map_err(unreadable)).await?
        } else {
            let limit =
                ModuleSearch::new(&self.pull.context.store).reader(LayerRole::Module).limit();
            let temp_blob = &TempBlob { dir: self.export.scratch.clone(), limit };
            let get = |mut session: RegistrySession<'a>| async move {
                session.blob(digest, size, temp_blob.clone()).await
            };
            ask(self.pull, &self.repositories, &mut self.outage, get).await?
        };
        self.export.write(move |writer| writer.blob(digest, file.metadata()?.len(), file)).await
    }

    /// Records that the export lacks `what`, or fails. As in a fetch, an outage is tolerated only
    /// under `staleIfError`.
    fn record_gap(&mut self, what: &str, error: Error) -> Result<(), Error> {
        let is_tolerated = matches!(error.code(), Code::NotFound | Code::NotCached)
            || error.retry_hint != RetryHint::GiveUp && self.pull.context.options.stale_if_error;
        let error = error.during(format_args!("the export lacks {what}"));
        if !is_tolerated {
            return Err(error);
        }
        self.gaps.push(error);
        Ok(())
    }
}

/// A manifest whose only layer is `module`, for a module that came from an HTTP server or a file.
fn wrapper_manifest(module: &Module) -> String {
    let descriptor = |media_type: &str, digest: Digest, size: u64| OciDescriptor {
        media_type: media_type.into(),
        digest: digest.to_string(),
        size: size as i64,
        ..OciDescriptor::default()
    };
    let mut layer = descriptor("application/wasm", module.digest, module.size);
    layer.annotations =
        Some([(ORG_OPENCONTAINERS_IMAGE_TITLE.into(), "plugin.wasm".into())].into());
    sorted_json(OciImageManifest {
        media_type: Some(OCI_IMAGE_MEDIA_TYPE.into()),
        artifact_type: Some("application/wasm".into()),
        config: descriptor("application/vnd.oci.empty.v1+json", Digest::of("{}"), 2),
        layers: vec![layer],
        ..OciImageManifest::default()
    })
}

async fn ask<'a, T, Work: Future<Output = Result<T, Error>>>(
    pull: &'a SourcePull<'a>,
    others: &[SignatureRepository],
    outage: &mut Option<Error>,
    work: impl Fn(RegistrySession<'a>) -> Work + Sync,
) -> Result<T, Error> {
    let result =
        try_repositories(pull, others, reference_to_ask(pull, outage.as_ref())?, work).await;
    *outage = result.as_ref().err().filter(|error| error.code() == Code::Unavailable).cloned();
    result
}

fn reference_to_ask<'a>(
    pull: &SourcePull<'a>,
    outage: Option<&Error>,
) -> Result<&'a Reference, Error> {
    let reference = pull.request.source.reference().filter(|_| pull.context.may_ask(pull.request));
    let reference = reference.ok_or_else(|| {
        Error::new(Code::NotCached, "offline or the policy Never forbids asking the registry")
    })?;
    outage.cloned().map_or(Ok(reference), Err)
}

/// Downloads a blob into a temporary file, where it waits until its digest is verified.
#[derive(Clone)]
struct TempBlob {
    dir: PathBuf,
    limit: u64,
}

impl BodyConsumer for TempBlob {
    type Output = File;

    fn check_size(&self, size: u64) -> Result<(), Error> {
        if size <= self.limit {
            return Ok(());
        }
        let detail = format!("it is larger than the limit of {} bytes", self.limit);
        Err(Error::new(Code::TooLarge, detail).with_note("raise maxModuleSize, which that follows"))
    }

    fn read(&self, body: &mut dyn Read) -> Result<File, Error> {
        let mut file = tempfile::tempfile_in(&self.dir).map_err(write_error)?;
        io::copy(body, &mut file).and_then(|_| file.rewind()).map_err(write_error)?;
        Ok(file)
    }
}

const MAX_DESCRIPTORS: usize = 4096;
