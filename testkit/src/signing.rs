//! Signs images in the embedded registry, as cosign does.

use base64::{Engine, engine::general_purpose::STANDARD};
use rcgen::{KeyPair, SigningKey};
use serde_json::{Value, json};

use crate::registry::{INDEX, MANIFEST, Registry};

pub const SIGNING: &str = "https://sigstore.dev/cosign/sign/v1";
pub const BUNDLE: &str = "application/vnd.dev.sigstore.bundle.v0.3+json";
const EMPTY: &str = "application/vnd.oci.empty.v1+json";

/// Where a signature is put.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Way {
    Legacy,
    BundleByTag,
    BundleByApi,
}

pub const WAYS: [Way; 3] = [Way::Legacy, Way::BundleByTag, Way::BundleByApi];

pub struct Key(pub(crate) KeyPair);

impl Key {
    pub fn ecdsa() -> Self {
        Self(KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).unwrap())
    }

    pub fn ed25519() -> Self {
        Self(KeyPair::generate_for(&rcgen::PKCS_ED25519).unwrap())
    }

    pub fn rsa() -> Self {
        Self(KeyPair::generate_for(&rcgen::PKCS_RSA_SHA256).unwrap())
    }

    pub fn pem(&self) -> String {
        self.0.public_key_pem()
    }

    pub fn private_pem(&self) -> String {
        self.0.serialize_pem()
    }

    /// Signs what `name`, a `repository:tag`, has now.
    pub fn sign(&self, registry: &Registry, name: &str, way: Way) {
        let digest = registry.digest_of(name);
        self.vouch(registry, name, way, &digest);
    }

    /// Attaches to `name` a signature that is about `digest`.
    pub fn vouch(&self, registry: &Registry, name: &str, way: Way, digest: &str) {
        if way != Way::Legacy {
            let material = json!({"publicKey": {"hint": ""}});
            return registry.attach(name, way, &bundle(material, self.envelope(digest, SIGNING)));
        }
        let payload = json!({"optional": null, "critical": {
            "identity": {"docker-reference": "any"}, "type": "cosign container image signature",
            "image": {"docker-manifest-digest": digest},
        }});
        let payload = payload.to_string().into_bytes();
        let mut layer = registry.blob("application/vnd.dev.cosign.simplesigning.v1+json", &payload);
        layer["annotations"] = json!({"dev.cosignproject.cosign/signature": self.base64(&payload)});
        let tag = format!("{}.sig", registry.tag_beside(name));
        let older = registry.document(&tag.replace(':', "/manifests/"));
        let older = older.and_then(|it| it["layers"].as_array().cloned()).unwrap_or_default();
        registry.push_image(&tag, &[older, vec![layer]].concat());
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

    pub(crate) fn base64(&self, message: &[u8]) -> String {
        STANDARD.encode(self.0.sign(message).unwrap())
    }
}

pub fn bundle(material: Value, envelope: Value) -> Value {
    json!({"mediaType": BUNDLE, "verificationMaterial": material, "dsseEnvelope": envelope})
}

impl Registry {
    pub fn attach(&self, name: &str, way: Way, bundle: &Value) {
        self.refer(name, way, BUNDLE, bundle.to_string().as_bytes());
    }

    /// Makes an artifact a referrer of `name`.
    pub fn refer(&self, name: &str, way: Way, kind: &str, contents: &[u8]) {
        let (repository, subject) = (name.split(':').next().unwrap(), self.digest_of(name));
        let manifest = json!({
            "schemaVersion": 2, "mediaType": MANIFEST, "artifactType": kind,
            "config": self.blob(EMPTY, b"{}"), "layers": [self.blob(kind, contents)],
            "subject": {"mediaType": MANIFEST, "digest": subject, "size": 0},
        });
        let mut entry = self.push_manifest(&format!("{repository}:referrer"), &manifest);
        let path = match way {
            Way::BundleByApi => format!("{repository}/referrers/{subject}"),
            _ => self.tag_beside(name).replace(':', "/manifests/"),
        };
        entry["artifactType"] = if way == Way::BundleByApi { kind } else { EMPTY }.into();
        let empty = json!({"schemaVersion": 2, "mediaType": INDEX, "manifests": []});
        let mut index = self.document(&path).unwrap_or(empty);
        index["manifests"].as_array_mut().unwrap().push(entry);
        self.put(&path, &index);
    }

    fn tag_beside(&self, name: &str) -> String {
        format!("{}:{}", name.split(':').next().unwrap(), self.digest_of(name).replace(':', "-"))
    }
}
