//! Reads Secrets that are mounted as directories.
//!
//! The directories are polled. That costs a few small reads, and unlike inotify it works on every
//! file system and cannot run out of watches.

use std::{
    convert::Infallible,
    fs, io,
    path::{Path, PathBuf},
    time::Duration,
};

use tokio::sync::watch;

use super::{
    known::{KnownSecrets, parse_update},
    secret::{SecretData, used_keys},
};
use crate::{error::Problem, file, task};

#[derive(Clone)]
pub(super) struct MountedDir {
    pub(super) dir: PathBuf,
    pub(super) known: watch::Sender<KnownSecrets>,
}

impl MountedDir {
    pub(super) async fn poll(self) -> Infallible {
        loop {
            tokio::time::sleep(POLL_INTERVAL).await;
            let mounted = self.clone();
            let _ = task::blocking(move || mounted.refresh()).await;
        }
    }

    /// Reads the directory for the first time, and warns if it cannot be used. This blocks.
    pub(super) fn load(&self) {
        match self.refresh() {
            Err(error) => {
                tracing::warn!(dir = &*self.dir.to_string_lossy(), %error, "cannot read secretsDir")
            }
            Ok(()) if used_keys().any(|key| self.dir.join(key).is_file()) => {
                tracing::warn!(
                    dir = &*self.dir.to_string_lossy(),
                    "secretsDir is itself a Secret; mount each one as a folder inside it"
                );
            }
            Ok(()) => {}
        }
    }

    /// Reads every Secret again. If the directory cannot be listed, the last known Secrets stay.
    fn refresh(&self) -> io::Result<()> {
        let mut names = Vec::new();
        for entry in fs::read_dir(&self.dir)? {
            let name = entry?.file_name().into_string().ok();
            names
                .extend(name.filter(|name| !name.starts_with('.') && self.dir.join(name).is_dir()));
        }
        for name in &names {
            let before = self.known.borrow().mounted.get(name).cloned();
            if let Some(secret) =
                read(&self.dir.join(name)).and_then(|data| parse_update(name, before, &data))
            {
                self.known.send_modify(|known| drop(known.mounted.insert(name.clone(), secret)));
            }
        }
        self.known.send_if_modified(|known| {
            known.mounted.extract_if(.., |name, _| !names.contains(name)).count() > 0
        });
        Ok(())
    }
}

/// Reads one Secret. Kubelet updates a Secret by pointing the link `..data` at a new directory.
/// Returns `None` if that happened during the read, so that old and new keys are never mixed.
fn read(dir: &Path) -> Option<SecretData> {
    let generation =
        || fs::canonicalize(dir.join("..data")).or_else(|_| fs::canonicalize(dir)).ok();
    let root = generation()?;
    let values = used_keys().filter_map(|key| match file::read(&root.join(key)) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => None,
        read => Some((key, read.map_err(|error| Problem::with_cause("cannot be read", error)))),
    });
    let data = SecretData(values.collect());
    (generation()? == root).then_some(data)
}

const POLL_INTERVAL: Duration = Duration::from_millis(250);
