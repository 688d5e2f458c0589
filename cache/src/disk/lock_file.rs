//! The contents of the cache's lock file: the size of the cache, and who has the lock.
//!
//! The file has four lines: the bytes of all modules, the mtime of `modules/` at that size, the
//! time of the write, and the holder. The lines have a fixed width, so that one write replaces them
//! all.

use std::{
    fs::{self, File},
    io::Read,
    os::unix::fs::FileExt,
    path::Path,
    sync::LazyLock,
    time::{SystemTime, UNIX_EPOCH},
};

use super::paths::Paths;

/// One reading of the lock file. Two readings differ if the holder reported progress in between.
#[derive(Default, PartialEq)]
pub(crate) struct LockFile {
    text: String,
    modified: Option<SystemTime>,
}

/// The bytes of all modules, recorded so that a commit need not count them. The number is valid
/// only while `modules/` keeps the mtime that was recorded with it.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct CacheSize {
    pub(crate) bytes: u64,
    directory_modified: u128,
}

impl CacheSize {
    pub(crate) fn now(paths: &Paths, bytes: u64) -> Option<Self> {
        Some(Self { bytes, directory_modified: nanoseconds(paths.modules.modified()?) })
    }
}

impl LockFile {
    /// A file that cannot be read counts as empty.
    pub(crate) fn read(path: &Path) -> Self {
        let Ok(file) = File::open(path) else { return Self::default() };
        let mut text = String::new();
        let _ = (&file).take(256).read_to_string(&mut text);
        Self { text, modified: file.metadata().and_then(|found| found.modified()).ok() }
    }

    pub(crate) fn write(file: &File, size: Option<CacheSize>, is_held: bool) {
        let size = match size {
            Some(size) => format!("{:020}\n{:020}", size.bytes, size.directory_modified),
            None => format!("{0:20}\n{0:20}", ""),
        };
        let (now, holder) = (nanoseconds(SystemTime::now()), if is_held { &**HOLDER } else { "" });
        let text = format!("{size}\n{now:020}\n{holder:<100.100}\n");
        if file.write_all_at(text.as_bytes(), 0).is_err() {
            // Truncating works on a full volume. It changes the mtime, and leaves no outdated size.
            let _ = file.set_len(0);
        }
    }

    pub(crate) fn current_size(&self, paths: &Paths) -> Option<CacheSize> {
        let mut lines = self.text.lines();
        let size = CacheSize::now(paths, lines.next()?.parse().ok()?)?;
        (lines.next()?.parse() == Ok(size.directory_modified)).then_some(size)
    }

    pub(crate) fn holder(&self) -> Option<String> {
        let line = self.text.lines().nth(3)?.trim();
        (!line.is_empty()).then(|| line.escape_debug().to_string())
    }
}

fn nanoseconds(time: SystemTime) -> u128 {
    time.duration_since(UNIX_EPOCH).unwrap_or_default().as_nanos()
}

/// Names this process. Process ids repeat between containers, so the host name is added to identify
/// the pod.
static HOLDER: LazyLock<String> = LazyLock::new(|| {
    let host = fs::read_to_string("/proc/sys/kernel/hostname");
    let host = host.map(|host| format!(" on {}", host.trim())).unwrap_or_default();
    format!("process {}{host}", std::process::id())
});
