//! Parses cosign's two formats, the legacy layout and Sigstore bundles. Nothing here verifies.

use std::collections::{BTreeMap, HashMap};

use base64::{Engine, engine::general_purpose::STANDARD};
use larder_cache::Digest;
use serde::Deserialize;
use serde_json::Value;
use sigstore_verify::types::{Bundle, SignatureContent};

use crate::error::printable;

/// A manifest that is attached to an image, or its entry in a list of referrers. One type reads
/// both, and `oci-client`'s types would refuse those that lack a config or a size.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Attachment {
    /// Set only in a list of referrers.
    pub(crate) digest: Option<String>,
    artifact_type: Option<String>,
    config: Option<AttachmentDescriptor>,
    layers: Option<Vec<AttachmentDescriptor>>,
    annotations: Option<BTreeMap<String, String>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct AttachmentDescriptor {
    media_type: Option<String>,
    digest: String,
    annotations: Option<BTreeMap<String, String>>,
}

/// What an attachment is. The order puts the likeliest signatures first.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum AttachmentKind {
    Legacy,
    Bundle,
    /// An entry in a list of referrers that states no type, so its manifest must be read.
    Unknown,
    /// Something that cannot be verified, described so that it can follow "it has" in a message.
    Unverifiable(String),
    Unrelated,
}

impl Attachment {
    pub(crate) fn parse(text: &str) -> Option<Self> {
        serde_json::from_str(text).ok()
    }

    pub(crate) fn kind(&self) -> AttachmentKind {
        let parts = self.config.iter().chain(self.layers.iter().flatten());
        let types = || {
            let own = self.artifact_type.iter().chain(parts.clone().flat_map(|it| &it.media_type));
            own.filter(|name| !name.is_empty() && *name != "application/vnd.oci.empty.v1+json")
        };
        let has = |prefix| types().any(|name| name.starts_with(prefix));
        match self.annotations.as_ref().and_then(|all| all.get(PREDICATE_ANNOTATION)) {
            Some(predicate) if predicate != SIGNATURE_PREDICATE => {
                AttachmentKind::Unverifiable(attestation(predicate))
            }
            _ if has(LEGACY_PAYLOAD_TYPE) || has("application/vnd.dev.cosign.artifact.sig") => {
                AttachmentKind::Legacy
            }
            _ if has(BUNDLE_TYPE) => AttachmentKind::Bundle,
            _ if has("application/vnd.cncf.notary") => AttachmentKind::Unverifiable(
                "a Notation signature, which cannot be verified".into(),
            ),
            _ if types().next().is_none() && self.layers.is_none() => AttachmentKind::Unknown,
            _ => AttachmentKind::Unrelated,
        }
    }

    /// The blobs that verifying needs, newest first.
    pub(crate) fn blobs(&self) -> Vec<Digest> {
        self.signed_layers().map(|(digest, _)| digest).collect()
    }

    fn signed_layers(&self) -> impl Iterator<Item = (Digest, &AttachmentDescriptor)> {
        let layers = self.layers.iter().flatten();
        let is_signature = self.kind() <= AttachmentKind::Bundle;
        let layers = layers.rev().take(if is_signature { MAX_LAYERS } else { 0 });
        layers.filter_map(|layer| Some((layer.digest.parse().ok()?, layer)))
    }
}

/// A signature, the bytes that it signs, and the digests that those bytes name.
pub(super) struct SignedPayload {
    pub(super) signed: Vec<u8>,
    pub(super) signature: Vec<u8>,
    pub(super) subjects: Vec<Digest>,
    pub(super) signer_kind: SignerKind,
}

pub(super) enum SignerKind {
    /// The signature has no certificate, so it is checked against the rule's keys.
    Keyed,
    Keyless(Box<Bundle>),
    LegacyKeyless,
}

/// Parses the signatures among some manifests and blobs. An error is worded to follow "it has".
pub(super) fn payloads(documents: &[String]) -> Vec<Result<SignedPayload, String>> {
    let blobs: HashMap<_, _> = documents.iter().map(|text| (Digest::of(text), text)).collect();
    let mut payloads = Vec::new();
    for attachment in documents.iter().filter_map(|text| Attachment::parse(text)) {
        let kind = attachment.kind();
        let layers = attachment.signed_layers().take(MAX_PAYLOADS.saturating_sub(payloads.len()));
        payloads.extend(layers.map(|(digest, layer)| match blobs.get(&digest) {
            None => Err(format!("a signature whose layer {digest} is missing or damaged")),
            Some(blob) if kind == AttachmentKind::Legacy => parse_legacy(layer, blob),
            Some(blob) => parse_bundle(blob),
        }));
        if let AttachmentKind::Unverifiable(what) = kind {
            payloads.push(Err(what));
        }
    }
    payloads
}

/// The digest that a legacy payload names.
pub(crate) fn signed_digest(payload: &[u8]) -> Option<Digest> {
    let payload: Value = serde_json::from_slice(payload).ok()?;
    payload["critical"]["image"]["docker-manifest-digest"].as_str()?.parse().ok()
}

fn parse_legacy(layer: &AttachmentDescriptor, payload: &str) -> Result<SignedPayload, String> {
    let annotation = |key: &str| layer.annotations.as_ref()?.get(key);
    let signature = annotation("dev.cosignproject.cosign/signature")
        .and_then(|text| STANDARD.decode(text).ok());
    let (signature, name) = signature
        .zip(signed_digest(payload.as_bytes()))
        .ok_or("a malformed signature in cosign's legacy layout")?;
    let is_keyless = annotation("dev.sigstore.cosign/certificate").is_some();
    let signer_kind = if is_keyless { SignerKind::LegacyKeyless } else { SignerKind::Keyed };
    Ok(SignedPayload { signed: payload.into(), signature, subjects: vec![name], signer_kind })
}

fn parse_bundle(text: &str) -> Result<SignedPayload, String> {
    let bundle = Bundle::from_json(text).map_err(|error| {
        format!("a Sigstore bundle that cannot be read ({})", printable(&error.to_string(), 200))
    })?;
    let SignatureContent::DsseEnvelope(envelope) = &bundle.content else {
        return Err("a bundle from `cosign sign-blob`, which is no signature of an image".into());
    };
    let statement: Value = serde_json::from_slice(envelope.payload.as_bytes()).unwrap_or_default();
    // Signers also sign attestations, such as scan reports, for releases that they do not approve.
    let predicate = statement["predicateType"].as_str().unwrap_or("of no type");
    if predicate != SIGNATURE_PREDICATE || envelope.payload_type != "application/vnd.in-toto+json" {
        return Err(attestation(predicate));
    }
    let subjects = statement["subject"].as_array().into_iter().flatten();
    let subjects =
        subjects.filter_map(|subject| subject["digest"]["sha256"].as_str()?.parse().ok());
    let (signed, signature) = (envelope.pae(), envelope.signature.sig.as_bytes().to_vec());
    let is_keyless = bundle.signing_certificate().is_some();
    let signer_kind =
        if is_keyless { SignerKind::Keyless(Box::new(bundle)) } else { SignerKind::Keyed };
    Ok(SignedPayload { signed, signature, subjects: subjects.collect(), signer_kind })
}

fn attestation(predicate: &str) -> String {
    format!("an attestation ({}), which is not a signature", printable(predicate, 100))
}

const LEGACY_PAYLOAD_TYPE: &str = "application/vnd.dev.cosign.simplesigning";
const BUNDLE_TYPE: &str = "application/vnd.dev.sigstore.bundle";
const PREDICATE_ANNOTATION: &str = "dev.sigstore.bundle.predicateType";
const SIGNATURE_PREDICATE: &str = "https://sigstore.dev/cosign/sign/v1";
const MAX_LAYERS: usize = 128;
const MAX_PAYLOADS: usize = 1024;
