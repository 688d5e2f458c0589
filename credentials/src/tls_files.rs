use std::path::PathBuf;

use parking_lot::Mutex;
use tokio::sync::watch;

use crate::{
    Error, Secret, Subscription, file,
    secret::{AUTHORITIES, CERTIFICATE, Data, KEY},
    view::View,
};

/// PEM files that are followed as if they were one Secret.
pub struct TlsFiles {
    paths: Vec<(&'static str, PathBuf)>,
    /// Locked while reading, so that older contents never replace newer ones.
    view: Mutex<watch::Sender<View>>,
}

impl TlsFiles {
    /// Authorities to trust, and a client certificate with its key. Reads nothing yet.
    pub fn new(
        authorities: Option<PathBuf>,
        certificate: Option<PathBuf>,
        key: Option<PathBuf>,
    ) -> Self {
        let paths = [(AUTHORITIES[0], authorities), (CERTIFICATE[0], certificate), (KEY[0], key)];
        let paths = paths.into_iter().filter_map(|(key, path)| Some((key, path?))).collect();
        Self { paths, view: Mutex::default() }
    }

    /// Reads the files as they are now. This blocks.
    ///
    /// One that is broken or half written leaves its last good value in use,
    /// and is an error only if there is none.
    pub fn reload(&self) -> Result<Subscription, Error> {
        let view = self.view.lock();
        let read = |path| match file::read(path) {
            Ok(bytes) if bytes.is_empty() => Err("is empty".to_owned()),
            read => read.map_err(|error| format!("cannot be read: {error}")),
        };
        let data = Data(self.paths.iter().map(|(key, path)| (*key, read(path))).collect());
        let before = view.borrow().get("").cloned();
        if let Some(secret) = Secret::updated(before.as_ref(), &data) {
            for error in self.errors(&secret).filter(|_| before.is_some()) {
                tracing::warn!(%error, "a TLS file is malformed");
            }
            view.send_modify(|view| drop(view.mounted.insert(String::new(), secret)));
        }
        let subscription = Subscription::new(view.subscribe(), None, "");
        let fatal = subscription
            .value()
            .filter(|secret| secret.tls_problem().is_some())
            .and_then(|secret| self.errors(secret).next());
        fatal.map_or(Ok(subscription), Err)
    }

    fn errors(&self, secret: &Secret) -> impl Iterator<Item = Error> {
        secret.problems.iter().filter_map(|(key, problem)| {
            let (_, path) = self.paths.iter().find(|(own, _)| own == key)?;
            Some(Error::Malformed { what: path.display().to_string(), problem: problem.clone() })
        })
    }
}
