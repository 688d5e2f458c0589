//! The value under one key of a Secret, for callers that need more than logins and TLS material.

use std::{
    fmt, fs, io,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    sync::Arc,
};

use secrecy::{ExposeSecret, SecretSlice};

use super::{Secrets, split_name};
use crate::{Error, file, task};

/// Secret bytes, which do not print. Values are equal if their bytes are.
#[derive(Clone)]
pub struct SecretValue {
    bytes: Arc<SecretSlice<u8>>,
    revision: String,
}

impl SecretValue {
    /// `revision` must not be derived from `bytes`.
    pub fn new(bytes: Vec<u8>, revision: String) -> Self {
        Self { bytes: Arc::new(bytes.into()), revision }
    }

    /// Reads a regular file of at most 4 MiB.
    pub async fn read(path: PathBuf) -> Result<Self, Error> {
        task::blocking(move || Self::read_file(&path).map_err(|cause| Error::Read { path, cause }))
            .await
    }

    /// The bytes.
    pub fn expose(&self) -> &[u8] {
        self.bytes.expose_secret()
    }

    /// Identifies this state of the Secret or the file. Unlike a hash, it does not help anyone to
    /// guess the value, so it may be saved.
    pub fn revision(&self) -> &str {
        &self.revision
    }

    fn read_file(path: &Path) -> io::Result<Self> {
        // Opening a pipe would block.
        if !fs::metadata(path)?.is_file() {
            return Err(io::Error::other("it is not a regular file"));
        }
        let (bytes, stat) = (file::read(path)?, fs::metadata(path)?);
        let revision = format!("file {} {}.{}", stat.ino(), stat.ctime(), stat.ctime_nsec());
        Ok(Self::new(bytes, revision))
    }
}

impl PartialEq for SecretValue {
    fn eq(&self, other: &Self) -> bool {
        self.expose() == other.expose()
    }
}

impl fmt::Debug for SecretValue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SecretValue").finish_non_exhaustive()
    }
}

impl Secrets {
    /// Whether Kubernetes allows this key in a Secret. Such a key is safe as a file name.
    pub fn is_valid_key(key: &str) -> bool {
        !["", "."].contains(&key)
            && !key.starts_with("..")
            && key.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c))
    }

    /// Makes the watches keep these keys of these Secrets from now on. A new key makes them list
    /// their Secrets again, so it is cheaper to name many at once than to leave that to
    /// [`value`](Self::value).
    pub fn keep_values<'a>(&self, keys: impl IntoIterator<Item = (&'a str, &'a str)>) {
        self.known.send_if_modified(|known| {
            let before = known.kept_count;
            for (name, key) in keys {
                known.keep_value(split_name(name).1, key);
            }
            known.kept_count > before
        });
    }

    /// Returns the value of `key` in the Secret `name`. If the API server has yet to list that key,
    /// this waits up to ten seconds.
    pub async fn value(&self, name: &str, key: &str) -> Result<SecretValue, Error> {
        let no_key = || Error::MissingKey { name: name.to_owned(), key: key.to_owned() };
        if !Self::is_valid_key(key) {
            return Err(no_key());
        }
        let bare_name = split_name(name).1;
        self.get(name).await?;
        let is_mounted = self.known.borrow().mounted.contains_key(bare_name);
        if let Some(dir) = self.sources.dir.as_ref().filter(|_| is_mounted) {
            return SecretValue::read(dir.join(bare_name).join(key)).await.map_err(|error| {
                match error {
                    Error::Read { cause, .. } if cause.kind() == io::ErrorKind::NotFound => {
                        no_key()
                    }
                    error => error,
                }
            });
        }
        self.keep_values([(name, key)]);
        self.await_list(|known, watch| {
            let kept = known.kept_value(bare_name, key);
            watch.covers(bare_name)
                && kept.is_some_and(|kept| kept.number > watch.listed_kept_count)
        })
        .await?;
        let known = self.known.borrow();
        known.kept_value(bare_name, key).and_then(|kept| kept.value.clone()).ok_or_else(no_key)
    }
}
