//! The path of each file in a cache directory.

use std::{
    fs::{self, File},
    path::{Path, PathBuf},
    sync::atomic::{AtomicBool, Ordering},
};

use super::digest_dir::{DigestDir, sync_dir};
use crate::{Digest, Error, error::DiskResult};

const FORMAT: &str = "v1";

pub(crate) struct Paths {
    pub(crate) root: PathBuf,
    /// Whether the directories have been synced since this process last created one.
    is_synced: AtomicBool,
    pub(crate) modules: DigestDir,
    /// For each name, the module that it resolved to.
    pub(crate) records: DigestDir,
    /// Hard links to records, for finding a record by the digest of its manifest or module.
    pub(crate) aliases: DigestDir,
    /// The signatures of each manifest.
    pub(crate) evidence: DigestDir,
    /// For each module, when it was last used.
    pub(crate) leases: DigestDir,
    /// Markers for modules that were just committed, and that a hold is about to list.
    pub(crate) pending: DigestDir,
    pub(crate) pins: DigestDir,
    /// For each owner, such as a plugin, the modules that it needs.
    pub(crate) holds: DigestDir,
    /// A lock file for each download in progress.
    pub(crate) download_locks: DigestDir,
    pub(crate) copies: PathBuf,
    pub(crate) temp: PathBuf,
    pub(crate) lock: PathBuf,
    pub(crate) eviction_queue: PathBuf,
}

impl Paths {
    pub(crate) fn new(cache_dir: &Path) -> Self {
        let root = cache_dir.join(FORMAT);
        let dir = |name: &str, suffix| DigestDir { root: root.join(name), suffix };
        Self {
            modules: dir("modules", ".wasm"),
            records: dir("records", ".json"),
            aliases: dir("aliases", ".json"),
            evidence: dir("evidence", ".json"),
            leases: dir("leases", ".used"),
            pending: dir("pending", ".new"),
            pins: dir("pins", ".pin"),
            holds: dir("holds", ".txt"),
            download_locks: dir("claims", ".lock"),
            copies: root.join("copies"),
            temp: root.join("tmp"),
            lock: root.join("lock"),
            eviction_queue: root.join("eviction-queue"),
            is_synced: AtomicBool::new(false),
            root,
        }
    }

    /// Creates the directories. This runs before every write, so that a cache that was deleted
    /// under a running process comes back.
    pub(crate) fn create(&self) -> Result<(), Error> {
        let dirs = [
            &self.modules,
            &self.records,
            &self.aliases,
            &self.evidence,
            &self.leases,
            &self.pins,
            &self.holds,
            &self.download_locks,
        ];
        dirs.map(|dir| &dir.root)
            .into_iter()
            .chain([&self.copies, &self.temp])
            .try_for_each(|dir| self.create_dir(dir))
    }

    /// Opens a marker, which is a file that is only locked or touched. Creates the marker and its
    /// directory if they are missing.
    pub(crate) fn open_marker_in(&self, dir: &DigestDir, key: &Digest) -> Result<File, Error> {
        let path = dir.path(key);
        open_marker(&path).or_else(|_| self.create_dir(&dir.root).and_then(|()| open_marker(&path)))
    }

    fn create_dir(&self, dir: &Path) -> Result<(), Error> {
        if !dir.is_dir() {
            fs::create_dir_all(dir).context("create", dir)?;
            self.is_synced.store(false, Ordering::Relaxed);
        }
        Ok(())
    }

    /// Makes the directories survive a power cut, whichever process created them.
    pub(crate) fn sync(&self) -> Result<(), Error> {
        if !self.is_synced.load(Ordering::Relaxed) {
            self.root.ancestors().take(2).try_for_each(sync_dir)?;
            self.is_synced.store(true, Ordering::Relaxed);
        }
        Ok(())
    }
}

pub(crate) fn files_in(dir: &Path) -> Result<Vec<PathBuf>, Error> {
    let entries = fs::read_dir(dir).if_present("list", dir)?;
    entries.into_iter().flatten().map(|entry| Ok(entry.context("list", dir)?.path())).collect()
}

pub(crate) fn open_marker(path: &Path) -> Result<File, Error> {
    File::options()
        .read(true)
        .write(true)
        .create(true)
        .truncate(false)
        .open(path)
        .context("open", path)
}
