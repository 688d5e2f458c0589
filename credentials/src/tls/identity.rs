//! Client certificates and their private keys.

use std::{
    fmt,
    hash::{Hash, Hasher},
    sync::Arc,
    time::SystemTime,
};

use rustls::{
    crypto::aws_lc_rs::sign::any_supported_type,
    pki_types::{PrivateKeyDer, pem::PemObject},
    sign::CertifiedKey,
};

use super::pem;

/// A client certificate, with the private key that belongs to it.
#[derive(Clone)]
pub struct Identity {
    certified: Arc<CertifiedKey>,
    expiry: SystemTime,
}

/// Says whether the certificate or the private key is wrong, and how.
pub(crate) enum KeyPairError {
    Certificate(&'static str),
    Key(&'static str),
}

impl Identity {
    /// The chain and the key as rustls takes them. The key can sign, but cannot be read out.
    pub fn certified_key(&self) -> Arc<CertifiedKey> {
        self.certified.clone()
    }

    /// The earliest expiry of any certificate in the chain.
    pub fn expiry(&self) -> SystemTime {
        self.expiry
    }

    pub(crate) fn parse(certificates: &[u8], key: &[u8]) -> Result<Self, KeyPairError> {
        let chain = pem::certificates(certificates).map_err(KeyPairError::Certificate)?;
        let key = PrivateKeyDer::from_pem_slice(pem::trim_lines(key).as_bytes())
            .map_err(|_| KeyPairError::Key("holds no PEM private key, or an encrypted one"))?;
        let key = any_supported_type(&key).map_err(|_| {
            KeyPairError::Key(
                "is not an RSA key of 2,048 bits or more, an ECDSA key or an Ed25519 key",
            )
        })?;
        // rustls's own check that the key matches refuses X.509 v1 certificates, which `openssl
        // x509 -req` writes.
        let public_key = key.public_key().map(|spki| spki.to_vec());
        if chain.first().is_none_or(|leaf| Some(&leaf.public_key) != public_key.as_ref()) {
            return Err(KeyPairError::Key(
                "does not belong to the certificate, which must come first in its chain",
            ));
        }
        let expiry = chain
            .iter()
            .map(|certificate| certificate.expiry)
            .min()
            .unwrap_or(SystemTime::UNIX_EPOCH);
        let chain = chain.into_iter().map(|certificate| certificate.der.into()).collect();
        Ok(Self { certified: Arc::new(CertifiedKey::new(chain, key)), expiry })
    }
}

/// A certificate has only one private key, so comparing the chains is enough.
impl PartialEq for Identity {
    fn eq(&self, other: &Self) -> bool {
        self.certified.cert == other.certified.cert
    }
}

impl Eq for Identity {}

impl Hash for Identity {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.certified.cert.hash(state);
    }
}

impl fmt::Debug for Identity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Identity").field("expiry", &self.expiry).finish_non_exhaustive()
    }
}
