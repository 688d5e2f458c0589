//! Signs images in the embedded registry, as cosign does.

use aws_lc_rs::{
    rand::SystemRandom,
    signature::{self, RsaEncoding, RsaKeyPair},
};
use base64::{Engine, engine::general_purpose::STANDARD};
use rcgen::{KeyPair, SigningKey};
use serde_json::{Value, json};

use crate::registry::{INDEX, MANIFEST, Registry};

pub const SIGNING: &str = "https://sigstore.dev/cosign/sign/v1";
pub const BUNDLE: &str = "application/vnd.dev.sigstore.bundle.v0.3+json";
const EMPTY: &str = "application/vnd.oci.empty.v1+json";

/// How a signature is stored in the registry: cosign's `.sig` tag, or a bundle that is found by the
/// referrers tag or by the referrers API.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum SignatureFormat {
    Legacy,
    BundleByTag,
    BundleByApi,
}

pub const SIGNATURE_FORMATS: [SignatureFormat; 3] =
    [SignatureFormat::Legacy, SignatureFormat::BundleByTag, SignatureFormat::BundleByApi];

/// A signing key. The second field is the padding and hash of an RSA key.
pub struct Key(pub(crate) KeyPair, Option<&'static dyn RsaEncoding>);

impl Key {
    /// `scheme` is the kind of key and the hash, such as `p521-sha256` or `pss-sha512`.
    pub fn new(scheme: &str) -> Self {
        let rsa = &rcgen::PKCS_RSA_SHA256;
        let (algorithm, encoding): (_, Option<&'static dyn RsaEncoding>) = match scheme {
            "p256-sha256" => (&rcgen::PKCS_ECDSA_P256_SHA256, None),
            "p384-sha384" => (&rcgen::PKCS_ECDSA_P384_SHA384, None),
            "p521-sha256" => (&rcgen::PKCS_ECDSA_P521_SHA256, None),
            "p521-sha512" => (&rcgen::PKCS_ECDSA_P521_SHA512, None),
            "ed25519" => (&rcgen::PKCS_ED25519, None),
            "rsa-sha256" => (rsa, Some(&signature::RSA_PKCS1_SHA256)),
            "rsa-sha384" => (rsa, Some(&signature::RSA_PKCS1_SHA384)),
            "rsa-sha512" => (rsa, Some(&signature::RSA_PKCS1_SHA512)),
            "pss-sha256" => (rsa, Some(&signature::RSA_PSS_SHA256)),
            "pss-sha384" => (rsa, Some(&signature::RSA_PSS_SHA384)),
            "pss-sha512" => (rsa, Some(&signature::RSA_PSS_SHA512)),
            _ => panic!("no scheme is called {scheme}"),
        };
        Self(KeyPair::generate_for(algorithm).unwrap(), encoding)
    }

    pub fn ecdsa() -> Self {
        Self::new("p256-sha256")
    }

    pub fn ed25519() -> Self {
        Self::new("ed25519")
    }

    pub fn rsa() -> Self {
        Self::new("rsa-sha256")
    }

    pub fn pem(&self) -> String {
        self.0.public_key_pem()
    }

    pub fn private_pem(&self) -> String {
        self.0.serialize_pem()
    }

    /// Signs the image that `name`, a `repository:tag`, points at now.
    pub fn sign(&self, registry: &Registry, name: &str, format: SignatureFormat) {
        let digest = registry.digest_of(name);
        self.attach_signature_for(registry, name, format, &digest);
    }

    /// Attaches to `name` a signature that is about `digest`.
    pub fn attach_signature_for(
        &self,
        registry: &Registry,
        name: &str,
        format: SignatureFormat,
        digest: &str,
    ) {
        if format != SignatureFormat::Legacy {
            return registry.attach(name, format, &self.bundle(digest));
        }
        let payload = json!({"optional": null, "critical": {
            "identity": {"docker-reference": "any"}, "type": "cosign container image signature",
            "image": {"docker-manifest-digest": digest},
        }});
        let payload = payload.to_string().into_bytes();
        let mut layer = registry.blob("application/vnd.dev.cosign.simplesigning.v1+json", &payload);
        layer["annotations"] = json!({"dev.cosignproject.cosign/signature": self.base64(&payload)});
        let tag = format!("{}.sig", registry.referrers_tag(name));
        let older = registry.document(&tag.replace(':', "/manifests/"));
        let older = older.and_then(|it| it["layers"].as_array().cloned()).unwrap_or_default();
        registry.push_image(&tag, &[older, vec![layer]].concat());
    }

    /// Signs the image `digest` into a repository that does not hold it.
    pub fn sign_into(
        &self,
        registry: &Registry,
        repository: &str,
        format: SignatureFormat,
        digest: &str,
    ) {
        self.attach_signature_for(registry, &format!("{repository}@{digest}"), format, digest);
    }

    pub fn bundle(&self, digest: &str) -> Value {
        bundle(json!({"publicKey": {"hint": ""}}), self.envelope(digest, SIGNING))
    }

    pub fn envelope(&self, digest: &str, predicate: &str) -> Value {
        let statement = json!({
            "_type": "https://in-toto.io/Statement/v1", "predicateType": predicate,
            "subject": [{"digest": {"sha256": digest.strip_prefix("sha256:")}}],
        });
        let (kind, statement) = ("application/vnd.in-toto+json", statement.to_string());
        let signed = format!("DSSEv1 {} {kind} {} {statement}", kind.len(), statement.len());
        let signatures = json!([{"sig": self.base64(signed.as_bytes())}]);
        json!({"payload": STANDARD.encode(statement), "payloadType": kind, "signatures": signatures})
    }

    /// The signature of `message`.
    pub fn base64(&self, message: &[u8]) -> String {
        let Some(encoding) = self.1 else { return STANDARD.encode(self.0.sign(message).unwrap()) };
        let key = RsaKeyPair::from_pkcs8(self.0.serialized_der()).unwrap();
        let mut signature = vec![0; key.public_modulus_len()];
        key.sign(encoding, &SystemRandom::new(), message, &mut signature).unwrap();
        STANDARD.encode(signature)
    }
}

pub fn bundle(material: Value, envelope: Value) -> Value {
    json!({"mediaType": BUNDLE, "verificationMaterial": material, "dsseEnvelope": envelope})
}

impl Registry {
    pub fn attach(&self, name: &str, format: SignatureFormat, bundle: &Value) {
        self.add_referrer(name, format, BUNDLE, bundle.to_string().as_bytes());
    }

    /// Makes an artifact a referrer of `name`.
    pub fn add_referrer(&self, name: &str, format: SignatureFormat, kind: &str, contents: &[u8]) {
        let (repository, subject) = self.subject(name);
        let manifest = json!({
            "schemaVersion": 2, "mediaType": MANIFEST, "artifactType": kind,
            "config": self.blob(EMPTY, b"{}"), "layers": [self.blob(kind, contents)],
            "subject": {"mediaType": MANIFEST, "digest": subject, "size": 0},
        });
        let mut entry = self.push_manifest(&format!("{repository}:referrer"), &manifest);
        let path = match format {
            SignatureFormat::BundleByApi => format!("{repository}/referrers/{subject}"),
            _ => self.referrers_tag(name).replace(':', "/manifests/"),
        };
        entry["artifactType"] =
            if format == SignatureFormat::BundleByApi { kind } else { EMPTY }.into();
        let empty = json!({"schemaVersion": 2, "mediaType": INDEX, "manifests": []});
        let mut index = self.document(&path).unwrap_or(empty);
        index["manifests"].as_array_mut().unwrap().push(entry);
        self.put(&path, &index);
    }

    fn referrers_tag(&self, name: &str) -> String {
        let (repository, digest) = self.subject(name);
        format!("{repository}:{}", digest.replace(':', "-"))
    }

    /// The repository and the digest of `repository:tag` or `repository@digest`.
    fn subject<'a>(&self, name: &'a str) -> (&'a str, String) {
        match name.split_once('@') {
            Some((repository, digest)) => (repository, digest.to_owned()),
            None => (name.split(':').next().unwrap(), self.digest_of(name)),
        }
    }
}
