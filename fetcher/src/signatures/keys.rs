//! Public keys, as `cosign generate-key-pair` and `openssl pkey -pubout` write them.

use larder_cache::Digest;
use rustls::pki_types::{SubjectPublicKeyInfoDer, pem::PemObject};
use sigstore_verify::{
    crypto::{SigningScheme, VerificationKey},
    types::{DerPublicKey, SignatureBytes},
};

use super::claims::Claim;

pub(super) struct Key {
    pub(super) name: String,
    /// A signature does not say which of its key's schemes made it.
    schemes: Vec<VerificationKey>,
}

impl Key {
    pub(super) fn parse_all(file_name: &str, text: &str) -> Result<Vec<Self>, String> {
        if text.contains("PRIVATE KEY") {
            return Err("it holds a private key; give the public one".into());
        }
        let tidy: String = text.lines().flat_map(|line| [line.trim(), "\n"]).collect();
        let keys = SubjectPublicKeyInfoDer::pem_slice_iter(tidy.as_bytes()).map(|der| {
            let der = der.map_err(|error| format!("its PEM is damaged: {error}"))?;
            let name = format!("key {file_name} ({})", &Digest::of(&der).hex()[..12]);
            let der = DerPublicKey::new(der.to_vec());
            let suited = |scheme| VerificationKey::from_spki_with_scheme(&der, scheme).ok();
            match SCHEMES.into_iter().filter_map(suited).collect::<Vec<_>>() {
                schemes if schemes.is_empty() => Err("it is no ECDSA, RSA or Ed25519 key".into()),
                schemes => Ok(Self { name, schemes }),
            }
        });
        let keys: Vec<_> = keys.collect::<Result<_, String>>()?;
        if keys.is_empty() { Err("it holds no PEM `PUBLIC KEY`".into()) } else { Ok(keys) }
    }

    pub(super) fn has_made(&self, claim: &Claim) -> bool {
        let signature = SignatureBytes::new(claim.signature.clone());
        self.schemes.iter().any(|key| key.verify(&claim.signed, &signature).is_ok())
    }
}

/// cosign 2 signs with plain Ed25519 and always with SHA-256, and cosign 3 with neither.
const SCHEMES: [SigningScheme; 8] = [
    SigningScheme::EcdsaP256Sha256,
    SigningScheme::EcdsaP384Sha256,
    SigningScheme::EcdsaP384Sha384,
    SigningScheme::EcdsaP521Sha512,
    SigningScheme::Ed25519,
    SigningScheme::Ed25519Ph,
    SigningScheme::RsaPkcs1Sha256,
    SigningScheme::RsaPssSha256,
];
