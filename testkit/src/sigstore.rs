//! A private Sigstore for tests: a certificate authority, its certificate log, and a signature log.

use base64::{Engine, engine::general_purpose::STANDARD};
use rcgen::{
    BasicConstraints, CertificateParams, CustomExtension, DistinguishedName, DnType,
    ExtendedKeyUsagePurpose, IsCa, Issuer, KeyUsagePurpose, PublicKeyData, SanType, SigningKey,
};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use crate::{
    sha256,
    signing::{Key, SIGNING, bundle},
};

pub struct Sigstore {
    authority: Key,
    params: CertificateParams,
    certificate_log: Key,
    signature_log: Key,
}

/// Noon of 1 January 2024, the one day on which certificates are valid.
const SIGNED_AT: u64 = 1_704_110_400;

impl Default for Sigstore {
    fn default() -> Self {
        let mut params = CertificateParams::default();
        params.distinguished_name.push(DnType::CommonName, "test authority");
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign];
        let [authority, certificate_log, signature_log] = [(); 3].map(|()| Key::ecdsa());
        Self { authority, params, certificate_log, signature_log }
    }
}

impl Sigstore {
    pub fn trust_root(&self) -> Value {
        let since = json!({"start": "2020-01-01T00:00:00Z"});
        let log = |key: &Key| {
            let raw = STANDARD.encode(key.0.subject_public_key_info());
            json!([{
                "baseUrl": "https://log.example", "hashAlgorithm": "SHA2_256",
                "publicKey": {"rawBytes": raw, "keyDetails": "PKIX_ECDSA_P256_SHA_256", "validFor": since},
                "logId": {"keyId": STANDARD.encode(id(key))},
            }])
        };
        let certificate = self.params.self_signed(&self.authority.0).unwrap();
        json!({
            "mediaType": "application/vnd.dev.sigstore.trustedroot+json;version=0.1",
            "tlogs": log(&self.signature_log), "ctlogs": log(&self.certificate_log),
            "certificateAuthorities": [{
                "subject": {"organization": "test", "commonName": "test authority"},
                "uri": "https://authority.example", "validFor": since,
                "certChain": {"certificates": [{"rawBytes": STANDARD.encode(certificate.der())}]},
            }],
        })
    }

    /// A bundle for `digest`, which reaches the log `delay` seconds after its certificate was issued.
    pub fn sign(&self, digest: &str, issuer: &str, subject: &str, delay: u64) -> Value {
        let key = Key::ecdsa();
        let (certificate, envelope) =
            (self.certify(&key, issuer, subject), key.envelope(digest, SIGNING));
        let hash = |bytes: &[u8]| json!({"algorithm": "sha256", "value": sha256(bytes)});
        let body = json!({"apiVersion": "0.0.1", "kind": "dsse", "spec": {
            "envelopeHash": hash(envelope.to_string().as_bytes()),
            "payloadHash": hash(&STANDARD.decode(envelope["payload"].as_str().unwrap()).unwrap()),
            "signatures": [{
                "signature": envelope["signatures"][0]["sig"],
                "verifier": STANDARD.encode(certificate.pem()),
            }],
        }});
        let material = json!({
            "certificate": {"rawBytes": STANDARD.encode(certificate.der())},
            "tlogEntries": [self.log(&body.to_string(), SIGNED_AT + delay)],
        });
        bundle(material, envelope)
    }

    /// Issues a certificate with an embedded signed certificate timestamp, as in RFC 6962.
    fn certify(&self, key: &Key, issuer: &str, subject: &str) -> rcgen::Certificate {
        let mut params = CertificateParams::default();
        (params.not_before, params.not_after) =
            (rcgen::date_time_ymd(2024, 1, 1), rcgen::date_time_ymd(2024, 1, 2));
        params.distinguished_name = DistinguishedName::new();
        params.subject_alt_names = vec![match subject.contains("://") {
            true => SanType::URI(subject.try_into().unwrap()),
            false => SanType::Rfc822Name(subject.try_into().unwrap()),
        }];
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::CodeSigning];
        let extension = |oid: &[u64], tag: u8, contents: &[u8]| {
            let length = u8::try_from(contents.len()).unwrap();
            let head: &[u8] = if length < 0x80 { &[tag, length] } else { &[tag, 0x81, length] };
            CustomExtension::from_oid_content(oid, [head, contents].concat())
        };
        params.custom_extensions =
            vec![extension(&[1, 3, 6, 1, 4, 1, 57264, 1, 8], 0x0c, issuer.as_bytes())];
        let authority = Issuer::from_params(&self.params, &self.authority.0);

        let draft = params.signed_by(&key.0, &authority).unwrap();
        // The certificate and its signed part each have a DER length of two bytes.
        let signed =
            &draft.der()[4..8 + usize::from(u16::from_be_bytes([draft.der()[6], draft.der()[7]]))];
        let sized = |width: usize, bytes: &[u8]| {
            [&bytes.len().to_be_bytes()[size_of::<usize>() - width..], bytes].concat()
        };
        let time = (SIGNED_AT * 1000).to_be_bytes();
        let entry = [&[0, 0][..], &time, &[0, 1], &id(&self.authority), &sized(3, signed), &[0, 0]];
        let signature = self.certificate_log.0.sign(&entry.concat()).unwrap();
        let promise =
            [&[0][..], &id(&self.certificate_log), &time, &[0, 0, 4, 3], &sized(2, &signature)];
        let list = sized(2, &sized(2, &promise.concat()));
        params.custom_extensions.push(extension(&[1, 3, 6, 1, 4, 1, 11129, 2, 4, 2], 0x04, &list));
        params.signed_by(&key.0, &authority).unwrap()
    }

    /// Builds a log entry, with the proof that it is the only one in the log.
    fn log(&self, body: &str, time: u64) -> Value {
        let (log, encoded) = (&self.signature_log, STANDARD.encode(body));
        let root = STANDARD.encode(Sha256::digest([&[0], body.as_bytes()].concat()));
        let note = format!("log.example - 1\n1\n{root}\n");
        let checkpoint_signature =
            STANDARD.encode([&id(log)[..4], &log.0.sign(note.as_bytes()).unwrap()].concat());
        let promise = format!(
            r#"{{"body":"{encoded}","integratedTime":{time},"logID":"{}","logIndex":0}}"#,
            hex::encode(id(log))
        );
        json!({
            "logIndex": "0", "logId": {"keyId": STANDARD.encode(id(log))},
            "kindVersion": {"kind": "dsse", "version": "0.0.1"},
            "integratedTime": time.to_string(), "canonicalizedBody": encoded,
            "inclusionPromise": {"signedEntryTimestamp": log.base64(promise.as_bytes())},
            "inclusionProof": {
                "logIndex": "0", "rootHash": root, "treeSize": "1", "hashes": [],
                "checkpoint": {"envelope": format!("{note}\n\u{2014} log.example {checkpoint_signature}\n")},
            },
        })
    }
}

fn id(key: &Key) -> Vec<u8> {
    Sha256::digest(key.0.subject_public_key_info()).to_vec()
}
