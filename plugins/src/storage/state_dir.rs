//! `stateDir`, where each plugin's state is saved. One process at a time has its lock.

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

use super::{Directory, json_file, migration::migrate};
use crate::model::{PluginSpec, SavedState, Template, Version};

pub(crate) struct StateDir {
    dir: Directory,
    root: PathBuf,
    /// A random id under which the cache protects this sidecar's modules from eviction. The
    /// directory's path cannot be that id, because all pods use the same path.
    pub(crate) owner: Digest,
    locked: Mutex<File>,
}

/// Another process has locked `stateDir`.
#[derive(Debug)]
pub struct StateDirBusy;

impl std::fmt::Display for StateDirBusy {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("another larder is using it; give each sidecar a stateDir of its own")
    }
}

impl std::error::Error for StateDirBusy {}

impl StateDir {
    pub(crate) fn open(dir: &Path) -> anyhow::Result<Self> {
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
                // `RandomState` is seeded by the system. A seed from the clock could repeat in pods
                // that start together.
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

    /// Recreates the directory, its lock and its owner file if someone has deleted them. Each
    /// plugin saves its own file again.
    pub(crate) fn restore(&self) -> anyhow::Result<()> {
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

    pub(crate) fn trials(&self) -> PathBuf {
        self.root.join("trials")
    }

    /// Reads every plugin's saved state. Fails if a file cannot be read, because starting without
    /// the file would undo its rollbacks and then overwrite it. A file that is read but is not
    /// valid is renamed to `.damaged`.
    pub(crate) fn load(
        &self,
        can_read: impl Fn(&Template) -> bool,
    ) -> anyhow::Result<BTreeMap<String, SavedState>> {
        let mut saved_states = BTreeMap::new();
        let is_valid = |version: &Version| version.settings.template.as_ref().is_none_or(&can_read);
        for (name, path, saved_state) in read_all(&self.root)? {
            if let Some(mut saved_state) = saved_state.filter(|it| it.versions.iter().all(is_valid))
            {
                migrate(&mut saved_state);
                saved_states.insert(name, saved_state);
                continue;
            }
            let kept = path.with_added_extension("damaged");
            fs::rename(&path, &kept)
                .with_context(|| format!("cannot set {} aside", path.display()))?;
            let kept = &*kept.to_string_lossy();
            tracing::warn!(plugin = name, kept, "its saved state is damaged, so it starts afresh");
        }
        Ok(saved_states)
    }

    pub(crate) fn save(&self, name: &str, saved_state: &SavedState) -> anyhow::Result<()> {
        let path = self.file(name);
        if !json_file::has_contents(&path, saved_state) {
            self.restore()?;
            replace(&path, |file| json_file::write(file, saved_state))?;
        }
        Ok(())
    }

    pub(crate) fn has(&self, name: &str) -> bool {
        self.file(name).exists()
    }

    pub(crate) fn remove(&self, name: &str) -> io::Result<()> {
        if self.has(name) { fs::remove_file(self.file(name)) } else { Ok(()) }
    }

    /// The path of a plugin's state file. A name from a control plane may be any text, so a name
    /// that is unsafe in a path is hashed.
    fn file(&self, name: &str) -> PathBuf {
        let name = if PluginSpec::is_valid_name(name) {
            name.into()
        } else {
            format!("~{}", Digest::of(name).hex())
        };
        self.root.join(format!("plugins/{name}.json"))
    }
}

/// The version that a plugin runs, according to its saved state.
pub struct RunningVersion {
    /// The URL that it came from.
    pub url: String,
    /// The digest of its index, or else of its manifest, or else of its module.
    pub digest: Digest,
    /// Whether the plugin has an error.
    pub is_degraded: bool,
}

/// Returns the running version of each plugin that runs no fallback. It reads `state_dir` without
/// its lock, which is safe because files are replaced whole.
pub fn running_versions(state_dir: &Path) -> anyhow::Result<BTreeMap<String, RunningVersion>> {
    let running = |(name, _, saved_state): (String, PathBuf, Option<SavedState>)| {
        let saved_state = saved_state?;
        let version = saved_state.latest().filter(|it| !it.is_fallback)?;
        let digest = version.index.or(version.manifest).unwrap_or(version.module);
        let is_degraded = saved_state.last_error.is_some();
        Some((name, RunningVersion { url: version.url.clone(), digest, is_degraded }))
    };
    Ok(read_all(&state_dir.join("v1"))?.into_iter().filter_map(running).collect())
}

/// Each plugin's name, its file, and its state unless that is damaged.
fn read_all(root: &Path) -> anyhow::Result<Vec<(String, PathBuf, Option<SavedState>)>> {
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
        let saved_state: Option<SavedState> = match serde_json::from_reader(BufReader::new(file)) {
            Err(error) if error.is_io() => return Err(error).with_context(|| unreadable(&path)),
            saved_state => saved_state.ok(),
        };
        let relayed = saved_state.as_ref().and_then(|saved_state| saved_state.relayed.as_ref());
        all.push((relayed.map_or(name, |relayed| &relayed.key).to_owned(), path, saved_state));
    }
    Ok(all)
}

fn create_and_lock(root: &Path) -> anyhow::Result<File> {
    create_private(root)?;
    let file = File::options().append(true).create(true).open(root.join("lock"))?;
    match file.try_lock() {
        Ok(()) => Ok(file),
        Err(TryLockError::WouldBlock) => Err(StateDirBusy.into()),
        Err(TryLockError::Error(error)) => Err(error.into()),
    }
}

fn create_private(root: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(PRIVATE).create(root.join("plugins"))
}

fn write_owner(root: &Path, owner: &Digest) -> io::Result<()> {
    replace(&root.join("owner"), |mut file| write!(file, "{owner}").and_then(|()| file.sync_all()))
}

/// Replaces a file atomically. The directory's lock makes one temporary name enough, so kills do
/// not leave more and more files behind.
fn replace(path: &Path, write: impl FnOnce(File) -> io::Result<()>) -> io::Result<()> {
    let temporary = path.with_added_extension("new");
    write(File::options().write(true).create(true).truncate(true).mode(0o600).open(&temporary)?)?;
    fs::rename(temporary, path)?;
    path.parent().map_or(Ok(()), |dir| File::open(dir)?.sync_all())
}

/// The state holds the plugins' settings, which may be secret.
const PRIVATE: u32 = 0o700;

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::model::{FilterSlot, Settings};

    #[test]
    fn a_state_whose_template_cannot_be_read_is_set_aside() {
        let dir = tempfile::tempdir().unwrap();
        let state_dir = StateDir::open(dir.path()).unwrap();
        for name in ["good", "bad"] {
            let settings =
                Settings { template: Some(Template::new(name.into())), ..Settings::default() };
            let version = json!({
                "url": "file:///a.wasm", "module": Digest::of(name), "size": 8,
                "settings": settings, "isFallback": false,
            });
            let state =
                json!({"slot": FilterSlot::default(), "versions": [version], "rejections": []});
            fs::write(state_dir.file(name), state.to_string()).unwrap();
        }
        let loaded = state_dir.load(|template| template.bytes() == b"good").unwrap();
        assert_eq!(loaded.keys().collect::<Vec<_>>(), ["good"]);
        assert!(dir.path().join("v1/plugins/bad.json.damaged").exists());
    }
}
