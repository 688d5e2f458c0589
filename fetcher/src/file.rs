//! `file://` sources. A file has no validator, so revalidating reads it again.

use std::{
    fs::{self, File},
    io::{self, ErrorKind, Read},
    path::Path,
};

use larder_cache::Provenance;

use crate::{
    Answer, Code, Error,
    cached::Cached,
    error::printable,
    pull::{Offer, Pull},
    unpack::{Role, Search},
};

pub(crate) async fn pull(
    pull: &Pull<'_>,
    path: &Path,
    cached: Option<&Cached>,
) -> Result<Answer, Error> {
    pull.in_slot(async {
        let path = path.to_owned();
        let staged = pull
            .on_store(move |store| {
                let mut search = Search::new(store);
                let file = open(&path).map_err(|error| unreadable(&path, &error))?;
                let layer =
                    search.reader(Role::Module).read(&mut Labelled { file, path: &path })?;
                search.add(layer);
                search.finish()
            })
            .await?;
        pull.accept(Offer::New(staged), Provenance::default(), cached).await
    })
    .await
}

fn open(path: &Path) -> io::Result<File> {
    // Opening a pipe could block for ever.
    if !fs::metadata(path)?.is_file() {
        return Err(io::Error::new(ErrorKind::NotFound, "it is not a regular file"));
    }
    File::open(path)
}

fn unreadable(path: &Path, error: &io::Error) -> Error {
    let code = match error.kind() {
        ErrorKind::NotFound | ErrorKind::NotADirectory | ErrorKind::InvalidInput => Code::NotFound,
        ErrorKind::PermissionDenied => Code::AccessDenied,
        _ => Code::Unavailable,
    };
    Error::new(code, format!("reading {}: {error}", printable(&path.to_string_lossy(), 300)))
}

/// Keeps a failing disk from being reported as a damaged archive.
struct Labelled<'a> {
    file: File,
    path: &'a Path,
}

impl Read for Labelled<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.file
            .read(buffer)
            .map_err(|error| io::Error::new(error.kind(), unreadable(self.path, &error)))
    }
}
