//! Tests signatures from real cosign, and image layouts that real tools read and write.

use larder_testkit::{
    archive::tar,
    real::Envoy,
    signing::{BUNDLE, Key, SIGNING},
    sigstore::Sigstore,
    wasm::plugin,
};
use serde_json::json;

use super::{
    envoy::delivery::{await_header, bootstrap},
    *,
};
use crate::plugins::{auth, await_state, declare};

/// Pushes a plugin, and returns its reference.
fn push(registry: &Distribution, name: &str) -> String {
    let reference = format!("{}/team/{name}:v1", registry.host);
    let oras = format!("oras push --plain-http {reference} plugin.wasm:application/wasm");
    registry.client(&oras, &[("plugin.wasm", &plugin(name))]);
    reference
}

fn sign(registry: &Distribution, reference: &str, key: &str, is_bundle: bool) {
    sign_with("cosign", registry, reference, key, is_bundle);
}

/// `cosign` is the start of the command line, which may set variables.
fn sign_with(cosign: &str, registry: &Distribution, reference: &str, key: &str, is_bundle: bool) {
    let digest = registry.client(&format!("crane digest {reference}"), &[]);
    let flags =
        format!("--use-signing-config=false --tlog-upload=false --new-bundle-format={is_bundle}");
    registry.client(&format!("{cosign} sign -y --key {key}.key {flags} {reference}@{digest}"), &[]);
}

/// Makes a key pair, and has `larder.yaml` demand it of everything.
fn demand_signatures(home: &Home, registry: &Distribution) {
    registry.client("cosign generate-key-pair", &[]);
    let rule = format!(
        "signatures: [{{match: '*', keys: [{}]}}]\n",
        registry.file("cosign.pub").display()
    );
    home.write("larder.yaml", fs::read_to_string(home.path("larder.yaml")).unwrap() + &rule);
}

#[test]
#[ignore = "needs Distribution, cosign, oras, crane and Envoy: run scripts/test"]
fn a_signed_plugin_crosses_an_air_gap_and_runs_in_envoy_and_an_unsigned_one_does_not() {
    let (outside, registry) = logged_in(Protection::Password);
    let [legacy, bundle, unsigned] =
        ["legacy", "bundle", "unsigned"].map(|name| push(&registry, name));
    registry.client("cosign generate-key-pair", &[]);
    sign(&registry, &legacy, "cosign", false);
    sign(&registry, &bundle, "cosign", true);
    outside.run(&format!("export -c larder.yaml -o out.tar {legacy} {bundle} {unsigned}")).exits(0);

    let inside = Home::new("");
    inside.write("in.tar", fs::read(outside.path("out.tar")).unwrap());
    inside.write("cosign.pub", fs::read(registry.file("cosign.pub")).unwrap());
    drop(registry);
    let settings = "offline: true\nenvoy: {xdsListen: 'unix:xds.sock'}\nsignatures: [{match: '*', keys: [cosign.pub]}]";
    declare(&inside, &[auth(&legacy, "")], settings);
    let codes = inside.run("import -c larder.yaml in.tar --json").exits(1).column("code");
    assert_eq!(codes, [Value::Null, Value::Null, "untrusted_module".into()]);

    let sidecar = inside.serve("-c larder.yaml");
    let envoy = Envoy::start(&bootstrap(&inside, ""));
    await_header(&envoy, "legacy");
    declare(&inside, &[auth(&bundle, "")], settings);
    await_header(&envoy, "bundle");
    // The unsigned plugin is refused even if it is imported without the signature rule.
    inside.run("import in.tar").exits(0);
    declare(&inside, &[auth(&unsigned, "")], settings);
    assert_eq!(
        await_state(&sidecar, "auth", "degraded", Some(&plugin("bundle")))["code"],
        "untrusted_module"
    );
    assert_eq!(envoy.get("/").header("x-plugin"), Some("bundle"));
}

#[test]
#[ignore = "needs Distribution, cosign, oras and crane: run scripts/test"]
fn every_kind_of_key_verifies_in_both_layouts_through_a_pull_through_cache() {
    let (home, registry) = logged_in(Protection::None);
    let mirror = Distribution::mirror_of(&registry);
    let keys = ["p256-sha256", "p384-sha384", "p521-sha512", "rsa-sha256", "ed25519"]
        .map(|scheme| (scheme, Key::new(scheme)));
    home.write("all.pub", keys.iter().map(|(_, key)| key.pem()).collect::<String>());
    let entries = format!(
        "registries: {{'{}': {{plainHttp: true, mirrors: ['{1}'], mirrorsOnly: true}}, '{1}': {{plainHttp: true}}}}",
        registry.host, mirror.host
    );
    home.write("larder.yaml", entries + "\nsignatures: [{match: '*', keys: [all.pub]}]");
    for (name, key) in keys {
        let import = format!("cosign import-key-pair --key key.pem --output-key-prefix {name}");
        registry.client(&import, &[("key.pem", key.private_pem().as_bytes())]);
        for is_bundle in [false, true] {
            let label = format!("{name}-{is_bundle}");
            let reference = push(&registry, &label);
            sign(&registry, &reference, name, is_bundle);
            assert!(assert_pulls(&home, &reference, &plugin(&label))["signedBy"][0].is_string());
        }
    }
    let unsigned = push(&registry, "unsigned");
    home.run(&format!("warm -c larder.yaml {unsigned}"))
        .exits(1)
        .stderr_contains(&["there is no signature"]);
}

/// cosign 3 makes these only through a KMS, so the test signs, and cosign attaches and verifies.
#[test]
#[ignore = "needs Distribution, cosign, oras and crane: run scripts/test"]
fn every_hash_that_cosign_verifies_is_accepted_in_both_layouts() {
    let (home, registry) = logged_in(Protection::None);
    demand_signatures(&home, &registry);
    for scheme in ["rsa-sha384", "rsa-sha512", "p521-sha256"] {
        let (key, hash) = (Key::new(scheme), scheme.split_once('-').unwrap().1);
        fs::write(registry.file("cosign.pub"), key.pem()).unwrap();
        for is_bundle in [false, true] {
            let label = format!("{scheme}-{is_bundle}");
            let reference = push(&registry, &label);
            let digest = registry.client(&format!("crane digest {reference}"), &[]);
            let image = format!("{reference}@{digest}");
            if is_bundle {
                let attach = format!(
                    "oras attach --plain-http --artifact-type {BUNDLE} {image} it:{BUNDLE}"
                );
                registry.client(&attach, &[("it", key.bundle(&digest).to_string().as_bytes())]);
            } else {
                let payload = registry.client(&format!("cosign generate {image}"), &[]);
                let signature = key.base64(payload.as_bytes());
                registry.client(
                    &format!("cosign attach signature --payload payload --signature it {image}"),
                    &[("payload", payload.as_bytes()), ("it", signature.as_bytes())],
                );
            }
            registry.client("cosign trusted-root create --out root.json", &[]);
            let flags = format!(
                "--key cosign.pub --trusted-root root.json --insecure-ignore-tlog \
                 --signature-digest-algorithm {hash} --new-bundle-format={is_bundle}"
            );
            registry.client(&format!("cosign verify {flags} {image}"), &[]);
            assert!(assert_pulls(&home, &reference, &plugin(&label))["signedBy"][0].is_string());
        }
    }
}

#[test]
#[ignore = "needs Distribution, cosign, oras and crane: run scripts/test"]
fn signatures_in_another_registry_are_found_with_its_login_or_its_mirror_and_are_exported() {
    for protection in [Protection::Password, Protection::None] {
        let (home, images) = logged_in(Protection::None);
        let signatures = Distribution::start(protection);
        let mirror = (protection == Protection::None).then(|| Distribution::mirror_of(&signatures));
        let repository = format!("{}/all/signatures", signatures.host);
        signatures.client("cosign generate-key-pair", &[]);
        home.write("cosign.pub", fs::read(signatures.file("cosign.pub")).unwrap());
        let [legacy, bundle] = [("legacy", false), ("bundle", true)].map(|(name, is_bundle)| {
            let (reference, cosign) =
                (push(&images, name), format!("env COSIGN_REPOSITORY={repository} cosign"));
            sign_with(&cosign, &signatures, &reference, "cosign", is_bundle);
            reference
        });

        let mut config = json!({
            "allowSources": [format!("{}/team/*", images.host)],
            "registries": {&images.host: {"plainHttp": true}, &signatures.host: {"plainHttp": true}},
            "signatures": [{"match": "*", "keys": ["cosign.pub"]}],
        });
        if let Some(Distribution { host, .. }) = &mirror {
            config["registries"][host] = json!({"plainHttp": true});
            config["registries"][&signatures.host] =
                json!({"plainHttp": true, "mirrors": [host], "mirrorsOnly": true});
        }
        let warm = |config: &Value| {
            home.write("larder.yaml", config.to_string());
            home.run(&format!("warm -c larder.yaml {legacy} {bundle}"))
        };
        warm(&config).exits(1).stderr_contains(&["there is no signature"]);
        config["signatures"][0]["repository"] = repository.clone().into();
        if protection == Protection::Password {
            warm(&config).exits(1).stderr_contains(&["access_denied", &repository]);
            home.write(".docker/config.json", fs::read(signatures.file("config.json")).unwrap());
        }
        warm(&config).exits(0);
        assert_eq!(signatures.requests_from_larder() == 0, mirror.is_some());

        let export =
            home.run(&format!("export -c larder.yaml -o out.tar {legacy} {bundle}")).exits(0);
        assert!(!export.stderr.contains("lacks"), "{export:?}");
        fs::remove_dir_all(home.cache()).unwrap();
        drop((images, signatures, mirror));
        home.run("import -c larder.yaml out.tar").exits(0);
        let offline = home.run(&format!("warm -c larder.yaml --offline --json {legacy} {bundle}"));
        assert!(offline.exits(0).column("signedBy").iter().all(|signers| signers[0].is_string()));
    }
}

#[test]
#[ignore = "needs Distribution, cosign, oras, crane and skopeo: run scripts/test"]
fn oras_and_skopeo_push_an_export_on_with_its_digests_and_signatures() {
    let (home, registry) = logged_in(Protection::None);
    demand_signatures(&home, &registry);
    let (raw, image) = (push(&registry, "raw"), format!("{}/team/image:v2", registry.host));
    let layer = tar(&[("plugin.wasm", &plugin("image"))]);
    registry.client(&format!("crane append -f layer.tar -t {image}"), &[("layer.tar", &layer)]);
    sign(&registry, &raw, "cosign", true);
    sign(&registry, &image, "cosign", false);
    let archive = registry.file("out.tar");
    let exported = home
        .run(&format!("export -c larder.yaml --json -o {} {raw} {image}", archive.display()))
        .exits(0)
        .objects();

    for tool in ["oras", "skopeo"] {
        let to = |tag: &str| format!("{}/by/{tool}:{tag}", registry.host);
        for (module, label, suffix) in [(&exported[0], "raw", ""), (&exported[1], "image", ".sig")]
        {
            let signature = text(module, "manifestDigest").replace(':', "-") + suffix;
            let tags = [text(module, "tag"), &signature];
            for tag in tags.into_iter().take(if (tool, label) == ("oras", "raw") { 1 } else { 2 }) {
                let copy = match tool {
                    "oras" => format!(
                        "oras cp -r --from-oci-layout out.tar:{tag} --to-plain-http {}",
                        to(tag)
                    ),
                    _ => format!(
                        "{SKOPEO} --dest-tls-verify=false oci-archive:out.tar:{tag} docker://{}",
                        to(tag)
                    ),
                };
                registry.client(&copy, &[]);
            }
            let answer = assert_pulls(&home, &to(tags[0]), &plugin(label));
            assert_eq!(answer["manifestDigest"], module["manifestDigest"]);
        }
    }
}

#[test]
#[ignore = "needs Distribution, cosign, oras, crane and skopeo: run scripts/test"]
fn layouts_of_oras_crane_skopeo_and_cosign_are_imported() {
    let (home, registry) = logged_in(Protection::None);
    demand_signatures(&home, &registry);
    let (image, url) = (push(&registry, "auth"), format!("{}/team/auth:all", registry.host));
    registry.client(&format!("oras cp --from-plain-http --to-plain-http {image} {url}"), &[]);
    sign(&registry, &url, "cosign", false);
    sign(&registry, &url, "cosign", true);
    let named = format!("--name {url}");
    let verified = format!("-c larder.yaml {named}");
    for (layout, write, flags) in [
        (
            "oras",
            format!("oras cp -r --from-plain-http {url} --to-oci-layout oras:all"),
            &verified[..],
        ),
        ("cosign", format!("cosign save --dir cosign {url}"), &verified),
        ("crane", format!("crane pull --format oci {url} crane"), &named),
        ("named", format!("crane pull --format oci --annotate-ref {url} named"), ""),
        (
            "skopeo.tar",
            format!("{SKOPEO} --src-tls-verify=false docker://{url} oci-archive:skopeo.tar:{url}"),
            "",
        ),
    ] {
        registry.client(&write, &[]);
        let _ = fs::remove_dir_all(home.cache());
        home.run(&format!("import {} {flags}", registry.file(layout).display())).exits(0);
        let answer = home.run(&format!("warm --offline --json {url}")).exits(0).objects().remove(0);
        assert_eq!(answer["manifestDigest"], registry.client(&format!("crane digest {url}"), &[]));
    }
}

/// This shows that the bundles which the keyless tests use are like real ones.
#[test]
#[ignore = "needs cosign: run scripts/test"]
fn cosign_accepts_the_bundles_of_the_tests_own_sigstore() {
    let (home, sigstore) = (Home::new(""), Sigstore::default());
    let bundle = sigstore.sign(
        &larder_testkit::digest("image"),
        "https://issuer.example",
        "ci@team.example",
        5,
    );
    home.write("image", "image");
    home.write("bundle.json", bundle.to_string());
    home.write("root.json", sigstore.trust_root().to_string());
    let arguments = format!(
        "verify-blob-attestation image --bundle bundle.json --trusted-root root.json --type {SIGNING} \
         --certificate-oidc-issuer https://issuer.example --certificate-identity ci@team.example"
    );
    CommandOutput::from(
        home.command("cosign").args(arguments.split_whitespace()).output().unwrap(),
    )
    .exits(0);
}

const SKOPEO: &str = "skopeo --insecure-policy copy --all --preserve-digests";
