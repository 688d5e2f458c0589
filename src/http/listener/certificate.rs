//! The certificate of a listener, which follows its Secret or its files.

use std::{
    convert::Infallible,
    fmt,
    sync::Arc,
    time::{Duration, SystemTime},
};

use larder_credentials::{Identity, Secrets, TlsFiles};
use larder_plugins::propagate_panic;
use parking_lot::RwLock;
use tokio_rustls::rustls::{
    self, ServerConfig,
    crypto::aws_lc_rs,
    server::{ClientHello, ResolvesServerCert},
    sign::CertifiedKey,
};

use crate::config::CertificateSource;

pub(crate) struct Certificate {
    origin: Origin,
    /// The last valid one. It outlasts its Secret, since a listener without one can serve nobody.
    identity: RwLock<Option<Identity>>,
}

enum Origin {
    Secret(String, Secrets),
    Files(TlsFiles),
}

impl Certificate {
    /// Fails if files are named that cannot be used. A Secret may come later. This blocks.
    pub(crate) fn open(
        source: CertificateSource,
        secrets: &Secrets,
    ) -> Result<Arc<Self>, larder_credentials::Error> {
        let origin = match source {
            CertificateSource::Secret(name) => Origin::Secret(name, secrets.clone()),
            CertificateSource::Files { certificate, key } => {
                Origin::Files(TlsFiles::new(None, Some(certificate), Some(key)))
            }
        };
        let certificate = Self { origin, identity: RwLock::default() };
        certificate.reload().map(|()| Arc::new(certificate))
    }

    pub(crate) fn server_config(self: &Arc<Self>) -> Result<Arc<ServerConfig>, rustls::Error> {
        let builder = ServerConfig::builder_with_provider(aws_lc_rs::default_provider().into());
        let builder = builder.with_safe_default_protocol_versions()?.with_no_client_auth();
        Ok(Arc::new(builder.with_cert_resolver(self.clone())))
    }

    pub(crate) async fn follow(self: Arc<Self>) -> Infallible {
        loop {
            tokio::time::sleep(POLL_INTERVAL).await;
            let certificate = self.clone();
            // Files that were valid once never fail again: `TlsFiles` logs, and keeps what it had.
            propagate_panic(tokio::task::spawn_blocking(move || certificate.reload()).await);
        }
    }

    /// Why no client can connect, if there has never been a certificate.
    pub(crate) fn problem(&self) -> Option<String> {
        let Origin::Secret(name, secrets) = &self.origin else { return None };
        self.identity.read().is_none().then(|| {
            let problem = match secrets.follow(name).value() {
                Some(secret) => {
                    secret.tls_problem().unwrap_or("it has no tls.crt and tls.key".into())
                }
                None => "it is missing".into(),
            };
            format!("the tlsSecret {name:?} cannot be used: {problem}")
        })
    }

    pub(crate) fn expiry(&self) -> Option<SystemTime> {
        self.identity.read().as_ref().map(Identity::expiry)
    }

    /// This blocks.
    fn reload(&self) -> Result<(), larder_credentials::Error> {
        let latest = match &self.origin {
            Origin::Secret(name, secrets) => secrets.follow(name),
            Origin::Files(files) => files.reload()?,
        };
        if let Some(identity) = latest.value().and_then(|secret| secret.identity()) {
            *self.identity.write() = Some(identity.clone());
        }
        Ok(())
    }
}

impl ResolvesServerCert for Certificate {
    fn resolve(&self, _: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        self.identity.read().as_ref().map(Identity::certified_key)
    }
}

impl fmt::Debug for Certificate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Certificate").field("expiry", &self.expiry()).finish_non_exhaustive()
    }
}

const POLL_INTERVAL: Duration = Duration::from_millis(500);
