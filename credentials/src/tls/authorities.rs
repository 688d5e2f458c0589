//! The certificate authorities to trust for a server.

use std::{sync::Arc, time::SystemTime};

use super::pem::{self, Certificate};

/// Certificates to trust for one server, besides the system's roots. There is at least one.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Authorities(Arc<[Certificate]>);

impl Authorities {
    /// The certificates, in DER.
    pub fn certificates(&self) -> impl Iterator<Item = &[u8]> {
        self.0.iter().map(|certificate| certificate.der.as_slice())
    }

    /// When the last certificate expires. A bundle often keeps an old one beside its successor.
    pub fn expiry(&self) -> SystemTime {
        self.0.iter().map(|certificate| certificate.expiry).max().unwrap_or(SystemTime::UNIX_EPOCH)
    }

    pub(crate) fn parse(text: &[u8]) -> Result<Self, &'static str> {
        pem::certificates(text).map(|certificates| Self(certificates.into()))
    }
}
