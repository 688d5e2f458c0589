use larder_fetcher::{KeylessSigner, Outcome::Hit};
use larder_testkit::{
    digest,
    signing::{Key, SignatureFormat},
    sigstore::Sigstore,
    wasm::plugin,
};
use serde_json::{Value, json};

use crate::*;

const ISSUER: &str = "https://issuer.example";
const BUILDER: &str = "https://ci.example/team/auth/release.yml@refs/tags/v1";

fn trusting(root: &Value) -> Lab {
    let mut lab = Lab::new();
    let mut rule = lab.rule("cosign.pub", &[&Key::ecdsa()]);
    rule.keyless = ["https://ci.example/team/*", "release@team.example"]
        .map(|subject| KeylessSigner::new(ISSUER, subject))
        .into();
    rule.trust_root = Some(lab.write("trusted_root.json", root.to_string()));
    lab.rules = vec![rule];
    lab.restart();
    lab
}

/// Pushes a new image with the bundle that is made for its digest.
fn push(lab: &Lab, bundle: impl FnOnce(&str) -> Value) -> (String, Vec<u8>) {
    let name = format!("team/auth:v{}", fastrand::u64(..));
    let url = lab.registry.push(&name, &plugin(&name));
    lab.registry.attach(
        &name,
        SignatureFormat::BundleByApi,
        &bundle(&lab.registry.digest_of(&name)),
    );
    (url, plugin(&name))
}

#[tokio::test]
async fn a_listed_identity_passes_long_after_its_certificate_has_expired() {
    let sigstore = Sigstore::default();
    let mut lab = trusting(&sigstore.trust_root());
    for subject in [BUILDER, "release@team.example"] {
        let (url, module) = push(&lab, |image| sigstore.sign(image, ISSUER, subject, 5));
        lab.pulls(&url, &module).await;
        lab.restart();
        let signers = lab.expect(&url, never, Hit, &module).await.signature_check.signers;
        assert_eq!(signers, [format!("{subject} (issuer {ISSUER})")]);
    }
}

#[tokio::test]
async fn another_identity_another_image_and_every_broken_link_are_refused() {
    let (sigstore, stranger) = (Sigstore::default(), Sigstore::default());
    let lab = trusting(&sigstore.trust_root());
    for (issuer, subject) in [
        ("https://issuer.example.evil", BUILDER),
        (ISSUER, "https://ci.example/teams/auth"),
        (ISSUER, "pre-release@team.example"),
    ] {
        let (url, _) = push(&lab, |image| sigstore.sign(image, issuer, subject, 5));
        lab.distrusts(&url, &["another identity", issuer, subject]).await;
    }
    let (url, _) = push(&lab, |_| sigstore.sign(&digest("other"), ISSUER, BUILDER, 5));
    lab.distrusts(&url, &["copied from another image"]).await;

    let unverified = ["does not verify against trustRoot"];
    lab.distrusts(&push(&lab, |image| stranger.sign(image, ISSUER, BUILDER, 5)).0, &unverified)
        .await;
    let (url, _) = push(&lab, |image| sigstore.sign(image, ISSUER, BUILDER, 86_400));
    lab.distrusts(&url, &unverified).await;
    for part in [
        "/dsseEnvelope/signatures",
        "/dsseEnvelope/payload",
        "/verificationMaterial/certificate",
        "/verificationMaterial/tlogEntries",
        "/verificationMaterial/tlogEntries/0/inclusionProof",
        "/verificationMaterial/tlogEntries/0/inclusionPromise",
    ] {
        let (url, _) = push(&lab, |image| {
            let other = sigstore.sign(&digest("other"), ISSUER, BUILDER, 5);
            let mut bundle = sigstore.sign(image, ISSUER, BUILDER, 5);
            *bundle.pointer_mut(part).unwrap() = other.pointer(part).unwrap().clone();
            bundle
        });
        lab.distrusts(&url, &unverified).await;
    }
}

#[tokio::test]
async fn each_log_that_the_trust_root_lists_must_have_seen_it() {
    let (sigstore, stranger) = (Sigstore::default(), Sigstore::default().trust_root());
    for (part, value, passes) in [
        ("ctlogs", &stranger["ctlogs"], false),
        ("tlogs", &stranger["tlogs"], false),
        ("certificateAuthorities", &stranger["certificateAuthorities"], false),
        ("ctlogs", &json!([]), true),
        // Nothing else proves when it was signed.
        ("tlogs", &json!([]), false),
    ] {
        let mut root = sigstore.trust_root();
        root[part] = value.clone();
        let lab = trusting(&root);
        let (url, _) = push(&lab, |image| sigstore.sign(image, ISSUER, BUILDER, 5));
        assert_eq!(lab.fetch(&url, plain).await.is_ok(), passes, "{part}");
    }
}

#[tokio::test]
async fn forms_that_cannot_be_verified_are_named() {
    let sigstore = Sigstore::default();
    let mut lab = trusting(&sigstore.trust_root());
    let url = lab.registry.push("team/auth:v1", &plugin("one"));
    Key::ecdsa().sign(&lab.registry, "team/auth:v1", SignatureFormat::Legacy);
    let tag = lab.registry.digest_of("team/auth:v1").replace(':', "-");
    let path = format!("team/auth/manifests/{tag}.sig");
    let mut manifest = lab.registry.document(&path).unwrap();
    manifest["layers"][0]["annotations"]["dev.sigstore.cosign/certificate"] = "PEM".into();
    lab.registry.put(&path, &manifest);
    lab.distrusts(&url, &["keyless signature in cosign's legacy layout"]).await;

    lab.trust(&[&Key::ecdsa()]);
    let (url, _) = push(&lab, |image| sigstore.sign(image, ISSUER, BUILDER, 5));
    lab.distrusts(&url, &["the rule has no trustRoot"]).await;
}
