//! Reads the files of a layout from a directory or a tar. A tar is read in place and never
//! extracted, and only digests become paths. Every function here blocks.

use std::{
    cell::Cell,
    collections::HashMap,
    io::{self, Read, Seek, SeekFrom},
    path::{Path, PathBuf},
};

use larder_cache::{Digest, Hasher};

use crate::{
    error::{Code, Error, printable},
    sources::file::{SourceFile, open},
    unpack::normalised_path,
};

pub(super) struct LayoutFiles {
    path: PathBuf,
    /// `None` for a directory.
    archive: Option<TarIndex>,
}

/// Where in a tar each file starts, and its size.
#[derive(Default)]
struct TarIndex {
    /// The `index.json` nearest to the root, with the depth of its folder.
    index: Option<(usize, Span)>,
    blobs: HashMap<Digest, Span>,
}

type Span = (u64, u64);

impl LayoutFiles {
    pub(super) fn open(path: &Path) -> Result<Self, Error> {
        let archive = (!path.is_dir()).then(|| scan(path)).transpose()?;
        Ok(Self { path: path.to_owned(), archive })
    }

    pub(super) fn index(&self, limit: usize) -> Result<Vec<u8>, Error> {
        let span = self.archive.as_ref().map(|contents| contents.index.map(|(_, span)| span));
        let index = self.reader("index.json", span)?.ok_or_else(|| {
            Error::new(Code::NoModule, "it has no index.json, so it is no OCI image layout")
                .with_note(
                    "`larder export`, `oras cp --to-oci-layout`, `crane pull --format oci` and \
                 `skopeo copy … oci-archive:FILE` write those",
                )
        })?;
        read_whole(index, limit).map_err(|error| error.during("index.json"))
    }

    pub(super) fn document(&self, digest: Digest, limit: usize) -> Result<Vec<u8>, Error> {
        self.read(digest, limit as u64, |blob| read_whole(blob, limit))
    }

    pub(super) fn manifest(&self, digest: Digest, limit: usize) -> Result<String, Error> {
        String::from_utf8(self.document(digest, limit)?)
            .map_err(|_| Error::new(Code::NoModule, format!("the manifest {digest} is not UTF-8")))
    }

    /// Passes a blob to `consume` and checks its digest. A wrong digest explains any other failure,
    /// so it is reported first.
    pub(super) fn read<T>(
        &self,
        digest: Digest,
        limit: u64,
        consume: impl FnOnce(&mut dyn Read) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let span = self.archive.as_ref().map(|contents| contents.blobs.get(&digest).copied());
        let bytes = self.reader(&format!("blobs/sha256/{}", digest.hex()), span)?;
        let bytes = bytes.ok_or_else(|| {
            Error::new(
                Code::NotFound,
                format!("the layout lacks the blob {digest}; export it again"),
            )
        })?;
        if bytes.limit() > limit {
            let detail = format!("the blob {digest} is larger than the limit of {limit} bytes");
            return Err(Error::new(Code::TooLarge, detail));
        }
        let mut blob = HashingReader { bytes, hasher: Hasher::default() };
        let result = consume(&mut blob);
        io::copy(&mut blob, &mut io::sink()).map_err(|error| Error::from_stream(&error))?;
        match blob.hasher.finish() {
            actual if actual == digest => result,
            actual => Err(Error::new(
                Code::ChecksumMismatch,
                format!("the blob {digest} is damaged: it has the digest {actual}; copy it again"),
            )),
        }
    }

    /// Opens one file. `span` is `None` for a directory, and `Some(None)` if the tar lacks the
    /// file.
    fn reader(&self, name: &str, span: Option<Option<Span>>) -> Result<Option<FileRange>, Error> {
        let path = if span.is_some() { self.path.clone() } else { self.path.join(name) };
        let mut file = match open(&path) {
            Err(error) if span.is_none() && error.code() == Code::NotFound => return Ok(None),
            other => other?,
        };
        let Some((start, size)) = span.unwrap_or(Some((0, file.size))) else { return Ok(None) };
        file.seek(SeekFrom::Start(start)).map_err(|error| Error::from_stream(&error))?;
        Ok(Some(file.take(size)))
    }
}

type FileRange = io::Take<SourceFile>;

fn read_whole(bytes: impl Read, limit: usize) -> Result<Vec<u8>, Error> {
    let mut whole = Vec::new();
    let read = bytes.take(limit as u64 + 1).read_to_end(&mut whole);
    match read.map_err(|error| Error::from_stream(&error))? {
        size if size <= limit => Ok(whole),
        _ => {
            Err(Error::new(Code::TooLarge, format!("it is larger than the limit of {limit} bytes")))
        }
    }
}

fn scan(path: &Path) -> Result<TarIndex, Error> {
    let damaged = |cause: &dyn ToString| {
        let cause = printable(&cause.to_string(), 200);
        Error::new(Code::InvalidModule, format!("it is damaged, or no tar archive ({cause})"))
    };
    let mut file = open(path)?;
    let length = file.size;
    match read_whole((&mut file).take(4), 4)?[..] {
        [0x1f, 0x8b, ..] | [0x28, 0xb5, 0x2f, 0xfd] | [0xfd, b'7', ..] | [b'P', b'K', 3, 4] => {
            return Err(Error::new(Code::NoModule, "it is compressed; decompress it first"));
        }
        [0, b'a', b's', b'm'] => {
            let detail = "it is a Wasm module; `larder warm file:///…` takes those";
            return Err(Error::new(Code::NoModule, detail));
        }
        _ => file.rewind().map_err(|error| damaged(&error))?,
    }
    let left = Cell::new(MAX_HEADERS);
    let mut archive = tar::Archive::new(HeaderLimiter { file, left: &left });
    let mut contents = TarIndex::default();
    for (count, entry) in archive.entries_with_seek().map_err(|it| damaged(&it))?.enumerate() {
        let entry = entry.map_err(|error| damaged(&error))?;
        left.set(MAX_HEADERS);
        if count >= MAX_ENTRIES {
            return Err(Error::new(
                Code::TooLarge,
                format!("it has more than {MAX_ENTRIES} entries"),
            ));
        }
        if !entry.header().entry_type().is_file() {
            continue;
        }
        let span = (entry.raw_file_position(), entry.size());
        if span.0.saturating_add(span.1) > length {
            return Err(damaged(&"it ends in the middle of a file; copy it again"));
        }
        let path = normalised_path(&String::from_utf8_lossy(&entry.path_bytes()));
        // The layout may be in a folder inside the archive.
        match path.rsplit('/').collect::<Vec<_>>()[..] {
            ["index.json", ref folders @ ..]
                if contents.index.is_none_or(|(depth, _)| folders.len() <= depth) =>
            {
                contents.index = Some((folders.len(), span));
            }
            [hex, "sha256", "blobs", ..] => {
                contents.blobs.extend(hex.parse().map(|digest| (digest, span)));
            }
            _ => {}
        }
    }
    Ok(contents)
}

/// Limits an entry's headers, since `tar` holds long names and extended headers in memory, whatever
/// their size.
struct HeaderLimiter<'a> {
    file: SourceFile,
    left: &'a Cell<usize>,
}

impl Read for HeaderLimiter<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.file.read(buffer)?;
        let left = self.left.get().checked_sub(count);
        self.left.set(left.ok_or_else(|| io::Error::other("an entry has over 64 KiB of headers"))?);
        Ok(count)
    }
}

impl Seek for HeaderLimiter<'_> {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        self.file.seek(to)
    }
}

struct HashingReader {
    bytes: FileRange,
    hasher: Hasher,
}

impl Read for HashingReader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.bytes.read(buffer)?;
        self.hasher.update(&buffer[..count]);
        Ok(count)
    }
}

const MAX_HEADERS: usize = 64 << 10;
const MAX_ENTRIES: usize = 250_000;
