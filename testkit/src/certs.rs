//! Certificates and keys for TLS in tests.

use std::sync::Arc;

use rcgen::{BasicConstraints, CertificateParams, DnType, IsCa, Issuer, KeyPair};
use rustls::{
    RootCertStore, ServerConfig, crypto::CryptoProvider, pki_types::PrivateKeyDer,
    server::WebPkiClientVerifier,
};

/// A certificate with its key.
pub struct Identity {
    pub certificate: rcgen::Certificate,
    pub key: KeyPair,
    params: CertificateParams,
    /// The CA whose client certificates a server with this identity requires.
    clients: Option<Arc<RootCertStore>>,
}

impl Identity {
    /// Self-signed, marked as a CA and valid for 127.0.0.1, as `openssl req -x509` makes it.
    pub fn authority() -> Self {
        Self::self_signed(|_| {})
    }

    pub fn self_signed(adjust: impl FnOnce(&mut CertificateParams)) -> Self {
        let mut params = CertificateParams::new(["127.0.0.1".to_owned()]).unwrap();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params
            .distinguished_name
            .push(DnType::CommonName, format!("test authority {}", fastrand::u64(..)));
        adjust(&mut params);
        let key = KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).unwrap();
        Self { certificate: params.self_signed(&key).unwrap(), key, params, clients: None }
    }

    pub fn issue(&self, name: &str, adjust: impl FnOnce(&mut CertificateParams)) -> Self {
        let mut params = CertificateParams::new([name.to_owned()]).unwrap();
        adjust(&mut params);
        let key = KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).unwrap();
        let certificate =
            params.signed_by(&key, &Issuer::from_params(&self.params, &self.key)).unwrap();
        Self { certificate, key, params, clients: None }
    }

    pub fn for_loopback(&self) -> Self {
        self.issue("127.0.0.1", |_| {})
    }

    pub fn demanding_clients_of(self, authority: &Self) -> Self {
        Self { clients: Some(authority.roots()), ..self }
    }

    pub(crate) fn roots(&self) -> Arc<RootCertStore> {
        let mut roots = RootCertStore::empty();
        roots.add(self.certificate.der().clone()).unwrap();
        roots.into()
    }

    pub fn pem(&self) -> String {
        self.certificate.pem()
    }

    pub(crate) fn server_config(&self) -> Arc<ServerConfig> {
        let key = PrivateKeyDer::Pkcs8(self.key.serialize_der().into());
        let verifier =
            self.clients.clone().map_or_else(WebPkiClientVerifier::no_client_auth, |roots| {
                WebPkiClientVerifier::builder_with_provider(roots, provider()).build().unwrap()
            });
        let builder = ServerConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_client_cert_verifier(verifier);
        Arc::new(builder.with_single_cert(vec![self.certificate.der().clone()], key).unwrap())
    }
}

pub(crate) fn provider() -> Arc<CryptoProvider> {
    rustls::crypto::aws_lc_rs::default_provider().into()
}

pub fn expired(params: &mut CertificateParams) {
    params.not_after = rcgen::date_time_ymd(2001, 1, 1);
}
