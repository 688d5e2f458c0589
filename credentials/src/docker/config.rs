//! Finds and reads the files in which docker and podman keep logins.

use std::{
    env,
    io::ErrorKind,
    path::{Path, PathBuf},
};

use rustix::process::getuid;

use super::Keyring;
use crate::{Error, file};

/// The paths of docker config files. The default has none.
#[derive(Debug, Clone, Default)]
pub struct DockerConfig {
    paths: Vec<PathBuf>,
    required: bool,
}

impl DockerConfig {
    /// One file, which must exist.
    pub fn file(path: impl Into<PathBuf>) -> Self {
        Self { paths: vec![path.into()], required: true }
    }

    /// The usual files of docker and podman. Any of them may be missing.
    pub fn discover() -> Self {
        let dir = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
        let in_home = |name| dir("HOME").map(|home| home.join(name));
        let containers = |dir: PathBuf| dir.join("containers/auth.json");
        let per_user =
            || Path::new(PODMAN_RUN_DIR).join(format!("{}/auth.json", getuid().as_raw()));
        let paths = [
            dir("REGISTRY_AUTH_FILE"),
            dir("DOCKER_CONFIG").or_else(|| in_home(".docker")).map(|dir| dir.join("config.json")),
            Some(dir("XDG_RUNTIME_DIR").map_or_else(per_user, containers)),
            dir("XDG_CONFIG_HOME").or_else(|| in_home(".config")).map(containers),
        ];
        Self { paths: paths.into_iter().flatten().collect(), required: false }
    }

    /// Reads the files as they are now. This blocks.
    ///
    /// A file that cannot be used does not stop the others from loading, so errors are returned
    /// beside the keyring.
    pub fn load(&self) -> (Keyring, Vec<Error>) {
        let mut keyring = Keyring::default();
        let mut errors = Vec::new();
        for path in &self.paths {
            match file::load(path, Keyring::from_text) {
                Ok(found) => keyring.append(found),
                Err(Error::Read { cause, .. })
                    if !self.required && is_absent(path, cause.kind()) => {}
                Err(error) => errors.push(error),
            }
        }
        (keyring, errors)
    }
}

fn is_absent(path: &Path, cause: ErrorKind) -> bool {
    // Podman run as root makes this directory unreadable to other users. Their file then counts as
    // missing.
    matches!(cause, ErrorKind::NotFound | ErrorKind::NotADirectory)
        || path.starts_with(PODMAN_RUN_DIR) && !path.exists()
}

/// Where podman keeps each user's logins when `XDG_RUNTIME_DIR` is not set.
const PODMAN_RUN_DIR: &str = "/run/containers";
