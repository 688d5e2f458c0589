//! The first step in adding a module: streams it into a temporary file and validates it.

use std::{
    fs::File,
    io::{self, Read},
    path::Path,
};

use tempfile::NamedTempFile;

use crate::{Digest, Error, Hasher, disk::temp, store::Store, validate::validate};

/// A valid module that is not in the store yet. Dropping it leaves no trace.
#[derive(Debug)]
pub struct Staged {
    pub(super) file: NamedTempFile,
    pub(super) size: u64,
    digest: Digest,
}

impl Staged {
    /// The digest of the module.
    pub fn digest(&self) -> Digest {
        self.digest
    }

    /// The temporary file, which exists until the module is committed or this value is dropped.
    pub fn path(&self) -> &Path {
        self.file.path()
    }
}

impl Store {
    /// Hashes, validates and writes a module in one pass, in bounded memory.
    pub fn stage(&self, source: impl Read) -> Result<Staged, Error> {
        // A process that crashes in a loop may never sweep, and its leftovers would fill the disk.
        if let Err(error) = temp::remove_leftovers(&self.paths) {
            tracing::debug!(%error, "cannot remove leftovers");
        }
        let (writer, mut has_reserve) = (self.writer(&[]), true);
        let file = writer.retry(0, || temp::create(&self.paths))?;
        let mut source = LimitedReader { source, size: 0, limit: self.limits.max_module_size };
        let (mut hasher, mut written) = (Hasher::default(), 0);
        let validated = validate(&mut |buffer| {
            let count = source.read(buffer)?;
            hasher.update(&buffer[..count]);
            writer.append(&file, &buffer[..count])?;
            if source.size >= written + WRITEBACK_BYTES {
                start_writeback(file.as_file(), std::mem::replace(&mut written, source.size));
                has_reserve = has_reserve && writer.keep_reserve();
            }
            Ok(count)
        });
        if matches!(validated, Err(Error::Invalid { .. })) {
            // Read to the end. If the stream is too large or broken, that is the more useful error.
            let mut discarded = vec![0; 64 << 10];
            while source.read(&mut discarded)? > 0 {}
        }
        validated?;
        start_writeback(file.as_file(), written);
        Ok(Staged { file, size: source.size, digest: hasher.finish() })
    }
}

/// Starts writing the bytes after `offset` to disk, so that the commit's sync has little left to
/// do. For dirty pages, `DontNeed` makes Linux start the write and keep them cached.
fn start_writeback(file: &File, offset: u64) {
    #[cfg(target_os = "linux")]
    let _ = rustix::fs::fadvise(file, offset, None, rustix::fs::Advice::DontNeed);
    #[cfg(not(target_os = "linux"))]
    let _ = (file, offset);
}

const WRITEBACK_BYTES: u64 = 1 << 20;

struct LimitedReader<R> {
    source: R,
    size: u64,
    limit: u64,
}

impl<R: Read> LimitedReader<R> {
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
