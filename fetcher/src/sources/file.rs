//! `file://` sources. A file has no ETag, so revalidating reads it again.

use std::{
    fs::{self, File},
    io::{self, ErrorKind, Read, Seek, SeekFrom},
    path::{Path, PathBuf},
};

use larder_cache::Provenance;

use crate::{
    error::{Code, Error, printable},
    pull::{CachedModule, Fetched, Pull},
    request::Answer,
    unpack::{BodyConsumer, LayerRole, ModuleSearch},
    verify::SignatureSet,
};

pub(crate) async fn pull(
    pull: &Pull<'_>,
    path: &Path,
    cached: Option<&CachedModule>,
) -> Result<Answer, Error> {
    pull.with_download_permit(async {
        let path = path.to_owned();
        let staged = pull
            .with_store(move |store| {
                let mut search = ModuleSearch::new(store);
                search.add(search.reader(LayerRole::Module).read(&mut open(&path)?)?);
                search.finish()
            })
            .await?;
        pull.check_and_commit(
            Fetched::New(staged),
            Provenance::default(),
            SignatureSet::default(),
            cached,
        )
        .await
    })
    .await
}

pub(crate) fn open(path: &Path) -> Result<SourceFile, Error> {
    let open = || {
        let metadata = fs::metadata(path)?;
        // Opening a pipe could block for ever.
        if !metadata.is_file() {
            return Err(io::Error::new(ErrorKind::NotFound, "it is not a regular file"));
        }
        Ok(SourceFile { file: File::open(path)?, path: path.to_owned(), size: metadata.len() })
    };
    open().map_err(|error| unreadable(path, &error))
}

fn unreadable(path: &Path, error: &io::Error) -> Error {
    let code = match error.kind() {
        ErrorKind::NotFound | ErrorKind::NotADirectory | ErrorKind::InvalidInput => Code::NotFound,
        ErrorKind::PermissionDenied => Code::AccessDenied,
        _ => Code::Unavailable,
    };
    Error::new(code, format!("reading {}: {error}", printable(&path.to_string_lossy(), 300)))
        .with_cause(error)
}

/// A file whose read errors name its path, so that a failing disk is not reported as a damaged
/// archive.
pub(crate) struct SourceFile {
    file: File,
    path: PathBuf,
    pub(crate) size: u64,
}

impl SourceFile {
    fn with_path(&self, error: &io::Error) -> io::Error {
        io::Error::new(error.kind(), unreadable(&self.path, error))
    }
}

impl Read for SourceFile {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.file.read(buffer).map_err(|error| self.with_path(&error))
    }
}

impl Seek for SourceFile {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        self.file.seek(to).map_err(|error| self.with_path(&error))
    }
}
