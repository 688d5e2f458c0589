//! Presents separate PEM files as one Secret, so that they rotate by the same rules.

use std::path::PathBuf;

use parking_lot::Mutex;
use tokio::sync::watch;

use super::{
    Secret, Subscription,
    known::KnownSecrets,
    secret::{CA_KEYS, CERTIFICATE_KEYS, PRIVATE_KEY_KEYS, SecretData},
};
use crate::{Error, error::Problem, file};

/// PEM files that are followed as if they were one Secret.
pub struct TlsFiles {
    /// Each file, with the key of a Secret that it stands for.
    paths: Vec<(&'static str, PathBuf)>,
    /// Holds one Secret, named `""`. It is locked while the files are read, so that older contents
    /// never replace newer ones.
    known: Mutex<watch::Sender<KnownSecrets>>,
}

impl TlsFiles {
    /// Takes the paths of the authorities to trust, and of a client certificate and its key.
    /// Nothing is read yet.
    pub fn new(
        authorities: Option<PathBuf>,
        certificate: Option<PathBuf>,
        key: Option<PathBuf>,
    ) -> Self {
        let paths = [
            (CA_KEYS[0], authorities),
            (CERTIFICATE_KEYS[0], certificate),
            (PRIVATE_KEY_KEYS[0], key),
        ];
        let paths = paths.into_iter().filter_map(|(key, path)| Some((key, path?))).collect();
        Self { paths, known: Mutex::default() }
    }

    /// Reads the files as they are now. This blocks.
    ///
    /// If a file is broken or half written, its last valid contents stay in use. The file causes an
    /// error only if it has never been valid.
    pub fn reload(&self) -> Result<Subscription, Error> {
        let known = self.known.lock();
        let read = |path| match file::read(path) {
            Ok(bytes) if bytes.is_empty() => Err("is empty".into()),
            read => read.map_err(|error| Problem::with_cause("cannot be read", error)),
        };
        let data = SecretData(self.paths.iter().map(|(key, path)| (*key, read(path))).collect());
        let before = known.borrow().get("").cloned();
        if let Some(secret) = Secret::updated(before.as_ref(), &data) {
            for error in self.errors(&secret).filter(|_| before.is_some()) {
                tracing::warn!(%error, "a TLS file is malformed");
            }
            known.send_modify(|known| drop(known.mounted.insert(String::new(), secret)));
        }
        let subscription = Subscription::new(known.subscribe(), None, "");
        let fatal = subscription
            .value()
            .filter(|secret| secret.tls_problem().is_some())
            .and_then(|secret| self.errors(secret).next());
        fatal.map_or(Ok(subscription), Err)
    }

    fn errors(&self, secret: &Secret) -> impl Iterator<Item = Error> {
        secret.problems.iter().filter_map(|(key, problem)| {
            let (_, path) = self.paths.iter().find(|(file_key, _)| file_key == key)?;
            Some(Error::malformed(path.display(), problem.clone()))
        })
    }
}
