//! `oci://` sources: from a reference to its manifest, and from there to the module.

mod challenge;
mod grants;
mod logins;
mod manifest;
mod mirrors;
mod reference;
mod session;
mod token;
mod verdicts;

use larder_cache::{Digest, Entry, Module, Provenance, Staged};
use reqwest::header::{ACCEPT, HeaderMap};

pub use self::mirrors::Mirror;
pub(crate) use self::{
    grants::Grants,
    logins::{named_secret, unmatched},
    mirrors::{Benched, pull},
    reference::{Reference, normalised_registry},
    verdicts::Verdicts,
};
use self::{
    manifest::{Blob, Manifest, unintelligible},
    mirrors::Endpoint,
    session::Session,
};
use crate::{
    Answer, Code, Error,
    cached::{Cached, check_pin},
    download::{Resource, download},
    net::{Reply, with_header},
    pull::{Offer, Pull},
    unpack::{Role, Search, is_html},
};

/// The whole pull, from one registry or mirror.
async fn pull_from(
    pull: &Pull<'_>,
    endpoint: &Endpoint,
    cached: Option<&Cached>,
) -> Result<Answer, Error> {
    let step = |error: Error| error.during("fetching the manifest");
    let reference = &endpoint.reference;
    let mut session = Session::open(pull, endpoint).await?;
    let mut text =
        manifest(&mut session, &reference.selector(), reference.digest).await.map_err(step)?;
    if let Some(cached) = cached
        .filter(|cached| cached.entry.index.or(cached.entry.manifest) == Some(Digest::of(&text)))
    {
        return pull.keep(cached).await;
    }

    let mut provenance = Provenance::default();
    let (image, blobs) = loop {
        let parsed =
            Manifest::parse(&text, pull.shared.store.limits().max_module_size).map_err(step)?;
        let digest = Digest::of(&text);
        provenance.manifests.push(text);
        text = match parsed {
            Manifest::Image(blobs) => break (digest, blobs),
            Manifest::Index(_) if provenance.manifests.len() > MAX_INDEX_DEPTH => {
                return Err(step(Error::new(
                    Code::TooLarge,
                    format!("indexes nest more than {MAX_INDEX_DEPTH} deep"),
                )));
            }
            Manifest::Index(entry) => {
                manifest(&mut session, &entry.to_string(), Some(entry)).await.map_err(step)?
            }
        };
    };

    // Other URLs may lead to the same bytes, and should share the download.
    let lone_module =
        blobs.first().filter(|blob| blob.role == Role::Module).map(|blob| blob.digest);
    let known_module = pull.shared.verdicts.get(&image).and_then(Result::ok).or(lone_module);
    let manifests = provenance.manifests.iter().map(|text| Some(Digest::of(text)));
    pull.shared.denials.check(manifests.chain([known_module]))?;
    pull.exclusively(lone_module.unwrap_or(image), async {
        if let Some(module) = held(pull, image, lone_module).await? {
            return pull.accept(Offer::Held(module), provenance, cached).await;
        }
        if let Some(module) = pull.shared.verdicts.get(&image).transpose()? {
            check_pin(&Entry::new(pull.request.source.name(), module, &provenance), pull.request)?;
            pull.shared.gate.recall(&module)?;
        }
        pull.in_slot(async {
            let staged = search(pull, &mut session, blobs).await;
            pull.shared.verdicts.note(image, staged.as_ref().map(Staged::digest));
            pull.accept(Offer::New(staged?), provenance, cached).await
        })
        .await
    })
    .await
}

/// The body is hashed, since `Docker-Content-Digest` may be absent or wrong.
async fn manifest(
    session: &mut Session<'_>,
    selector: &str,
    expected: Option<Digest>,
) -> Result<String, Error> {
    let (path, headers) =
        (format!("manifests/{selector}"), with_header(HeaderMap::new(), ACCEPT, MANIFEST_TYPES));
    let mut attempts = session.endpoint.attempts();
    let body = loop {
        match async { session.get(&path, headers.clone()).await?.document(MAX_MANIFEST).await }
            .await
        {
            Ok(body) => break body,
            Err(error) if error.code() == Code::NotFound => {
                return Err(error.noting("check the repository and the tag"));
            }
            Err(error) if error.code() == Code::AccessDenied => {
                return Err(error.noting("check the repository's name and the login"));
            }
            Err(error) => attempts.pause(error).await?,
        }
    };
    session.pull.patience.advance();
    let actual = Digest::of(&body);
    if let Some(expected) = expected.filter(|expected| *expected != actual) {
        if is_html(&body) {
            return Err(unintelligible(&body, "it is HTML"));
        }
        let detail = format!(
            "asked for {expected}, the registry sent {actual}; check it, and any proxy in between"
        );
        return Err(Error::new(Code::ChecksumMismatch, detail));
    }
    String::from_utf8(body).map_err(|error| unintelligible(error.as_bytes(), "it is not UTF-8"))
}

/// The image's module, if the cache has it under any name.
async fn held(
    pull: &Pull<'_>,
    image: Digest,
    lone_module: Option<Digest>,
) -> Result<Option<Module>, Error> {
    let name = pull.request.source.name().clone();
    let remembered = pull.shared.verdicts.get(&image).and_then(Result::ok);
    pull.on_store(move |store| {
        let recorded = store.entry_by_digest(&name, &image).map(|entry| entry.module);
        Ok(recorded
            .or(remembered)
            .or(lone_module)
            .map(|module| store.module(&module))
            .transpose()?
            .flatten())
    })
    .await
}

async fn search(
    pull: &Pull<'_>,
    session: &mut Session<'_>,
    blobs: Vec<Blob>,
) -> Result<Staged, Error> {
    let mut search = Search::new(&pull.shared.store);
    for blob in blobs {
        let attempts = session.endpoint.attempts();
        let mut remote = RemoteBlob { session, path: format!("blobs/{}", blob.digest) };
        let layer = download(
            pull,
            &mut remote,
            blob.expected(),
            search.reader(blob.role.clone()),
            attempts,
        );
        let layer = layer
            .await
            .map_err(|error| error.during(format_args!("downloading the layer {}", blob.digest)))?;
        search.add(layer);
        if search.is_decided() {
            break;
        }
    }
    pull.on_store(|_| search.finish()).await
}

struct RemoteBlob<'a, 'b> {
    session: &'a mut Session<'b>,
    path: String,
}

impl Resource for RemoteBlob<'_, '_> {
    async fn open(&mut self, range: HeaderMap) -> Result<Reply, Error> {
        self.session.get(&self.path, range).await
    }
}

/// Distribution answers 404 for a type that is not listed.
const MANIFEST_TYPES: &str = "application/vnd.oci.image.manifest.v1+json, \
    application/vnd.oci.image.index.v1+json, \
    application/vnd.docker.distribution.manifest.v2+json, \
    application/vnd.docker.distribution.manifest.list.v2+json, */*";
/// containerd's limit.
const MAX_MANIFEST: usize = 4 << 20;
const MAX_INDEX_DEPTH: usize = 4;
