//! Exports modules to an image layout.

use std::{fs::File, io, path::PathBuf, sync::Arc};

use parking_lot::Mutex;

use super::{copier::copy, writer::LayoutWriter};
use crate::{
    blocking::blocking,
    error::Error,
    fetcher::Fetcher,
    request::{Answer, Request},
};

/// An OCI image layout that is being written as a tar. After an error, it is unusable.
pub struct Export {
    fetcher: Fetcher,
    /// `None` once the export is finished.
    writer: Arc<Mutex<Option<LayoutWriter>>>,
    pub(super) scratch: PathBuf,
}

/// A module in an [`Export`].
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Exported {
    /// The version that was exported.
    pub answer: Answer,
    /// How many signatures were exported with the module, verified or not.
    pub signatures: usize,
    /// What the layout lacks, though the module can be imported without it.
    pub gaps: Vec<Error>,
}

impl Export {
    /// Starts to write to `file`. Layers are downloaded to unnamed files in `scratch`. This blocks.
    pub fn new(fetcher: Fetcher, file: File, scratch: PathBuf) -> Result<Self, Error> {
        let writer = LayoutWriter::new(file).map_err(write_error)?;
        Ok(Self { fetcher, writer: Arc::new(Mutex::new(Some(writer))), scratch })
    }

    /// Adds the version that [`Fetcher::fetch`] gives, with its signatures.
    pub async fn add(&mut self, request: &Request) -> Result<Exported, Error> {
        self.add_through(&self.fetcher.clone(), request).await
    }

    /// Like [`add`](Self::add), but through another fetcher, which may have another admission
    /// check.
    pub async fn add_through(
        &mut self,
        fetcher: &Fetcher,
        request: &Request,
    ) -> Result<Exported, Error> {
        let request = &*fetcher.resolve(request).await?;
        let answer = fetcher.fetch(request).await?;
        let (signatures, gaps) = copy(self, &fetcher.unshared_pull(request), &answer).await?;
        Ok(Exported { answer, signatures, gaps })
    }

    /// Writes the index and syncs the file. Returns the tag of each image, in the order of adding.
    pub async fn finish(self) -> Result<Vec<String>, Error> {
        let writer = self.writer.lock().take();
        let finish =
            move || writer.map_or(Ok(Vec::new()), LayoutWriter::finish).map_err(write_error);
        blocking(finish).await
    }

    pub(super) fn has(&self, blob: &larder_cache::Digest) -> bool {
        self.writer.lock().as_ref().is_some_and(|writer| writer.has(blob))
    }

    pub(super) async fn write(
        &self,
        step: impl FnOnce(&mut LayoutWriter) -> io::Result<()> + Send + 'static,
    ) -> Result<(), Error> {
        let writer = self.writer.clone();
        blocking(move || writer.lock().as_mut().map_or(Ok(()), step).map_err(write_error)).await
    }
}

pub(super) fn write_error(error: io::Error) -> Error {
    Error::from_disk("writing the export", &error)
}

#[cfg(test)]
mod tests {
    use std::fs;

    use larder_cache::{Digest, Limits, Store};
    use serde_json::{Value, json};

    use super::*;
    use crate::{image_layout::Layout, request::Options};

    /// The layout has an image with both kinds of signature, and a module from an HTTP server.
    #[tokio::test]
    async fn an_export_has_the_same_bytes_in_every_release() {
        let dir = tempfile::tempdir().unwrap();
        let blobs = dir.path().join("blobs/sha256");
        fs::create_dir_all(&blobs).unwrap();
        let blob = |media_type: &str, bytes: &[u8]| {
            fs::write(blobs.join(Digest::of(bytes).hex()), bytes).unwrap();
            json!({"digest": Digest::of(bytes), "mediaType": media_type, "size": bytes.len()})
        };
        let manifest = |value: Value| blob("manifest", value.to_string().as_bytes());
        let image = manifest(json!({"layers": [blob("application/wasm", b"\0asm\x01\0\0\0")]}));
        let bundle = blob("application/vnd.dev.sigstore.bundle.v0.3+json", b"bundle");
        let payload = blob("application/vnd.dev.cosign.simplesigning.v1+json", b"payload");
        let annotated = |mut entry: Value, key: &str, value: &str| {
            entry["annotations"] = json!({key: value});
            entry
        };
        let tag = image["digest"].as_str().unwrap().replace(':', "-") + ".sig";
        let urls = ["oci://registry.example/auth:v1", "https://files.example/auth.wasm"];
        let index = json!({"manifests": [
            annotated(image.clone(), "wasm-larder.url", urls[0]),
            annotated(image.clone(), "wasm-larder.url", urls[1]),
            annotated(manifest(json!({"layers": [payload]})), "org.opencontainers.image.ref.name", &tag),
            manifest(json!({"annotations": {"a": "b"}, "artifactType": "c", "layers": [bundle], "subject": image})),
        ]});
        fs::write(dir.path().join("index.json"), index.to_string()).unwrap();

        let store = Store::open(dir.path().join("cache"), Limits::default()).unwrap();
        let fetcher = Fetcher::new(store, Options { offline: true, ..Options::default() });
        let path = dir.path().join("export.tar");
        let file = File::create(&path).unwrap();
        let mut export = Export::new(fetcher.clone(), file, dir.path().into()).unwrap();
        for image in Layout::open(dir.path()).unwrap().images(None).unwrap() {
            let image = image.unwrap();
            fetcher.import(&image, None).await.unwrap();
            export.add(&Request::new(image.source().clone())).await.unwrap();
        }
        export.finish().await.unwrap();
        assert_eq!(
            Digest::of(fs::read(path).unwrap()).hex(),
            "14bcb8830edb55e1f3a5eead87677c35b7689fab348da70162c92207d660a513"
        );
    }
}
