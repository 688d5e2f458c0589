//! Follows an index or a manifest to its module, in a registry or in an image layout.

use larder_cache::{Digest, Entry, Module, Packaging, Provenance, Staged};

use super::{Blob, Manifest, manifest::media_types, signatures::fetch_signatures};
use crate::{
    error::{Code, Error},
    pull::{CachedModule, Fetched, check_pin},
    request::Answer,
    sources::SourcePull,
    unpack::{Layer, LayerReader, LayerRole, ModuleSearch},
    verify::subjects,
};

/// A store of manifests and blobs. Each method checks what it returns against the digest.
pub(crate) trait Repository: Send {
    /// Whether looking for signatures costs no request.
    const IS_LOCAL: bool;

    fn manifest(&mut self, digest: Digest) -> impl Future<Output = Result<String, Error>> + Send;

    fn layer(
        &mut self,
        blob: &Blob,
        reader: LayerReader,
    ) -> impl Future<Output = Result<Layer, Error>> + Send;

    fn small_blob(
        &mut self,
        digest: Digest,
        limit: usize,
    ) -> impl Future<Output = Result<Vec<u8>, Error>> + Send;

    /// Adds the manifests that may be signatures of `subject`. Those added before an error stay.
    fn attachments(
        &mut self,
        subject: Digest,
        found: &mut Vec<String>,
    ) -> impl Future<Output = Result<(), Error>> + Send;
}

/// Pulls and commits the module of the image whose outermost index or manifest is `text`.
pub(crate) async fn pull_image(
    pull: &SourcePull<'_>,
    repository: &mut impl Repository,
    mut text: String,
    mut provenance: Provenance,
    cached: Option<&CachedModule>,
) -> Result<Answer, Error> {
    let step = |error: Error| error.during("fetching the manifest");
    let (image, blobs) = loop {
        let parsed =
            Manifest::parse(&text, pull.context.store.limits().max_module_size).map_err(step)?;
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
            Manifest::Index(entry) => repository.manifest(entry).await.map_err(step)?,
        };
    };

    let media_types = provenance.manifests.last().map(|text| media_types(text)).unwrap_or_default();
    // Other URLs may lead to the same bytes, and should share the download.
    let lone_module =
        blobs.first().filter(|blob| blob.role == LayerRole::Module).map(|blob| blob.digest);
    let known_module =
        pull.state.oci.manifest_results.get(&image).and_then(Result::ok).or(lone_module);
    let manifests = provenance.manifests.iter().map(|text| Some(Digest::of(text)));
    pull.context.denied.check(manifests.chain([known_module]))?;
    if pull.request.source.reference().is_none() {
        // An export wrapped this HTTP or file module in an image, which is not its real origin.
        provenance.manifests.clear();
    }
    let entry = |module| Entry::new(pull.request.source.name(), module, &provenance);
    let about_image = |error: Error| error.with_subject(known_module.unwrap_or(image));
    let signatures =
        fetch_signatures(pull, repository, subjects(&pull.request.source, &entry(image)))
            .await
            .map_err(about_image)?;
    pull.with_lock(lone_module.unwrap_or(image), async {
        if let Some(module) = find_cached_module(pull, image, lone_module).await? {
            return pull
                .check_and_commit(Fetched::Cached(module), provenance.clone(), signatures, cached)
                .await;
        }
        if let Some(module) = pull.state.oci.manifest_results.get(&image).transpose()? {
            check_pin(&entry(module), pull.request)?;
            pull.context.admission.check_known(&module)?;
        }
        pull.download_if_room(image, async {
            let mut provenance = provenance.clone();
            let staged = download_module(pull, repository, blobs, &mut provenance.packaging).await;
            let staged = staged.map_err(|error| match error.code() {
                Code::NoModule => error.with_note(&media_types),
                _ => error,
            });
            pull.state.oci.manifest_results.record(image, staged.as_ref().map(Staged::digest));
            pull.check_and_commit(Fetched::New(staged?), provenance, signatures, cached).await
        })
        .await
    })
    .await
    .map_err(about_image)
}

/// The image's module, if the cache has it under any name.
async fn find_cached_module(
    pull: &SourcePull<'_>,
    image: Digest,
    lone_module: Option<Digest>,
) -> Result<Option<Module>, Error> {
    let name = pull.request.source.name().clone();
    let remembered = pull.state.oci.manifest_results.get(&image).and_then(Result::ok);
    pull.with_store(move |store| {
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

async fn download_module(
    pull: &SourcePull<'_>,
    repository: &mut impl Repository,
    blobs: Vec<Blob>,
    top_layer: &mut Option<Packaging>,
) -> Result<Staged, Error> {
    let mut search = ModuleSearch::new(&pull.context.store);
    for blob in blobs {
        let layer = repository.layer(&blob, search.reader(blob.role.clone())).await?;
        if blob.is_last {
            *top_layer = Some(layer.packaging.clone());
        }
        search.add(layer);
        if search.is_decided() {
            break;
        }
    }
    pull.with_store(|_| search.finish()).await
}

const MAX_INDEX_DEPTH: usize = 4;
