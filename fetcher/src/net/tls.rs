//! Configures rustls to trust the system's roots and a registry's own authorities.

use std::sync::{Arc, OnceLock};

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
    sign::SingleCertAndKey,
};

use super::registry_tls::TlsMaterial;
use crate::error::{Code, Error};

/// The configuration also trusts the system's roots, once [`load_system_roots`] has run.
pub(super) fn client_config(material: &TlsMaterial) -> Result<ClientConfig, Error> {
    let unusable = |error: rustls::Error| {
        Error::new(Code::Unavailable, format!("cannot set up TLS: {error}")).with_cause(&error)
    };
    let provider = Arc::new(aws_lc_rs::default_provider());
    let mut verifier = Verifier {
        own_roots: RootCertStore::empty(),
        own: material.authorities.clone(),
        insecure: material.insecure,
        algorithms: provider.signature_verification_algorithms,
    };
    for certificate in verifier.own.iter().flat_map(Authorities::certificates) {
        verifier.own_roots.add(certificate.into()).map_err(unusable)?;
    }
    let builder =
        ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions();
    let builder =
        builder.map_err(unusable)?.dangerous().with_custom_certificate_verifier(Arc::new(verifier));
    Ok(match &material.identity {
        Some(identity) => builder
            .with_client_cert_resolver(Arc::new(SingleCertAndKey::from(identity.certified_key()))),
        None => builder.with_no_client_auth(),
    })
}

/// Loading these takes as long as a small pull, so it waits until the first TLS request.
static SYSTEM_ROOTS: OnceLock<RootCertStore> = OnceLock::new();

pub(super) async fn load_system_roots() -> Result<(), Error> {
    let load = || {
        // A machine without roots can still reach a registry that has a `caFile`.
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
        roots
    };
    if SYSTEM_ROOTS.get().is_none() {
        tokio::task::spawn_blocking(move || SYSTEM_ROOTS.get_or_init(load)).await?;
    }
    Ok(())
}

pub(super) fn is_unknown_issuer(error: &rustls::Error) -> bool {
    matches!(
        error,
        rustls::Error::InvalidCertificate(
            CertificateError::UnknownIssuer | CertificateError::BadSignature
        )
    )
}

/// Makes the standard checks, except that a server certificate which is itself in `caFile` may be
/// marked as a CA. `openssl req -x509` marks it so, and Docker accepts that.
#[derive(Debug)]
struct Verifier {
    own_roots: RootCertStore,
    own: Option<Authorities>,
    insecure: bool,
    algorithms: WebPkiSupportedAlgorithms,
}

impl Verifier {
    /// Skips the check of the handshake's signature under `insecureSkipVerify`. A signature by an
    /// unverified key proves nothing, and checking it would refuse X.509 v1 certificates.
    fn unless_insecure(
        &self,
        verify: impl FnOnce() -> Result<HandshakeSignatureValid, rustls::Error>,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        if self.insecure { Ok(HandshakeSignatureValid::assertion()) } else { verify() }
    }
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
        if self.insecure {
            return Ok(ServerCertVerified::assertion());
        }
        let parsed = ParsedCertificate::try_from(leaf)?;
        let signed_by = |roots| {
            verify_server_cert_signed_by_trust_anchor(
                &parsed,
                roots,
                intermediates,
                now,
                self.algorithms.all,
            )
        };
        let result = match (signed_by(&self.own_roots), SYSTEM_ROOTS.get()) {
            (Err(error), Some(system)) if is_unknown_issuer(&error) => signed_by(system),
            (result, _) => result,
        };
        match result {
            // webpki has checked the dates by the time that it raises this.
            Err(rustls::Error::InvalidCertificate(CertificateError::Other(other)))
                if matches!(other.0.downcast_ref(), Some(webpki::Error::CaUsedAsEndEntity)) =>
            {
                if !self
                    .own
                    .iter()
                    .flat_map(Authorities::certificates)
                    .any(|own| own == leaf.as_ref())
                {
                    return Err(CertificateError::UnknownIssuer.into());
                }
            }
            result => result?,
        }
        verify_server_name(&parsed, name).map(|()| ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        self.unless_insecure(|| {
            verify_tls12_signature(message, certificate, signature, &self.algorithms)
        })
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        self.unless_insecure(|| {
            verify_tls13_signature(message, certificate, signature, &self.algorithms)
        })
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
