//! Caches the digests of module files, so that a module which many plugins use is hashed once.

use std::{
    fs::{File, Metadata},
    io::{self, Write},
    num::NonZeroUsize,
    os::unix::fs::MetadataExt,
    path::Path,
    sync::Arc,
    time::Duration,
};

use lru::LruCache;
use parking_lot::Mutex;
use sha2::{Digest, Sha256};

pub(super) struct ModuleDigests(Mutex<LruCache<FileStat, Arc<KnownDigest>>>);

/// Locked while the file is hashed, so that other callers wait for the result.
type KnownDigest = Mutex<Option<[u8; 32]>>;

impl Default for ModuleDigests {
    fn default() -> Self {
        Self(Mutex::new(LruCache::new(CAPACITY)))
    }
}

impl ModuleDigests {
    /// Returns the SHA-256 of a file. This blocks.
    pub(super) fn get(&self, module: &Path) -> io::Result<[u8; 32]> {
        let file = File::open(module)?;
        let metadata = file.metadata()?;
        // Timestamps are coarse, so a file that was just written may change again and keep its
        // timestamp.
        if metadata.modified()?.elapsed().is_ok_and(|age| age < TIMESTAMP_RESOLUTION) {
            return hash(file);
        }
        let entry = self.0.lock().get_or_insert(FileStat::of(&metadata), Arc::default).clone();
        let mut known = entry.lock();
        let digest = known.map_or_else(|| hash(file), Ok)?;
        Ok(*known.insert(digest))
    }
}

#[derive(PartialEq, Eq, Hash)]
struct FileStat {
    device: u64,
    inode: u64,
    size: u64,
    changed: (i64, i64),
}

impl FileStat {
    fn of(file: &Metadata) -> Self {
        let changed = (file.ctime(), file.ctime_nsec());
        Self { device: file.dev(), inode: file.ino(), size: file.len(), changed }
    }
}

fn hash(mut file: File) -> io::Result<[u8; 32]> {
    let mut hasher = HashWriter(Sha256::new());
    io::copy(&mut file, &mut hasher)?;
    Ok(hasher.0.finalize().into())
}

struct HashWriter(Sha256);

impl Write for HashWriter {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.update(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

const CAPACITY: NonZeroUsize = NonZeroUsize::new(1024).unwrap();
const TIMESTAMP_RESOLUTION: Duration = Duration::from_secs(1);

#[cfg(test)]
mod tests {
    use std::{fs, time::SystemTime};

    use super::*;

    #[test]
    fn a_file_is_hashed_once_until_it_changes() {
        let (file, digests) = (tempfile::NamedTempFile::new().unwrap(), ModuleDigests::default());
        fs::write(&file, "one").unwrap();
        file.as_file().set_modified(SystemTime::UNIX_EPOCH).unwrap();
        assert_eq!(digests.get(file.path()).unwrap()[..], Sha256::digest("one")[..]);

        let stat = FileStat::of(&fs::metadata(&file).unwrap());
        *digests.0.lock().get(&stat).unwrap().lock() = Some([7; 32]);
        assert_eq!(digests.get(file.path()).unwrap(), [7; 32]);

        fs::write(&file, "two").unwrap();
        assert_eq!(digests.get(file.path()).unwrap()[..], Sha256::digest("two")[..]);
    }
}
