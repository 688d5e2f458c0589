//! `stateDir`, which belongs to one process at a time. All of this blocks.

use std::{
    collections::BTreeMap,
    fs::{self, DirBuilder, File, TryLockError},
    io::{self, BufReader, Write},
    os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt},
    path::{Path, PathBuf},
};

use anyhow::Context;
use larder_cache::Digest;
use parking_lot::Mutex;

use super::{Declaration, directory::Directory, memory::Memory};
use crate::json_file;

pub(crate) struct StateDir {
    dir: Directory,
    root: PathBuf,
    /// Names this directory's holds in the cache. Paths will not do, since all pods use the same.
    pub(super) owner: Digest,
    locked: Mutex<File>,
}

/// Another process has the directory.
#[derive(Debug)]
pub(crate) struct Busy;

impl std::fmt::Display for Busy {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("another larder is using it; give each sidecar a stateDir of its own")
    }
}

impl std::error::Error for Busy {}

impl StateDir {
    pub(super) fn open(dir: &Path) -> anyhow::Result<Self> {
        let open = || {
            let (directory, root) = (Directory::new(dir.to_owned(), PRIVATE), dir.join("v1"));
            directory.ensure()?;
            let locked = Mutex::new(create_and_lock(&root)?);
            let path = root.join("owner");
            let known = match fs::read(&path) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => None,
                other => String::from_utf8_lossy(&other?).parse().ok(),
            };
            let owner = known.unwrap_or_else(|| {
                // The generator's seed alone may repeat in pods that start together.
                Digest::of(format!(
                    "{:?}",
                    std::hash::BuildHasher::hash_one(&std::hash::RandomState::new(), dir)
                ))
            });
            if known.is_none() {
                write_owner(&root, &owner)?;
            }
            anyhow::Ok(Self { dir: directory, root, owner, locked })
        };
        open().with_context(|| format!("cannot use stateDir {}", dir.display()))
    }

    /// Brings back what someone has deleted, but for the plugins' own files.
    pub(super) fn restore(&self) -> anyhow::Result<()> {
        let mut locked = self.locked.lock();
        self.dir.ensure()?;
        let lock = locked.metadata()?.ino();
        if !fs::metadata(self.root.join("lock")).is_ok_and(|named| named.ino() == lock) {
            *locked = create_and_lock(&self.root)?;
        }
        if !self.root.join("owner").try_exists()? {
            write_owner(&self.root, &self.owner)?;
        }
        Ok(create_private(&self.root)?)
    }

    pub(super) fn trials(&self) -> PathBuf {
        self.root.join("trials")
    }

    /// Fails if a file cannot be read, since starting without it would undo its rollbacks and then
    /// overwrite it. A file that is read and makes no sense is set aside.
    pub(super) fn load(&self) -> anyhow::Result<BTreeMap<String, Memory>> {
        let mut memories = BTreeMap::new();
        for (name, path, memory) in read_all(&self.root)? {
            if let Some(memory) = memory {
                memories.insert(name, memory);
                continue;
            }
            let kept = path.with_added_extension("damaged");
            fs::rename(&path, &kept)
                .with_context(|| format!("cannot set {} aside", path.display()))?;
            let kept = &*kept.to_string_lossy();
            tracing::warn!(plugin = name, kept, "its saved state is damaged, so it starts afresh");
        }
        Ok(memories)
    }

    /// For each plugin that was last degraded and runs no fallback: the URL and digest of what it
    /// runs. It needs no lock, since files are replaced whole.
    pub(crate) fn degraded_versions(
        dir: &Path,
    ) -> anyhow::Result<BTreeMap<String, (String, Digest)>> {
        let running = |(name, _, memory): (String, PathBuf, Option<Memory>)| {
            let memory = memory.filter(|memory| memory.trouble.is_some())?;
            let version = memory.latest().filter(|it| !it.is_fallback)?;
            let digest = version.index.or(version.manifest).unwrap_or(version.module);
            Some((name, (version.url.clone(), digest)))
        };
        Ok(read_all(&dir.join("v1"))?.into_iter().filter_map(running).collect())
    }

    pub(super) fn save(&self, name: &str, memory: &Memory) -> anyhow::Result<()> {
        let path = self.file(name);
        if !json_file::holds(&path, memory) {
            self.restore()?;
            replace(&path, |file| json_file::write(file, memory))?;
        }
        Ok(())
    }

    pub(super) fn has(&self, name: &str) -> bool {
        self.file(name).exists()
    }

    pub(super) fn remove(&self, name: &str) -> io::Result<()> {
        if self.has(name) { fs::remove_file(self.file(name)) } else { Ok(()) }
    }

    /// A control plane's names are any text, which must not become a path.
    fn file(&self, name: &str) -> PathBuf {
        let name = if Declaration::is_name(name) {
            name.into()
        } else {
            format!("~{}", Digest::of(name).hex())
        };
        self.root.join(format!("plugins/{name}.json"))
    }
}

/// Each plugin's name, its file, and its state unless that is damaged.
fn read_all(root: &Path) -> anyhow::Result<Vec<(String, PathBuf, Option<Memory>)>> {
    let unreadable =
        |path: &Path| format!("cannot read {}, which is left as it is", path.display());
    let dir = root.join("plugins");
    let files = match fs::read_dir(&dir) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
        files => files.with_context(|| unreadable(&dir))?,
    };
    let mut all = Vec::new();
    for file in files {
        let path = file.with_context(|| unreadable(&dir))?.path();
        let Some(name) = path.file_name().and_then(|name| name.to_str()?.strip_suffix(".json"))
        else {
            continue;
        };
        let file = File::open(&path).with_context(|| unreadable(&path))?;
        let memory: Option<Memory> = match serde_json::from_reader(BufReader::new(file)) {
            Err(error) if error.is_io() => return Err(error).with_context(|| unreadable(&path)),
            memory => memory.ok(),
        };
        let relayed = memory.as_ref().and_then(|memory| memory.relayed.as_ref());
        all.push((relayed.map_or(name, |relayed| &relayed.key).to_owned(), path, memory));
    }
    Ok(all)
}

fn create_and_lock(root: &Path) -> anyhow::Result<File> {
    create_private(root)?;
    let file = File::options().append(true).create(true).open(root.join("lock"))?;
    match file.try_lock() {
        Ok(()) => Ok(file),
        Err(TryLockError::WouldBlock) => Err(Busy.into()),
        Err(TryLockError::Error(error)) => Err(error.into()),
    }
}

fn create_private(root: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(PRIVATE).create(root.join("plugins"))
}

fn write_owner(root: &Path, owner: &Digest) -> io::Result<()> {
    replace(&root.join("owner"), |mut file| write!(file, "{owner}").and_then(|()| file.sync_all()))
}

/// The lock makes one name for the draft enough, so that a kill leaves no growing litter.
fn replace(path: &Path, write: impl FnOnce(File) -> io::Result<()>) -> io::Result<()> {
    let draft = path.with_added_extension("new");
    write(File::options().write(true).create(true).truncate(true).mode(0o600).open(&draft)?)?;
    fs::rename(draft, path)?;
    path.parent().map_or(Ok(()), |dir| File::open(dir)?.sync_all())
}

/// The state has the plugins' settings.
const PRIVATE: u32 = 0o700;
