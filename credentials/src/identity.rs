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

use crate::pem;

/// A client certificate, with the private key that belongs to it.
#[derive(Clone)]
pub struct Identity {
    certified: Arc<CertifiedKey>,
    expiry: SystemTime,
}

/// Which half of a pair is at fault, and how.
pub(crate) enum Flaw {
    Certificate(&'static str),
    Key(&'static str),
}

impl Identity {
    /// For rustls. It can sign, and does not give its key away.
    pub fn certified_key(&self) -> Arc<CertifiedKey> {
        self.certified.clone()
    }

    /// When the first certificate of its chain expires.
    pub fn expiry(&self) -> SystemTime {
        self.expiry
    }

    pub(crate) fn parse(certificates: &[u8], key: &[u8]) -> Result<Self, Flaw> {
        let chain = pem::certificates(certificates).map_err(Flaw::Certificate)?;
        let key = PrivateKeyDer::from_pem_slice(pem::tidied(key).as_bytes())
            .map_err(|_| Flaw::Key("holds no PEM private key, or an encrypted one"))?;
        let key = any_supported_type(&key).map_err(|_| {
            Flaw::Key("is not an RSA key of 2,048 bits or more, an ECDSA key or an Ed25519 key")
        })?;
        // rustls would compare them too, but it refuses the X.509 v1 that `openssl x509 -req` writes.
        let public_key = key.public_key().map(|spki| spki.to_vec());
        if chain.first().is_none_or(|leaf| Some(&leaf.public_key) != public_key.as_ref()) {
            return Err(Flaw::Key(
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

/// A certificate has one key, so the chain tells identities apart.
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
