//! Signature rules with public keys, and finding the signatures in a registry.

use larder_fetcher::{Outcome::*, SignatureRule};
use larder_testkit::{
    digest,
    registry::WASM,
    server::Response,
    signing::{BUNDLE, Key, SIGNATURE_FORMATS, SignatureFormat, bundle},
    wasm::plugin,
};
use serde_json::json;

use crate::*;

impl TestEnv {
    /// A rule for the registry's `team/*`, whose file holds these keys.
    pub(crate) fn rule(&self, file: &str, keys: &[&Key]) -> SignatureRule {
        let pattern = format!("{}/team/*", self.registry.host());
        let mut rule = SignatureRule::new(pattern.parse().unwrap());
        rule.keys = vec![self.write(file, keys.iter().map(|key| key.pem()).collect::<String>())];
        rule
    }

    /// Restarts with one rule, which requires a signature by one of these keys for `team/*`.
    pub(crate) fn trust(&mut self, keys: &[&Key]) {
        self.rules = vec![self.rule("cosign.pub", keys)];
        self.restart();
    }

    pub(crate) async fn assert_untrusted(&self, url: &str, words: &[&str]) {
        self.assert_fails(url, defaults, Code::UntrustedModule, words).await;
    }
}

#[tokio::test]
async fn each_kind_of_key_verifies_in_each_format_and_signatures_are_cached() {
    let schemes = "p256-sha256 p384-sha384 p521-sha256 p521-sha512 ed25519 \
        rsa-sha256 rsa-sha384 rsa-sha512 pss-sha256 pss-sha384 pss-sha512";
    let keys: Vec<_> = schemes.split(' ').map(Key::new).collect();
    let mut env = TestEnv::with(Registry::start(Auth::Bearer), |_| {});
    env.trust(&keys.iter().collect::<Vec<_>>());
    let mut pulled = Vec::new();
    for (key, format) in keys.iter().flat_map(|key| SIGNATURE_FORMATS.map(|format| (key, format))) {
        let name = format!("team/auth:v{}", pulled.len());
        let url = env.registry.push(&name, &plugin(&name));
        key.sign(&env.registry, &name, format);
        let signers = env.assert_pulled(&url, &plugin(&name)).await.signature_check.signers;
        assert!(
            matches!(&signers[..], [key] if key.starts_with("key cosign.pub (")),
            "{signers:?}"
        );
        pulled.push((url, name, signers));
    }
    env.restart();
    env.take_request_count();
    for (url, name, signers) in &pulled {
        assert_eq!(
            env.assert_outcome(url, defaults, Hit, &plugin(name)).await.signature_check.signers,
            *signers
        );
    }
    assert_eq!(env.take_request_count(), 0);
    for (url, name, _) in &pulled[..2] {
        env.take_request_count();
        env.assert_outcome(url, always, Revalidated, &plugin(name)).await;
    }
    assert_eq!(env.take_request_count(), 1);

    for scheme in ["p521-sha256", "p521-sha512", "rsa-sha512"] {
        let name = format!("team/auth:{scheme}");
        let url = env.registry.push(&name, &plugin(&name));
        Key::new(scheme).sign(&env.registry, &name, SignatureFormat::Legacy);
        env.assert_untrusted(&url, &["signed with another key"]).await;
    }
}

#[tokio::test]
async fn each_refusal_has_its_reason_and_comes_before_any_download() {
    let (mut env, ours, theirs) = (TestEnv::new(), Key::ecdsa(), Key::ecdsa());
    env.trust(&[&ours]);
    let mut count = 0..;
    let mut refuses = async |words: &str, sign: &dyn Fn(&Registry, &str)| {
        let name = format!("team/auth:v{}", count.next().unwrap());
        let url = env.registry.push(&name, &plugin(&name));
        sign(&env.registry, &name);
        env.assert_untrusted(&url, &[words]).await;
        assert_eq!(env.registry.count(&digest(plugin(&name))), 0);
    };
    refuses("there is no signature on sha256:", &|_, _| {}).await;
    for format in SIGNATURE_FORMATS {
        refuses("signed with another key", &|registry, name| theirs.sign(registry, name, format))
            .await;
        let copied = format!("copied from another image: it names {}", digest("other"));
        refuses(&copied, &|registry, name| {
            ours.attach_signature_for(registry, name, format, &digest("other"))
        })
        .await;
        refuses("copied from", &|registry, name| {
            ours.attach_signature_for(registry, name, format, &digest(plugin(name)))
        })
        .await;
    }
    refuses("an attestation (https://scan.example/v1)", &|registry, name| {
        let envelope = ours.envelope(&registry.digest_of(name), "https://scan.example/v1");
        registry.attach(
            name,
            SignatureFormat::BundleByApi,
            &bundle(json!({"publicKey": {}}), envelope),
        );
    })
    .await;
    for (words, kind) in [
        ("a Notation signature", "application/vnd.cncf.notary.signature"),
        ("a Sigstore bundle that cannot be read", BUNDLE),
        ("there is no signature", "application/spdx+json"),
    ] {
        for format in [SignatureFormat::BundleByTag, SignatureFormat::BundleByApi] {
            refuses(words, &|registry, name| registry.add_referrer(name, format, kind, b"{}"))
                .await;
        }
    }
}

#[tokio::test]
async fn a_good_signature_counts_among_bad_ones_on_the_index_or_on_the_manifest() {
    let (mut env, ours, theirs) = (TestEnv::new(), Key::ecdsa(), Key::ecdsa());
    env.trust(&[&ours]);
    for (format, signed) in
        SIGNATURE_FORMATS.into_iter().flat_map(|format| ["index", "image"].map(|it| (format, it)))
    {
        let (repository, registry) =
            (format!("team/{format:?}-{signed}").to_lowercase(), &env.registry);
        let module = plugin(&repository);
        let image =
            registry.push_image(&format!("{repository}:image"), &[registry.blob(WASM, &module)]);
        registry.push_index(&format!("{repository}:index"), &[image]);
        let name = format!("{repository}:{signed}");
        [&theirs, &ours, &theirs].iter().for_each(|key| key.sign(registry, &name, format));
        registry.add_referrer(&name, format, BUNDLE, b"\xff broken");
        let answer =
            env.assert_pulled(&registry.oci(&format!("{repository}:index")), &module).await;

        // A signature on the index does not count for a URL that names the inner manifest, even
        // though the index is cached.
        let inner = registry.oci(&format!("{repository}@{}", answer.manifest.unwrap()));
        assert_eq!(env.fetch(&inner, never).await.is_ok(), signed == "image");
    }
}

#[tokio::test]
async fn a_registry_that_fails_to_show_signatures_is_unavailable() {
    let (mut env, key) = (TestEnv::new(), Key::ecdsa());
    env.trust(&[&key]);
    let busy = || Response::new(503, "").with("retry-after", "60");
    for (format, part, failure) in [
        (SignatureFormat::Legacy, ".sig", busy()),
        (SignatureFormat::Legacy, ".sig", Response::new(200, LOGIN_PAGE)),
        (SignatureFormat::Legacy, "/blobs/", busy()),
        (SignatureFormat::BundleByApi, "/referrers/", busy()),
        (SignatureFormat::BundleByTag, "/manifests/sha256:", busy()),
    ] {
        let name = format!("team/auth:v{}", fastrand::u64(..));
        let url = env.registry.push(&name, &plugin(&name));
        key.sign(&env.registry, &name, format);
        env.registry.tamper(part, move |_, _, _| failure.clone());
        env.assert_fails(&url, defaults, Code::Unavailable, &["looking for signatures"]).await;
    }
    let url = env.registry.push("team/auth:bundle", &plugin("bundle"));
    key.sign(&env.registry, "team/auth:bundle", SignatureFormat::BundleByTag);
    env.registry.tamper(".sig", |_, _, _| Response::new(403, ""));
    env.assert_pulled(&url, &plugin("bundle")).await;
    // Registries without the referrers API say so in many ways.
    for status in [400, 401, 403, 405, 503] {
        let name = format!("team/auth:v{status}");
        let url = env.registry.push(&name, &plugin(&name));
        key.sign(&env.registry, &name, SignatureFormat::BundleByTag);
        env.registry.tamper("/referrers/", move |_, _, _| {
            Response::new(status, "").with("retry-after", "60")
        });
        env.assert_pulled(&url, &plugin(&name)).await;
    }
}

#[tokio::test]
async fn a_mirror_serves_signatures_and_one_without_them_is_passed_over() {
    let (mut env, key, mirror) = (TestEnv::new(), Key::ecdsa(), Registry::start(Auth::None));
    env.options.registries.entry(mirror.host()).or_default().plain_http = true;
    env.configure_registry(|entry| entry.mirrors = vec![mirror.host().parse().unwrap()]);
    env.trust(&[&key]);
    mirror.push("team/auth:v1", &plugin("one"));
    key.sign(&mirror, "team/auth:v1", SignatureFormat::BundleByApi);
    env.assert_pulled(&env.registry.oci("team/auth:v1"), &plugin("one")).await;
    assert_eq!(env.take_request_count(), 0);

    let (url, second) = (env.registry.push("team/auth:v1", &plugin("one")), Key::ecdsa());
    second.sign(&env.registry, "team/auth:v1", SignatureFormat::Legacy);
    env.trust(&[&key, &second]);
    let image = [mirror.digest_of("team/auth:v1").parse().unwrap()];
    let sought = env.fetcher.fetch_signatures(&Request::new(url.parse().unwrap()), &image).await;
    assert_eq!(sought.unwrap().signers.len(), 2);

    mirror.push("team/auth:v2", &plugin("planted"));
    let url = env.registry.push("team/auth:v2", &plugin("two"));
    key.sign(&env.registry, "team/auth:v2", SignatureFormat::Legacy);
    env.assert_pulled(&url, &plugin("two")).await;
}

#[tokio::test]
async fn a_new_rule_covers_the_cache_and_looks_for_the_signatures_of_what_is_there() {
    let (mut env, key) = (TestEnv::new(), Key::ecdsa());
    let url = env.registry.push("team/auth:v1", &plugin("one"));
    let module = env.assert_pulled(&url, &plugin("one")).await.module.digest;
    env.fetcher.module(module).await.unwrap();
    env.fetcher.require(&[env.rule("cosign.pub", &[&key])]).unwrap();

    env.assert_untrusted(&url, &["there is no signature"]).await;
    for policy in [Policy::Never, Policy::IfNotPresent, Policy::Always] {
        env.assert_fails(&url, pinned(module, policy), Code::UntrustedModule, &[]).await;
    }
    assert_eq!(env.fetcher.module(module).await.unwrap_err().code(), Code::UntrustedModule);
    env.registry.tamper("/", |_, _, _| Response::new(503, "").with("retry-after", "60"));
    env.assert_fails(&url, always, Code::Unavailable, &[]).await;

    env.registry.stop_tampering();
    key.sign(&env.registry, "team/auth:v1", SignatureFormat::Legacy);
    env.registry.push("team/auth:v1", &plugin("two"));
    key.sign(&env.registry, "team/auth:v1", SignatureFormat::Legacy);
    env.trust(&[&key]);
    env.assert_outcome(&url, defaults, Revalidated, &plugin("one")).await;
    env.fetcher.module(module).await.unwrap();

    env.registry.push("team/auth:v1", &plugin("unsigned"));
    env.assert_fails(&url, always, Code::UntrustedModule, &["no signature"]).await;
    env.assert_outcome(&url, defaults, Hit, &plugin("one")).await;
}

#[tokio::test]
async fn a_changed_key_file_is_reloaded_and_an_invalid_one_trusts_nothing() {
    let (mut env, old, new) = (TestEnv::new(), Key::ecdsa(), Key::ed25519());
    env.trust(&[&old]);
    let url = env.registry.push("team/auth:v1", &plugin("one"));
    [&old, &new]
        .iter()
        .for_each(|key| key.sign(&env.registry, "team/auth:v1", SignatureFormat::BundleByTag));
    let first = env.assert_pulled(&url, &plugin("one")).await;
    let rewrite = |contents: String| {
        let generation = env.fetcher.signature_generation();
        env.write("cosign.pub", contents);
        larder_testkit::eventually("a reload", || {
            (env.fetcher.signature_generation() > generation).then_some(())
        });
    };

    rewrite(format!("\u{feff}  {}", new.pem().replace('\n', " \r\n  ")));
    assert_ne!(
        env.assert_outcome(&url, never, Hit, &plugin("one")).await.signature_check,
        first.signature_check
    );
    env.fetcher.module(first.module.digest).await.unwrap();
    for (contents, words) in [(Key::ecdsa().pem(), "another key"), (String::new(), "holds no PEM")]
    {
        rewrite(contents);
        env.assert_fails(&url, never, Code::UntrustedModule, &[words]).await;
        assert!(env.fetcher.module(first.module.digest).await.is_err());
    }
    rewrite(old.pem());
    env.assert_outcome(&url, never, Hit, &plugin("one")).await;

    let mut rule = env.rule("private.key", &[]);
    rule.keys = vec![env.write("private.key", "-----BEGIN ENCRYPTED SIGSTORE PRIVATE KEY-----")];
    assert!(env.fetcher.require(&[rule]).unwrap_err().to_string().contains("a private key"));
    env.assert_outcome(&url, never, Hit, &plugin("one")).await;
}

#[tokio::test]
async fn every_matching_rule_must_hold_unless_it_only_warns() {
    let (mut env, builder, reviewer) = (TestEnv::new(), Key::ecdsa(), Key::ecdsa());
    env.rules = vec![env.rule("builder.pub", &[&builder]), env.rule("reviewer.pub", &[&reviewer])];
    env.restart();
    let url = env.registry.push("team/auth:v1", &plugin("one"));
    builder.sign(&env.registry, "team/auth:v1", SignatureFormat::Legacy);
    env.assert_untrusted(&url, &["another key"]).await;
    env.assert_pulled(&env.registry.push("other/auth:v1", &plugin("free")), &plugin("free")).await;

    env.rules[1].only_warns = true;
    env.restart();
    let signature_check = env.assert_pulled(&url, &plugin("one")).await.signature_check;
    assert_eq!(
        (signature_check.signers.len(), signature_check.warning.unwrap().code()),
        (1, Code::UntrustedModule)
    );
    env.take_request_count();
    assert!(
        env.assert_outcome(&url, defaults, Hit, &plugin("one"))
            .await
            .signature_check
            .warning
            .is_some()
    );
    assert_eq!(env.take_request_count(), 0);
    reviewer.sign(&env.registry, "team/auth:v1", SignatureFormat::Legacy);
    let signature_check =
        env.assert_outcome(&url, always, Revalidated, &plugin("one")).await.signature_check;
    assert_eq!((signature_check.signers.len(), signature_check.warning), (2, None));
}

#[test]
fn a_rule_covers_every_spelling_of_a_url() {
    let (env, key) = (TestEnv::new(), Key::ecdsa());
    let is_covered = |pattern: &str, url: &str| {
        let mut rule = env.rule("cosign.pub", &[&key]);
        rule.pattern = pattern.parse().unwrap();
        env.fetcher.require(&[rule]).unwrap();
        env.fetcher.verify_signatures(&url.parse().unwrap(), &[]).is_err()
    };
    let blob = format!("https://registry.example/v2/team/auth/blobs/{}", digest(""));
    for url in [
        "registry.example/team/auth",
        "OCI://Registry.Example.:443/team/auth:v1",
        "registry.example:0443/team/auth",
        "registry.example:80/team/auth",
        "https://user:secret@registry.example/team/auth?query",
        "http://registry.example:443/%74eam/AUTH",
        "https://registry.example//team;x/./auth/",
        "https://registry.example/team%2Fauth",
        "https://registry.example/team%5Cauth",
        "https://registry.example/other/..%2Fteam/auth",
        &blob,
    ] {
        for pattern in ["registry.example/team/*", "oci://Registry.Example:443/Team/auth", "*"] {
            assert!(is_covered(pattern, url), "{pattern} {url}");
        }
    }
    for url in [
        "auth",
        "index.docker.io/library/auth",
        "registry-1.docker.io:443/library/auth",
        "registry.hub.docker.com/library/auth",
    ] {
        assert!(
            ["docker.io/library/*", "docker.io/auth"].iter().all(|it| is_covered(it, url)),
            "{url}"
        );
    }
    assert!(is_covered("team/*", "team/auth") && is_covered("/opt/*", "file:////opt//a.wasm"));
    for url in ["registry.example/teams/auth", "registry.example:5000/team/auth", "file:///team/a"]
    {
        assert!(!is_covered("registry.example/team/*", url), "{url}");
    }
}

#[tokio::test]
async fn a_source_that_cannot_carry_signatures_is_refused_with_no_request() {
    let (mut env, key) = (TestEnv::new(), Key::ecdsa());
    let file = format!("file://{}", env.write("plugin.wasm", plugin("one")).display());
    env.assert_pulled(&file, &plugin("one")).await;
    env.trust(&[&key]);
    env.rules[0].pattern = "*".parse().unwrap();
    env.restart();
    for url in [file, env.registry.url("/team/plugin.wasm")] {
        env.assert_untrusted(&url, &["cannot carry signatures"]).await;
    }
    assert_eq!(env.take_request_count(), 0);
}
