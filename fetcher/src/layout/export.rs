//! Puts images into a layout. The cache has their manifests, modules and signatures, and the
//! registry is asked for the rest by digest, so a tag that has moved on makes no difference.

use std::{
    collections::{HashMap, HashSet},
    fs::File,
    io::{self, Read, Seek},
    path::PathBuf,
    sync::Arc,
};

use larder_cache::Digest;
use parking_lot::Mutex;
use serde_json::json;

use super::{
    parts::{MANIFEST, Parts},
    writer::Writer,
};
use crate::{
    Answer, Code, Error, Fetcher, Request, blocking,
    download::Consumer,
    error::Recourse,
    oci::{Manifest, Reference, Repository, Session, ask_in_turn, gather_everywhere},
    pull::Pull,
    signatures::{Attachment, Dossier, Kind},
    unpack::{Role, Search},
};

/// An OCI image layout that is being written as a tar. After an error, it is of no use.
pub struct Export {
    fetcher: Fetcher,
    /// `None` once it is finished.
    writer: Arc<Mutex<Option<Writer>>>,
    scratch: PathBuf,
}

/// A module in an [`Export`].
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Exported {
    /// The version that was exported.
    pub answer: Answer,
    /// How many signatures travel with it, verified or not.
    pub signatures: usize,
    /// What the layout lacks, though the module can be imported without it.
    pub gaps: Vec<Error>,
}

impl Export {
    /// Starts to write to `file`. Layers wait in nameless files in `scratch`. This blocks.
    pub fn new(fetcher: Fetcher, file: File, scratch: PathBuf) -> Result<Self, Error> {
        let writer = Writer::new(file).map_err(unwritable)?;
        Ok(Self { fetcher, writer: Arc::new(Mutex::new(Some(writer))), scratch })
    }

    /// Adds the version that [`Fetcher::fetch`] gives, with its signatures.
    pub async fn add(&mut self, request: &Request) -> Result<Exported, Error> {
        let answer = self.fetcher.fetch(request).await?;
        let mut copier = Copier {
            export: self,
            pull: &Pull::apart(&self.fetcher.0, request),
            outage: answer.failure.clone(),
            documents: HashMap::from([
                (Digest::of("{}"), "{}".into()),
                (Digest::of(""), "".into()),
            ]),
            answer: &answer,
            gaps: Vec::new(),
        };
        let signatures = copier.copy_image().await?;
        let gaps = copier.gaps;
        Ok(Exported { answer, signatures, gaps })
    }

    /// Writes the index and syncs the file. Returns the tag of each image, in the order of adding.
    pub async fn finish(self) -> Result<Vec<String>, Error> {
        let writer = self.writer.lock().take();
        let finish = move || writer.map_or(Ok(Vec::new()), Writer::finish).map_err(unwritable);
        blocking(finish).await
    }

    async fn write(
        &self,
        step: impl FnOnce(&mut Writer) -> io::Result<()> + Send + 'static,
    ) -> Result<(), Error> {
        let writer = self.writer.clone();
        blocking(move || writer.lock().as_mut().map_or(Ok(()), step).map_err(unwritable)).await
    }
}

/// Copies one image.
struct Copier<'a> {
    export: &'a Export,
    pull: &'a Pull<'a>,
    answer: &'a Answer,
    /// Once the registry has failed, it is not asked again.
    outage: Option<Error>,
    /// The manifests and small blobs that are at hand.
    documents: HashMap<Digest, String>,
    gaps: Vec<Error>,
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
        let Some(outermost) = self.answer.index.or(self.answer.manifest) else {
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
        };
        let name = self.pull.request.source.name().clone();
        let find = move |store: &larder_cache::Store| {
            let mut entries =
                store.entry(&name).into_iter().chain(store.entry_by_digest(&name, &outermost));
            let entry = entries.find(|entry| entry.has_digest(&outermost));
            let manifests =
                entry.and_then(|entry| store.provenance(&name, &entry)).map(|it| it.manifests);
            let from_outermost =
                manifests.into_iter().flatten().skip_while(|it| Digest::of(it) != outermost);
            Some(from_outermost.collect::<Vec<_>>()).filter(|all| !all.is_empty()).ok_or_else(
                || Error::new(Code::Unavailable, "its record changed while it was read; try again"),
            )
        };
        self.pull.on_store(find).await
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
                None => ask(self.pull, &mut self.outage, get).await,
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
        if self.export.writer.lock().as_ref().is_some_and(|writer| writer.has(&digest)) {
            return Ok(());
        }
        if let Some(text) = self.documents.get(&digest).cloned() {
            return self.export.write(move |writer| writer.document(&text)).await;
        }
        let file = if digest == self.answer.module.digest {
            let path = self.answer.module.path.clone();
            blocking(move || Ok(File::open(path).map_err(larder_cache::Error::Read)?)).await?
        } else {
            let limit = Search::new(&self.pull.shared.store).reader(Role::Module).limit();
            let spool = &Spool { dir: self.export.scratch.clone(), limit };
            let get = |mut session: Session<'a>| async move {
                session.blob(digest, size, spool.clone()).await
            };
            ask(self.pull, &mut self.outage, get).await?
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
    outage: &mut Option<Error>,
    work: impl Fn(Session<'a>) -> Work,
) -> Result<T, Error> {
    let result = ask_in_turn(pull, may_ask(pull, outage.as_ref())?, work).await;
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

fn unwritable(error: io::Error) -> Error {
    Error::new(Code::CacheFull, format!("writing the export: {error}"))
}

const MAX_PARTS: usize = 4096;
