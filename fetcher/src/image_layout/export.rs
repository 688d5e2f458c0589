//! Puts images into a layout.

use std::{fs::File, io, path::PathBuf, sync::Arc};

use parking_lot::Mutex;

use super::{copier::copy, writer::LayoutWriter};
use crate::{
    blocking::blocking,
    error::Error,
    fetcher::Fetcher,
    request::{Answer, Request},
};

/// An OCI image layout that is being written as a tar. After an error, it is of no use.
pub struct Export {
    fetcher: Fetcher,
    /// `None` once it is finished.
    writer: Arc<Mutex<Option<LayoutWriter>>>,
    pub(super) scratch: PathBuf,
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
        let writer = LayoutWriter::new(file).map_err(write_error)?;
        Ok(Self { fetcher, writer: Arc::new(Mutex::new(Some(writer))), scratch })
    }

    /// Adds the version that [`Fetcher::fetch`] gives, with its signatures.
    pub async fn add(&mut self, request: &Request) -> Result<Exported, Error> {
        self.add_through(&self.fetcher.clone(), request).await
    }

    /// The same through another fetcher, such as one with another admission check.
    pub async fn add_through(
        &mut self,
        fetcher: &Fetcher,
        request: &Request,
    ) -> Result<Exported, Error> {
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
