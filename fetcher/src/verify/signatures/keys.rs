//! Parses public keys, as `cosign generate-key-pair` and `openssl pkey -pubout` write them, and
//! verifies signatures with them.

use aws_lc_rs::signature::{ECDSA_P521_SHA256_ASN1, UnparsedPublicKey};
use larder_cache::Digest;
use rustls::pki_types::{SubjectPublicKeyInfoDer, pem::PemObject};
use sigstore_verify::{
    crypto::{SigningScheme, VerificationKey},
    types::{DerPublicKey, SignatureBytes},
};

use super::cosign::SignedPayload;

pub(super) struct PublicKey {
    pub(super) name: String,
    /// The key under each scheme that suits it, since a signature does not say which was used.
    schemes: Vec<VerificationKey>,
}

impl PublicKey {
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

    pub(super) fn verifies(&self, payload: &SignedPayload) -> bool {
        let signature = SignatureBytes::new(payload.signature.clone());
        // `sigstore-verify` has no scheme for what cosign 2 makes with a P-521 key.
        let is_p521_with_sha256 = |key: &VerificationKey| {
            key.scheme() == SigningScheme::EcdsaP521Sha512
                && UnparsedPublicKey::new(&ECDSA_P521_SHA256_ASN1, key.as_bytes())
                    .verify(&payload.signed, &payload.signature)
                    .is_ok()
        };
        (self.schemes.iter())
            .any(|key| key.verify(&payload.signed, &signature).is_ok() || is_p521_with_sha256(key))
    }
}

/// cosign 2 hashes with SHA-256 for every curve, cosign 3 picks the hash by the curve, and a key
/// in a KMS brings its own hash and padding. Ed25519 comes plain or prehashed.
const SCHEMES: [SigningScheme; 12] = [
    SigningScheme::EcdsaP256Sha256,
    SigningScheme::EcdsaP384Sha256,
    SigningScheme::EcdsaP384Sha384,
    SigningScheme::EcdsaP521Sha512,
    SigningScheme::Ed25519,
    SigningScheme::Ed25519Ph,
    SigningScheme::RsaPkcs1Sha256,
    SigningScheme::RsaPkcs1Sha384,
    SigningScheme::RsaPkcs1Sha512,
    SigningScheme::RsaPssSha256,
    SigningScheme::RsaPssSha384,
    SigningScheme::RsaPssSha512,
];
