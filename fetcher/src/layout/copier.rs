//! Copies one image into an export. The cache has its manifests, module and signatures, and the
//! registry is asked for the rest by digest, so a tag that has moved on makes no difference.

use std::{
    collections::{HashMap, HashSet},
    fs::File,
    io::{self, Read, Seek},
    path::PathBuf,
};

use larder_cache::Digest;
use serde_json::json;

use super::{
    export::{Export, unwritable},
    parts::{MANIFEST, Parts},
};
use crate::{
    Answer, Code, Error, blocking,
    download::Consumer,
    error::Recourse,
    oci::{Manifest, Reference, Repository, Session, ask_any_repository, gather_everywhere},
    pull::Pull,
    signatures::{Attachment, Dossier, Kind, SignatureRepository},
    unpack::{Role, Search},
};

/// Returns how many signatures the image has, and what the export lacks of it.
pub(super) async fn copy<'a>(
    export: &'a Export,
    pull: &'a Pull<'a>,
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
    pull: &'a Pull<'a>,
    answer: &'a Answer,
    /// Once the registry has failed, it is not asked again.
    outage: Option<Error>,
    /// The manifests and small blobs that are at hand.
    documents: HashMap<Digest, String>,
    gaps: Vec<Error>,
    /// Asked before the image's own. Empty until it is the turn of the signatures.
    repositories: Vec<SignatureRepository>,
}

impl<'a> Copier<'a> {
    /// Returns how many signatures it has.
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

        let mut signatures = 0;
        self.repositories = self.pull.shared.rules.repositories(&self.pull.request.source);
        let dossier = self.signatures().await?;
        for (subject, documents) in dossier.by_subject() {
            self.documents.extend(documents.iter().map(|text| (Digest::of(text), text.clone())));
            for text in documents.iter().cloned() {
                let attachment = Attachment::parse(&text).filter(|it| it.kind() <= Kind::Bundle);
                if let Some(attachment) = attachment.filter(|it| !it.blobs().is_empty()) {
                    signatures += attachment.blobs().len();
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
        Ok(signatures)
    }

    /// Outermost first. A module from elsewhere than a registry gets one to travel in.
    async fn manifests(&self) -> Result<Vec<String>, Error> {
        if self.answer.manifest.is_none() {
            let empty = "application/vnd.oci.empty.v1+json";
            let module = &self.answer.module;
            let manifest = json!({
                "schemaVersion": 2, "mediaType": MANIFEST, "artifactType": "application/wasm",
                "config": {"mediaType": empty, "digest": Digest::of("{}"), "size": 2},
                "layers": [{
                    "mediaType": "application/wasm", "digest": module.digest, "size": module.size,
                    "annotations": {"org.opencontainers.image.title": "plugin.wasm"},
                }],
            });
            return Ok(vec![manifest.to_string()]);
        }
        let manifests = self.pull.provenance(self.answer).await?.manifests;
        Some(manifests).filter(|all| !all.is_empty()).ok_or_else(|| {
            Error::new(Code::Unavailable, "its record changed while it was read; try again")
        })
    }

    /// The other side may have rules that this one lacks, so it looks in any case.
    async fn signatures(&mut self) -> Result<Dossier, Error> {
        let subjects: Vec<_> = self.answer.index.into_iter().chain(self.answer.manifest).collect();
        let (dossier, failure) = match may_ask(self.pull, self.outage.as_ref()) {
            Ok(reference) => gather_everywhere(self.pull, reference, &subjects).await?,
            Err(_) if subjects.is_empty() => return Ok(Dossier::default()),
            Err(error) => (self.pull.stored_signatures(subjects).await?, Some(error)),
        };
        if let Some(error) = failure.filter(|_| !dossier.has_documents()) {
            self.do_without("any signatures that it has", error)?;
        }
        Ok(dossier)
    }

    async fn copy_tree(&mut self, root: Digest, needed: &HashSet<Digest>) -> Result<(), Error> {
        let (mut pending, mut seen) = (vec![root], HashSet::from([root]));
        while let Some(digest) = pending.pop() {
            let get = |mut session: Session<'a>| async move { session.manifest(digest).await };
            let text = match self.documents.get(&digest) {
                Some(text) => Ok(text.clone()),
                None => ask(self.pull, &self.repositories, &mut self.outage, get).await,
            };
            let text = match text {
                Ok(text) => text,
                Err(error) => {
                    self.do_without(&format!("the manifest {digest}"), error)?;
                    continue;
                }
            };
            let parts = Parts::parse(text.as_bytes()).unwrap_or_default();
            self.export.write(move |writer| writer.document(&text)).await?;
            pending.extend(parts.children().filter(|child| seen.insert(*child)));
            let blobs = parts.blobs().filter_map(|blob| Some((blob.digest()?, &blob.size)));
            let blobs: Vec<_> = blobs.filter(|(blob, _)| seen.insert(*blob)).collect();
            if seen.len() > MAX_PARTS {
                let detail = format!("the image has more than {MAX_PARTS} manifests and blobs");
                return Err(Error::new(Code::TooLarge, detail));
            }
            for (blob, size) in blobs {
                let size = size.as_ref().and_then(|size| size.as_u64()).filter(|size| *size > 0);
                match self.copy_blob(blob, size).await {
                    Err(error) if needed.contains(&blob) => {
                        return Err(error.during("the cache keeps no layers but the bare module"));
                    }
                    Err(error) => self.do_without(&format!("the blob {blob}"), error)?,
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
            let limit = Search::new(&self.pull.shared.store).reader(Role::Module).limit();
            let spool = &Spool { dir: self.export.scratch.clone(), limit };
            let get = |mut session: Session<'a>| async move {
                session.blob(digest, size, spool.clone()).await
            };
            ask(self.pull, &self.repositories, &mut self.outage, get).await?
        };
        self.export.write(move |writer| writer.blob(digest, file.metadata()?.len(), file)).await
    }

    /// An outage is borne as it is by a lookup, and only under `staleIfError`.
    fn do_without(&mut self, what: &str, error: Error) -> Result<(), Error> {
        let is_borne = matches!(error.code(), Code::NotFound | Code::NotCached)
            || error.recourse != Recourse::None && self.pull.shared.options.stale_if_error;
        let error = error.during(format_args!("the export lacks {what}"));
        if !is_borne {
            return Err(error);
        }
        self.gaps.push(error);
        Ok(())
    }
}

async fn ask<'a, T, Work: Future<Output = Result<T, Error>>>(
    pull: &'a Pull<'a>,
    others: &[SignatureRepository],
    outage: &mut Option<Error>,
    work: impl Fn(Session<'a>) -> Work + Sync,
) -> Result<T, Error> {
    let result = ask_any_repository(pull, others, may_ask(pull, outage.as_ref())?, work).await;
    *outage = result.as_ref().err().filter(|error| error.code() == Code::Unavailable).cloned();
    result
}

fn may_ask<'a>(pull: &Pull<'a>, outage: Option<&Error>) -> Result<&'a Reference, Error> {
    let reference = pull.request.source.reference().filter(|_| pull.shared.may_ask(pull.request));
    let reference = reference.ok_or_else(|| {
        Error::new(Code::NotCached, "offline or the policy Never forbids asking the registry")
    })?;
    outage.cloned().map_or(Ok(reference), Err)
}

/// Holds a blob until its digest has proved it.
#[derive(Clone)]
struct Spool {
    dir: PathBuf,
    limit: u64,
}

impl Consumer for Spool {
    type Output = File;

    fn admit(&self, size: u64) -> Result<(), Error> {
        if size <= self.limit {
            return Ok(());
        }
        let detail = format!("it is larger than the limit of {} bytes", self.limit);
        Err(Error::new(Code::TooLarge, detail).noting("raise maxModuleSize, which that follows"))
    }

    fn read(&self, body: &mut dyn Read) -> Result<File, Error> {
        let mut file = tempfile::tempfile_in(&self.dir).map_err(unwritable)?;
        io::copy(body, &mut file).and_then(|_| file.rewind()).map_err(unwritable)?;
        Ok(file)
    }
}

const MAX_PARTS: usize = 4096;
