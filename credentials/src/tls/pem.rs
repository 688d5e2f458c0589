//! Reads X.509 certificates from PEM text.

use std::time::SystemTime;

use rustls::pki_types::{CertificateDer, pem::PemObject};
use x509_cert::{
    certificate::{CertificateInner, Raw},
    der::{Decode, Encode},
};

#[derive(Debug, PartialEq, Eq, Hash)]
pub(super) struct Certificate {
    pub(super) der: Vec<u8>,
    pub(super) public_key: Vec<u8>,
    pub(super) expiry: SystemTime,
}

/// Returns at least one certificate. The error reads on from the file's name.
pub(super) fn certificates(text: &[u8]) -> Result<Vec<Certificate>, &'static str> {
    let mut found = Vec::new();
    for der in CertificateDer::pem_slice_iter(trim_lines(text).as_bytes()) {
        let der = der.map_err(|_| "holds a PEM block that is cut short or is not base64")?;
        found.push(parse_der(&der).ok_or("holds a certificate that is not X.509")?);
    }
    if found.is_empty() {
        return Err("holds no PEM certificate (-----BEGIN CERTIFICATE-----)");
    }
    Ok(found)
}

/// Removes byte order marks, and the indentation that pasting from YAML leaves.
pub(super) fn trim_lines(text: &[u8]) -> String {
    let text = String::from_utf8_lossy(text);
    text.lines()
        .map(|line| line.trim_start_matches('\u{feff}').trim())
        .collect::<Vec<_>>()
        .join("\n")
}

fn parse_der(der: &[u8]) -> Option<Certificate> {
    let parsed = CertificateInner::<Raw>::from_der(der).ok()?;
    let body = parsed.tbs_certificate();
    Some(Certificate {
        der: der.to_vec(),
        public_key: body.subject_public_key_info().to_der().ok()?,
        expiry: body.validity().not_after.to_system_time(),
    })
}
