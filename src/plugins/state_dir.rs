//! `stateDir`, which belongs to one process at a time. All of this blocks.

use std::{
    collections::BTreeMap,
    fs::{self, DirBuilder, File, TryLockError},
    io::{self, Write},
    os::unix::fs::{DirBuilderExt, OpenOptionsExt},
    path::{Path, PathBuf},
};

use anyhow::Context;
use larder_cache::Digest;

use super::{Declaration, memory::Memory};

pub(crate) struct StateDir {
    root: PathBuf,
    /// Names this directory's hold in the cache. Paths will not do, since all pods use the same.
    pub(super) owner: Digest,
    _locked: File,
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
            let root = dir.join("v1");
            dir.parent().map(fs::create_dir_all).transpose()?;
            create_private(&root)?;
            let locked = File::options().append(true).create(true).open(root.join("lock"))?;
            locked.try_lock().map_err(|error| match error {
                TryLockError::WouldBlock => anyhow::Error::new(Busy),
                TryLockError::Error(error) => error.into(),
            })?;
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
                replace(&path, owner.to_string().as_bytes())?;
            }
            anyhow::Ok(Self { root, owner, _locked: locked })
        };
        open().with_context(|| format!("cannot use stateDir {}", dir.display()))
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

    pub(super) fn save(&self, name: &str, memory: &Memory) -> io::Result<()> {
        create_private(&self.root)?;
        replace(&self.file(name), &serde_json::to_vec(memory)?)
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
        let json = fs::read(&path).with_context(|| unreadable(&path))?;
        let memory: Option<Memory> = serde_json::from_slice(&json).ok();
        let relayed = memory.as_ref().and_then(|memory| memory.relayed.as_ref());
        all.push((relayed.map_or(name, |relayed| &relayed.key).to_owned(), path, memory));
    }
    Ok(all)
}

fn create_private(root: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(root.join("plugins"))
}

/// The lock makes one name for the draft enough, so that a kill leaves no growing litter.
fn replace(path: &Path, contents: &[u8]) -> io::Result<()> {
    let draft = path.with_added_extension("new");
    let mut file =
        File::options().write(true).create(true).truncate(true).mode(0o600).open(&draft)?;
    file.write_all(contents).and_then(|()| file.sync_all())?;
    fs::rename(draft, path)?;
    path.parent().map_or(Ok(()), |dir| File::open(dir)?.sync_all())
}
