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
            let known = fs::read_to_string(&path).ok().and_then(|text| text.parse().ok());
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

    /// A file that cannot be read counts as absent.
    pub(super) fn load(&self) -> io::Result<BTreeMap<String, Memory>> {
        Self::load_from(&self.root)
    }

    /// For each plugin that was last degraded and runs no fallback: the URL and digest of what it
    /// runs. It needs no lock, since files are replaced whole.
    pub(crate) fn held_back(dir: &Path) -> BTreeMap<String, (String, Digest)> {
        let memories = Self::load_from(&dir.join("v1")).unwrap_or_default().into_iter();
        let running = |(name, memory): (String, Memory)| {
            let version =
                memory.trouble.and(memory.versions.first()).filter(|it| !it.is_fallback)?;
            Some((
                name,
                (version.url.clone(), version.index.or(version.manifest).unwrap_or(version.module)),
            ))
        };
        memories.filter_map(running).collect()
    }

    fn load_from(root: &Path) -> io::Result<BTreeMap<String, Memory>> {
        let files = fs::read_dir(root.join("plugins"))?.flatten().filter_map(|file| {
            let name = file.file_name().to_str()?.strip_suffix(".json")?.to_owned();
            let memory: Option<Memory> =
                fs::read(file.path()).ok().and_then(|json| serde_json::from_slice(&json).ok());
            if memory.is_none() {
                tracing::warn!(plugin = name, "its saved state is damaged, so it starts afresh");
            }
            let memory = memory?;
            Some((memory.relayed.as_ref().map_or(name, |relayed| relayed.key.clone()), memory))
        });
        Ok(files.collect())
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
