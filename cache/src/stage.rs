use std::{
    io::{self, Read, Write},
    path::Path,
};

use tempfile::NamedTempFile;

use crate::{Digest, Error, Hasher, Store, error::DiskResult, temp, validate::validate};

/// A valid module that is not in the store yet. Dropping it leaves no trace.
#[derive(Debug)]
pub struct Staged {
    pub(crate) file: NamedTempFile,
    pub(crate) size: u64,
    digest: Digest,
}

impl Staged {
    /// The digest of the module.
    pub fn digest(&self) -> Digest {
        self.digest
    }

    /// Where its bytes can be read until it is committed or dropped.
    pub fn path(&self) -> &Path {
        self.file.path()
    }
}

impl Store {
    /// Hashes, validates and writes a module in one pass, in bounded memory.
    pub fn stage(&self, source: impl Read) -> Result<Staged, Error> {
        // Processes that never sweep must not let a crash loop fill the disk.
        if let Err(error) = temp::remove_leftovers(&self.layout) {
            tracing::debug!(%error, "cannot remove leftovers");
        }
        let file = temp::create(&self.layout)?;
        let mut source = Counted { source, size: 0, limit: self.limits.max_module_size };
        let mut hasher = Hasher::default();
        let verdict = validate(&mut |buffer| {
            let count = source.read(buffer)?;
            hasher.update(&buffer[..count]);
            file.as_file().write_all(&buffer[..count]).doing("write", file.path())?;
            Ok(count)
        });
        if matches!(verdict, Err(Error::Invalid { .. })) {
            // A bomb or a broken stream is the better explanation, if it is one.
            let mut scrap = vec![0; 64 << 10];
            while source.read(&mut scrap)? > 0 {}
        }
        verdict.map(|()| Staged { file, size: source.size, digest: hasher.finish() })
    }
}

struct Counted<R> {
    source: R,
    size: u64,
    limit: u64,
}

impl<R: Read> Counted<R> {
    fn read(&mut self, buffer: &mut [u8]) -> Result<usize, Error> {
        let count = loop {
            match self.source.read(buffer) {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                other => break other.map_err(Error::Read)?,
            }
        };
        self.size += count as u64;
        if self.size > self.limit {
            return Err(Error::TooLarge { limit: self.limit });
        }
        Ok(count)
    }
}
