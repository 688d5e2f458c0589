//! Whom to trust: the system's roots, and a registry's own authorities.

use std::sync::{Arc, LazyLock};

use larder_credentials::Authorities;
use rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme,
    client::{
        danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
        verify_server_cert_signed_by_trust_anchor, verify_server_name,
    },
    crypto::{
        WebPkiSupportedAlgorithms, aws_lc_rs, verify_tls12_signature, verify_tls13_signature,
    },
    pki_types::{CertificateDer, ServerName, UnixTime},
    server::ParsedCertificate,
};

use crate::{Code, Error};

#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub(super) struct Trust {
    pub(super) authorities: Authorities,
}

/// With no `trust`, the configuration trusts nobody. This blocks.
pub(super) fn client_config(trust: Option<&Trust>) -> Result<ClientConfig, Error> {
    let unusable =
        |error: rustls::Error| Error::new(Code::Unavailable, format!("cannot set up TLS: {error}"));
    let provider = Arc::new(aws_lc_rs::default_provider());
    let mut verifier = Verifier {
        roots: trust.map_or_else(RootCertStore::empty, |_| SYSTEM_ROOTS.clone()),
        own: trust.map(|trust| trust.authorities.clone()).unwrap_or_default(),
        algorithms: provider.signature_verification_algorithms,
    };
    for certificate in verifier.own.certificates() {
        verifier
            .roots
            .add(certificate.into())
            .map_err(|error| unusable(error).noting("check caFile"))?;
    }
    let builder =
        ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions();
    Ok(builder
        .map_err(unusable)?
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(verifier))
        .with_no_client_auth())
}

/// A machine without roots can still reach a registry that has a `caFile`.
static SYSTEM_ROOTS: LazyLock<RootCertStore> = LazyLock::new(|| {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    roots
});

/// The standard checks, except that a certificate which is itself in `caFile`
/// may be marked as a CA. `openssl req -x509` marks it so, and docker accepts that.
#[derive(Debug)]
struct Verifier {
    roots: RootCertStore,
    own: Authorities,
    algorithms: WebPkiSupportedAlgorithms,
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        _ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        let parsed = ParsedCertificate::try_from(leaf)?;
        match verify_server_cert_signed_by_trust_anchor(
            &parsed,
            &self.roots,
            intermediates,
            now,
            self.algorithms.all,
        ) {
            // webpki has checked the dates by the time that it raises this.
            Err(rustls::Error::InvalidCertificate(CertificateError::Other(other)))
                if matches!(other.0.downcast_ref(), Some(webpki::Error::CaUsedAsEndEntity)) =>
            {
                if !self.own.certificates().any(|own| own == leaf.as_ref()) {
                    return Err(CertificateError::UnknownIssuer.into());
                }
            }
            verdict => verdict?,
        }
        verify_server_name(&parsed, name).map(|()| ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls12_signature(message, certificate, signature, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls13_signature(message, certificate, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
