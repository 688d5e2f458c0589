//! Verifies keyless bundles against a Sigstore trust root, with no network.

use larder_cache::Digest;
use sigstore_verify::{
    VerificationPolicy, Verifier,
    trust_root::TrustedRoot,
    types::{Bundle, Sha256Hash},
};

use crate::error::printable;

pub(super) struct TrustRoot {
    verifier: Verifier,
    policy: VerificationPolicy,
}

/// Whom a certificate was issued to.
pub(super) struct Identity {
    pub(super) issuer: String,
    pub(super) subject: String,
}

impl TrustRoot {
    pub(super) fn parse(text: &str) -> Result<Self, String> {
        let wrong = |error: &dyn ToString| {
            format!("it is no Sigstore trusted root: {}", printable(&error.to_string(), 200))
        };
        let root = TrustedRoot::from_json(text).map_err(|error| wrong(&error))?;
        if root.certificate_authorities.is_empty() {
            return Err(wrong(&"it lists no certificate authority"));
        }
        // A private Sigstore may run without either log. The time of signing must still be proved.
        let mut policy = VerificationPolicy::any_identity();
        if root.ctlogs.is_empty() {
            policy = policy.skip_sct();
        }
        if root.tlogs.is_empty() {
            policy = policy.skip_tlog_unsafe();
        }
        Ok(Self { verifier: Verifier::new(&root).map_err(|error| wrong(&error))?, policy })
    }

    pub(super) fn signer(&self, bundle: &Bundle, named: Digest) -> Result<Identity, String> {
        let failed = |error: &dyn ToString| printable(&error.to_string(), 300);
        let artifact = Sha256Hash::from_hex(&named.hex()).map_err(|error| failed(&error))?;
        let verified =
            self.verifier.verify(artifact, bundle, &self.policy).map_err(|error| failed(&error))?;
        let (issuer, subject) = (verified.issuer().zip(verified.identity()))
            .ok_or("its certificate names no issuer or no subject")?;
        Ok(Identity { issuer: issuer.into(), subject: subject.as_str().into() })
    }
}

impl std::fmt::Display for Identity {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} (issuer {})", printable(&self.subject, 300), printable(&self.issuer, 200))
    }
}
