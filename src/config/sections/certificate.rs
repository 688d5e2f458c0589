//! Validates the keys that give a listener its certificate: `tlsSecret`, `certFile` and `keyFile`.

use std::path::{Path, PathBuf};

use larder_credentials::Sources;

use crate::config::paths::resolve_path;

#[derive(Clone)]
pub(crate) enum CertificateSource {
    Secret(String),
    Files { certificate: PathBuf, key: PathBuf },
}

impl CertificateSource {
    /// `files` are the certificate and its key. Returns `None` if nothing is set.
    pub(super) fn resolve(
        secret: Option<String>,
        files: [Option<PathBuf>; 2],
        base_dir: &Path,
        secrets: &Sources,
    ) -> Result<Option<Self>, &'static str> {
        match (secret, files.map(|path| resolve_path(base_dir, path))) {
            (None, [None, None]) => Ok(None),
            (Some(name), [None, None]) => {
                require_secrets(secrets).map(|()| Some(Self::Secret(name)))
            }
            (None, [Some(certificate), Some(key)]) => Ok(Some(Self::Files { certificate, key })),
            (None, _) => Err("set both certFile and keyFile, or neither"),
            (Some(_), _) => Err("tlsSecret stands in for certFile and keyFile, so set it or them"),
        }
    }
}

/// For a section that names a Secret.
pub(super) fn require_secrets(secrets: &Sources) -> Result<(), &'static str> {
    match (&secrets.dir, &secrets.kubernetes) {
        (None, None) => {
            Err("it names a Secret, so set credentials.secretsDir or credentials.kubernetes")
        }
        _ => Ok(()),
    }
}
