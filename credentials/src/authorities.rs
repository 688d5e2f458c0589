use std::path::Path;

use rustls_pki_types::{CertificateDer, pem::PemObject};

use crate::{Error, file};

/// Certificates to trust for one server, besides the system's roots.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash)]
pub struct Authorities(Vec<Vec<u8>>);

impl Authorities {
    /// Reads a PEM file that holds at least one certificate.
    pub fn load(path: impl AsRef<Path>) -> Result<Self, Error> {
        file::load(path.as_ref(), |text| {
            // Pasting from YAML leaves lines indented.
            let lines: Vec<&str> =
                text.trim_start_matches('\u{feff}').lines().map(str::trim).collect();
            let certificates: Vec<_> = CertificateDer::pem_slice_iter(lines.join("\n").as_bytes())
                .map(|parsed| parsed.map(|der| der.to_vec()))
                .collect::<Result<_, _>>()
                .map_err(|_| "holds a PEM block that is cut short or is not base64")?;
            if certificates.is_empty() {
                return Err("holds no PEM certificate (-----BEGIN CERTIFICATE-----)".into());
            }
            Ok(Self(certificates))
        })
    }

    /// The certificates, in DER.
    pub fn certificates(&self) -> impl Iterator<Item = &[u8]> {
        self.0.iter().map(Vec::as_slice)
    }
}
