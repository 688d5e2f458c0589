//! Where each file lives. `docs/cache.md` describes the format.

use std::{
    ffi::OsStr,
    fs::{self, File, Metadata},
    io,
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
    sync::atomic::{AtomicBool, Ordering},
    time::SystemTime,
};

use crate::{Digest, Error, error::DiskResult};

const FORMAT: &str = "v1";

pub(crate) struct Layout {
    pub(crate) root: PathBuf,
    durable: AtomicBool,
    pub(crate) modules: Shelf,
    pub(crate) records: Shelf,
    pub(crate) aliases: Shelf,
    pub(crate) evidence: Shelf,
    pub(crate) leases: Shelf,
    pub(crate) pending: Shelf,
    pub(crate) pins: Shelf,
    pub(crate) holds: Shelf,
    pub(crate) claims: Shelf,
    pub(crate) copies: PathBuf,
    pub(crate) temp: PathBuf,
    pub(crate) lock: PathBuf,
    pub(crate) eviction_queue: PathBuf,
}

impl Layout {
    pub(crate) fn new(dir: &Path) -> Self {
        let root = dir.join(FORMAT);
        let shelf = |name: &str, suffix| Shelf { dir: root.join(name), suffix };
        Self {
            modules: shelf("modules", ".wasm"),
            records: shelf("records", ".json"),
            aliases: shelf("aliases", ".json"),
            evidence: shelf("evidence", ".json"),
            leases: shelf("leases", ".used"),
            pending: shelf("pending", ".new"),
            pins: shelf("pins", ".pin"),
            holds: shelf("holds", ".txt"),
            claims: shelf("claims", ".lock"),
            copies: root.join("copies"),
            temp: root.join("tmp"),
            lock: root.join("lock"),
            eviction_queue: root.join("eviction-queue"),
            durable: AtomicBool::new(false),
            root,
        }
    }

    /// Runs before every write, so that a cache deleted under a live process comes back.
    pub(crate) fn create(&self) -> Result<(), Error> {
        let shelves = [
            &self.modules,
            &self.records,
            &self.aliases,
            &self.evidence,
            &self.leases,
            &self.pins,
            &self.holds,
            &self.claims,
        ];

        shelves
            .map(|shelf| &shelf.dir)
            .into_iter()
            .chain([&self.copies, &self.temp])
            .try_for_each(|dir| self.create_dir(dir))
    }

    /// Opens a shelf's file that is only ever locked or stamped, creating what is missing.
    pub(crate) fn marker(&self, shelf: &Shelf, key: &Digest) -> Result<File, Error> {
        let path = shelf.path(key);
        open_marker(&path)
            .or_else(|_| self.create_dir(&shelf.dir).and_then(|()| open_marker(&path)))
    }

    fn create_dir(&self, dir: &Path) -> Result<(), Error> {
        if !dir.is_dir() {
            fs::create_dir_all(dir).doing("create", dir)?;
            self.durable.store(false, Ordering::Relaxed);
        }
        Ok(())
    }

    /// Makes the directories themselves survive a power cut, whoever created them.
    pub(crate) fn sync(&self) -> Result<(), Error> {
        if !self.durable.load(Ordering::Relaxed) {
            self.root.ancestors().take(2).try_for_each(sync_dir)?;
            self.durable.store(true, Ordering::Relaxed);
        }
        Ok(())
    }
}

/// A directory whose files are named by a digest.
pub(crate) struct Shelf {
    dir: PathBuf,
    suffix: &'static str,
}

impl Shelf {
    pub(crate) fn path(&self, key: &Digest) -> PathBuf {
        // Every hit comes here, so it allocates once.
        let mut path = PathBuf::with_capacity(self.dir.as_os_str().len() + 80);
        path.extend([&*self.dir, Path::new(key.digits().as_str())]);
        path.as_mut_os_string().push(self.suffix);
        path
    }

    pub(crate) fn metadata(&self, key: &Digest) -> Result<Option<Metadata>, Error> {
        let path = self.path(key);
        fs::metadata(&path).if_present("examine", &path)
    }

    /// When a file was last added, replaced or removed.
    pub(crate) fn modified(&self) -> Option<SystemTime> {
        fs::metadata(&self.dir).and_then(|dir| dir.modified()).ok()
    }

    /// Files with other names are not ours, and are left alone.
    pub(crate) fn keys(&self) -> Result<Vec<Digest>, Error> {
        let key_of = |name: &OsStr| {
            let stem = name.to_str()?.strip_suffix(self.suffix)?;
            stem.parse().ok().filter(|key: &Digest| key.digits().as_str() == stem)
        };
        let mut keys = Vec::new();
        for entry in fs::read_dir(&self.dir).if_present("list", &self.dir)?.into_iter().flatten() {
            keys.extend(key_of(&entry.doing("list", &self.dir)?.file_name()));
        }
        Ok(keys)
    }

    /// Returns whether the file was there.
    pub(crate) fn remove(&self, key: &Digest) -> Result<bool, Error> {
        let path = self.path(key);
        Ok(fs::remove_file(&path).if_present("remove", &path)?.is_some())
    }

    pub(crate) fn sync(&self) -> Result<(), Error> {
        sync_dir(&self.dir)
    }
}

pub(crate) fn files_in(dir: &Path) -> Result<Vec<PathBuf>, Error> {
    let entries = fs::read_dir(dir).if_present("list", dir)?;
    entries.into_iter().flatten().map(|entry| Ok(entry.doing("list", dir)?.path())).collect()
}

pub(crate) fn open_marker(path: &Path) -> Result<File, Error> {
    File::options()
        .read(true)
        .write(true)
        .create(true)
        .truncate(false)
        .open(path)
        .doing("open", path)
}

/// A marker's number has one width, so that a single write replaces it.
pub(crate) fn write_number(marker: &File, number: u64) -> io::Result<()> {
    marker.write_all_at(format!("{number:020}").as_bytes(), 0)
}

pub(crate) fn read_number(marker: &File) -> Option<u64> {
    let mut digits = [0; 20];
    marker.read_exact_at(&mut digits, 0).ok()?;
    str::from_utf8(&digits).ok()?.parse().ok()
}

fn sync_dir(dir: &Path) -> Result<(), Error> {
    File::open(dir).and_then(|dir| dir.sync_all()).doing("sync", dir)
}
