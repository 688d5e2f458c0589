use std::{
    fs::File,
    io::{self, Read},
    path::Path,
};

use tempfile::NamedTempFile;

use crate::{Digest, Error, Hasher, Store, temp, validate::validate};

/// A valid module that is not in the store yet. Dropping it leaves no trace.
#[derive(Debug)]
pub struct Staged {
    pub(crate) file: NamedTempFile,
    pub(crate) size: u64,
    digest: Digest,
    has_plain_code: bool,
}

impl Staged {
    /// The digest of the module.
    pub fn digest(&self) -> Digest {
        self.digest
    }

    /// Whether its functions are known to use no instruction newer than WebAssembly 2.0.
    pub fn has_plain_code(&self) -> bool {
        self.has_plain_code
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
        let (writer, mut has_reserve) = (self.writer(&[]), true);
        let file = writer.retry(0, || temp::create(&self.layout))?;
        let mut source = Counted { source, size: 0, limit: self.limits.max_module_size };
        let (mut hasher, mut written) = (Hasher::default(), 0);
        let verdict = validate(&mut |buffer| {
            let count = source.read(buffer)?;
            hasher.update(&buffer[..count]);
            writer.append(&file, &buffer[..count])?;
            if source.size >= written + WRITE_BEHIND {
                start_writing(file.as_file(), std::mem::replace(&mut written, source.size));
                has_reserve = has_reserve && writer.keep_reserve();
            }
            Ok(count)
        });
        if matches!(verdict, Err(Error::Invalid { .. })) {
            // A bomb or a broken stream is the better explanation, if it is one.
            let mut scrap = vec![0; 64 << 10];
            while source.read(&mut scrap)? > 0 {}
        }
        let has_plain_code = verdict?;
        start_writing(file.as_file(), written);
        Ok(Staged { file, size: source.size, digest: hasher.finish(), has_plain_code })
    }
}

/// Sets the disk to work on all after `offset`, so that the commit's sync finds little left to do.
/// With this advice, Linux writes dirty pages out and keeps them.
fn start_writing(file: &File, offset: u64) {
    #[cfg(target_os = "linux")]
    let _ = rustix::fs::fadvise(file, offset, None, rustix::fs::Advice::DontNeed);
    #[cfg(not(target_os = "linux"))]
    let _ = (file, offset);
}

const WRITE_BEHIND: u64 = 1 << 20;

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
