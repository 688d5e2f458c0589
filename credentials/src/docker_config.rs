use std::{env, io::ErrorKind, path::PathBuf};

use crate::{Error, Keyring, file};

/// Where logins are kept. The default is nowhere.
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

    /// Wherever docker and podman keep theirs. None of those files need exist.
    pub fn discover() -> Self {
        let dir = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
        let in_home = |name| dir("HOME").map(|home| home.join(name));
        let containers = |dir: PathBuf| dir.join("containers/auth.json");
        let paths = [
            dir("REGISTRY_AUTH_FILE"),
            dir("DOCKER_CONFIG").or_else(|| in_home(".docker")).map(|dir| dir.join("config.json")),
            dir("XDG_RUNTIME_DIR").map(containers),
            dir("XDG_CONFIG_HOME").or_else(|| in_home(".config")).map(containers),
        ];
        Self { paths: paths.into_iter().flatten().collect(), required: false }
    }

    /// Reads the files as they are now. This blocks.
    ///
    /// A file that cannot be used hides no other, so its error comes beside the keyring.
    pub fn load(&self) -> (Keyring, Vec<Error>) {
        let mut keyring = Keyring::default();
        let mut errors = Vec::new();
        for path in &self.paths {
            match file::load(path, Keyring::from_text) {
                Ok(found) => keyring.append(found),
                Err(Error::Read { cause, .. })
                    if cause.kind() == ErrorKind::NotFound && !self.required => {}
                Err(error) => errors.push(error),
            }
        }
        (keyring, errors)
    }
}
