//! Keyless signatures, which are verified against a Sigstore trust root.

use base64::{Engine, engine::general_purpose::STANDARD};
use larder_fetcher::{KeylessSigner, Outcome::Hit};
use larder_testkit::{
    digest, fuzz,
    signing::{Key, SignatureFormat},
    sigstore::Sigstore,
    wasm::plugin,
};
use serde_json::{Value, json};

use crate::*;

const ISSUER: &str = "https://issuer.example";
const BUILDER: &str = "https://ci.example/team/auth/release.yml@refs/tags/v1";

/// An environment whose rule accepts two keyless identities under this Sigstore trust root.
fn env_with_trust_root(root: &Value) -> TestEnv {
    let mut env = TestEnv::new();
    let mut rule = env.rule("cosign.pub", &[&Key::ecdsa()]);
    rule.keyless = ["https://ci.example/team/*", "release@team.example"]
        .map(|subject| KeylessSigner::new(ISSUER, subject))
        .into();
    rule.trust_root = Some(env.write("trusted_root.json", root.to_string()));
    env.rules = vec![rule];
    env.restart();
    env
}

/// Pushes a new image with the bundle that is made for its digest.
fn push(env: &TestEnv, bundle: impl FnOnce(&str) -> Value) -> (String, Vec<u8>) {
    let name = format!("team/auth:v{}", fastrand::u64(..));
    let url = env.registry.push(&name, &plugin(&name));
    env.registry.attach(
        &name,
        SignatureFormat::BundleByApi,
        &bundle(&env.registry.digest_of(&name)),
    );
    (url, plugin(&name))
}

#[tokio::test]
async fn a_listed_identity_passes_long_after_its_certificate_has_expired() {
    let sigstore = Sigstore::default();
    let mut env = env_with_trust_root(&sigstore.trust_root());
    for subject in [BUILDER, "release@team.example"] {
        let (url, module) = push(&env, |image| sigstore.sign(image, ISSUER, subject, 5));
        env.assert_pulled(&url, &module).await;
        env.restart();
        let signers = env.assert_outcome(&url, never, Hit, &module).await.signature_check.signers;
        assert_eq!(signers, [format!("{subject} (issuer {ISSUER})")]);
    }
}

#[tokio::test]
async fn another_identity_another_image_and_any_swapped_part_of_a_bundle_are_refused() {
    let (sigstore, stranger) = (Sigstore::default(), Sigstore::default());
    let env = env_with_trust_root(&sigstore.trust_root());
    for (issuer, subject) in [
        ("https://issuer.example.evil", BUILDER),
        (ISSUER, "https://ci.example/teams/auth"),
        (ISSUER, "pre-release@team.example"),
    ] {
        let (url, _) = push(&env, |image| sigstore.sign(image, issuer, subject, 5));
        env.assert_untrusted(&url, &["another identity", issuer, subject]).await;
    }
    let (url, _) = push(&env, |_| sigstore.sign(&digest("other"), ISSUER, BUILDER, 5));
    env.assert_untrusted(&url, &["copied from another image"]).await;

    let unverified = ["does not verify against trustRoot"];
    env.assert_untrusted(
        &push(&env, |image| stranger.sign(image, ISSUER, BUILDER, 5)).0,
        &unverified,
    )
    .await;
    let (url, _) = push(&env, |image| sigstore.sign(image, ISSUER, BUILDER, 86_400));
    env.assert_untrusted(&url, &unverified).await;
    for part in [
        "/dsseEnvelope/signatures",
        "/dsseEnvelope/payload",
        "/verificationMaterial/certificate",
        "/verificationMaterial/tlogEntries",
        "/verificationMaterial/tlogEntries/0/inclusionProof",
        "/verificationMaterial/tlogEntries/0/inclusionPromise",
    ] {
        let (url, _) = push(&env, |image| {
            let other = sigstore.sign(&digest("other"), ISSUER, BUILDER, 5);
            let mut bundle = sigstore.sign(image, ISSUER, BUILDER, 5);
            *bundle.pointer_mut(part).unwrap() = other.pointer(part).unwrap().clone();
            bundle
        });
        env.assert_untrusted(&url, &unverified).await;
    }
}

#[tokio::test]
async fn a_signature_must_be_in_the_logs_that_the_trust_root_lists() {
    let (sigstore, stranger) = (Sigstore::default(), Sigstore::default().trust_root());
    for (part, value, passes) in [
        ("ctlogs", &stranger["ctlogs"], false),
        ("tlogs", &stranger["tlogs"], false),
        ("certificateAuthorities", &stranger["certificateAuthorities"], false),
        ("ctlogs", &json!([]), true),
        // Only the transparency log proves when the image was signed.
        ("tlogs", &json!([]), false),
    ] {
        let mut root = sigstore.trust_root();
        root[part] = value.clone();
        let env = env_with_trust_root(&root);
        let (url, _) = push(&env, |image| sigstore.sign(image, ISSUER, BUILDER, 5));
        assert_eq!(env.fetch(&url, defaults).await.is_ok(), passes, "{part}");
    }
}

#[tokio::test]
async fn a_keyless_signature_that_cannot_be_verified_is_refused_with_the_reason() {
    let sigstore = Sigstore::default();
    let mut env = env_with_trust_root(&sigstore.trust_root());
    let url = env.registry.push("team/auth:v1", &plugin("one"));
    Key::ecdsa().sign(&env.registry, "team/auth:v1", SignatureFormat::Legacy);
    let tag = env.registry.digest_of("team/auth:v1").replace(':', "-");
    let path = format!("team/auth/manifests/{tag}.sig");
    let mut manifest = env.registry.document(&path).unwrap();
    manifest["layers"][0]["annotations"]["dev.sigstore.cosign/certificate"] = "PEM".into();
    env.registry.put(&path, &manifest);
    env.assert_untrusted(&url, &["keyless signature in cosign's legacy layout"]).await;

    env.trust(&[&Key::ecdsa()]);
    let (url, _) = push(&env, |image| sigstore.sign(image, ISSUER, BUILDER, 5));
    env.assert_untrusted(&url, &["the rule has no trustRoot"]).await;
}

/// The JSON pointer of every text in `value`.
fn pointers(value: &Value, path: &str) -> Vec<String> {
    let below = |key: &dyn std::fmt::Display, inner| pointers(inner, &format!("{path}/{key}"));
    match value {
        Value::Object(map) => map.iter().flat_map(|(key, it)| below(key, it)).collect(),
        Value::Array(list) => list.iter().enumerate().flat_map(|(at, it)| below(&at, it)).collect(),
        Value::String(_) => vec![path.into()],
        _ => Vec::new(),
    }
}

#[tokio::test]
async fn fuzz_a_damaged_bundle_passes_only_if_its_statement_and_its_signer_are_whole() {
    let sigstore = Sigstore::default();
    let env = env_with_trust_root(&sigstore.trust_root());
    for mut case in fuzz::cases(150) {
        let mut is_forged = false;
        let (url, _) = push(&env, |image| {
            let mut bundle = sigstore.sign(image, ISSUER, BUILDER, 5);
            let pointer = case.pick(&pointers(&bundle, ""));
            let field = bundle.pointer_mut(&pointer).unwrap();
            let text = field.as_str().unwrap();
            // Damage inside the base64 reaches the parsers of certificates, signatures and log entries.
            let damaged = match STANDARD.decode(text) {
                Ok(bytes) => STANDARD.encode(case.mutate(&bytes, &["\"", "0\x7f"])),
                Err(_) => case.mutate_text(text, &["\n", "-1", "99999999999999999999"]),
            };
            is_forged = damaged != text
                && (pointer.starts_with("/dsseEnvelope/payload") || pointer.ends_with("/sig"));
            // The keys are new in each run, so the seed alone does not repeat a failure.
            println!("{pointer}: {text:?} became {damaged:?}");
            *field = damaged.into();
            bundle
        });
        match env.fetch(&url, defaults).await {
            Ok(pulled) => {
                assert!(!is_forged);
                assert_eq!(
                    pulled.signature_check.signers,
                    [format!("{BUILDER} (issuer {ISSUER})")]
                );
            }
            Err(error) => assert_eq!(error.code(), Code::UntrustedModule, "{error}"),
        }
    }
}
