//! Parsing and normalising URLs, and matching them against patterns.

use larder_fetcher::Source;
use larder_testkit::{digest, registry::WASM, sha256, wasm::plugin};
use oci_client::{
    client::{ClientConfig, ClientProtocol},
    secrets::RegistryAuth,
};

use crate::*;

fn source(text: &str) -> Source {
    text.parse().unwrap_or_else(|error| panic!("{text}: {error}"))
}

#[test]
fn spellings_are_normalised() {
    let (lower, upper) = (sha256("x"), sha256("x").to_uppercase());
    for (text, normal) in [
        ("auth", "oci://docker.io/library/auth:latest"),
        ("team/auth:v1", "oci://docker.io/team/auth:v1"),
        ("index.docker.io/auth:v1", "oci://docker.io/library/auth:v1"),
        ("oci://registry-1.docker.io/team/auth", "oci://docker.io/team/auth:latest"),
        (" OCI://Registry.Example:443/a/b:V1\r\n", "oci://registry.example:443/a/b:V1"),
        ("localhost/auth", "oci://localhost/auth:latest"),
        ("[::1]:5000/auth", "oci://[::1]:5000/auth:latest"),
        (
            &format!("r.example/a:v1@sha256:{upper}"),
            &format!("oci://r.example/a:v1@sha256:{lower}"),
        ),
        ("HTTPS://Files.Example:443/a/../B.wasm#top", "https://files.example/B.wasm"),
        (
            "https://ci:hunter2@files.example/a?sig=hunter2",
            "https://REDACTED@files.example/a?REDACTED",
        ),
        ("https://hunter2@files.example/a", "https://REDACTED@files.example/a"),
        ("file:///plugins/my plugin.wasm", "file:///plugins/my%20plugin.wasm"),
    ] {
        assert_eq!(source(text).to_string(), normal);
        assert!(!format!("{:?}", Request::new(source(text))).contains("hunter2"));
    }
}

/// These strings are hashed into file names, so a change would orphan every cache.
#[test]
fn cache_keys_are_stable() {
    let by_digest = format!("oci://r.example/a@{}", digest("x"));
    for (text, identity) in [
        ("auth", "oci://docker.io/library/auth:latest"),
        (&format!("r.example/a:ignored@{}", digest("x")), &by_digest),
        ("https://ci:hunter2@files.example/a?v=1", "https://ci@files.example/a?v=1"),
        ("file:///a b.wasm", "file:///a%20b.wasm"),
    ] {
        assert_eq!(source(text).name().key().hex(), sha256(identity), "{text}");
    }
}

#[test]
fn mistakes_are_named_without_repeating_a_secret() {
    for (text, words) in [
        ("", "repository"),
        ("r.example/Team/auth", "lower-case"),
        ("r.example/a/../b", "repository"),
        ("r.example/a:v1?sig=hunter2", "tag"),
        ("r.example/a@sha256:abc", "64 hex"),
        ("r.example:99999/a", "host[:port]"),
        ("oci://ci:hunter2@r.example/a", "docker config"),
        ("https://ci:hunter2/x@files.example/a", "port"),
        ("https://ci:hunter2?x@files.example/a", "port"),
        ("https://ci:/hunter2@files.example/a", "percent-encode"),
        ("https://ci:\\hunter2@files.example/a", "percent-encode"),
        ("ci:hunter2://x@r.example/a", "scheme"),
        ("https://ci:a@hunter2#@files.example/a", "percent-encode"),
        ("ftp://ci:hunter2@files.example/a", "scheme"),
        ("https://files.example/a\nb", "control"),
        ("./plugin.wasm", "file:///"),
        ("target/plugin.wasm", "file:///"),
        ("file://plugin.wasm", "file:///"),
        (&"a".repeat(9000), "longer"),
    ] {
        let error = text.parse::<Source>().unwrap_err();
        let message = error.to_string();
        assert!(
            error.code() == Code::InvalidRequest && message.contains(words),
            "{text}: {message}"
        );
        assert!(
            !message.contains("hunter2") && !message.contains('\n') && message.len() < 500,
            "{message}"
        );
    }
}

#[tokio::test]
async fn an_independent_client_sees_the_same_image_in_the_embedded_registry() {
    let env = TestEnv::with(Registry::start(Auth::Bearer), |_| {});
    let url = env.registry.push("team/auth:v1", &plugin("v1"));
    let answer = env.assert_pulled(&url, &plugin("v1")).await;

    let _ = rustls::crypto::aws_lc_rs::default_provider().install_default();
    let client = oci_client::Client::new(ClientConfig {
        protocol: ClientProtocol::Http,
        ..Default::default()
    });
    let login = RegistryAuth::Basic(larder_testkit::USER.into(), PASSWORD.into());
    let (manifest, digest) =
        client.pull_image_manifest(&url["oci://".len()..].parse().unwrap(), &login).await.unwrap();
    assert_eq!(digest, answer.manifest.unwrap().to_string());
    assert_eq!(
        (manifest.layers[0].media_type.as_str(), &manifest.layers[0].digest),
        (WASM, &answer.module.digest.to_string())
    );
}

#[test]
fn patterns_match_the_normalised_host_and_path() {
    for (pattern, url, expected) in [
        ("*", "file:///a", true),
        ("r.example/team/*", "r.example/team/deep/auth:v1", true),
        (" oci://R.Example/team/auth ", "r.example.:443/team/auth:v1", true),
        ("index.docker.io/library/*", "auth", true),
        ("*.example:5000/*", "r.example:5000/a", true),
        (
            "https://files.example/my plugins/*",
            "https://ci:x@FILES.example:443/my%20plugins/a.wasm?v=1",
            true,
        ),
        ("file:///plugins/*", "file:///plugins/a.wasm", true),
        ("*.example/*", "r.example/team/auth", true),
        ("r.example*", "r.example:5000/team/auth", true),
        ("*.example/*", "evil.test/a.example/b", false),
        ("*.example*", "https://evil.test/a.example/b", false),
        ("r.example/team/*", "r.example/teammate/auth", false),
        ("r.example/team/*", "r.example:5000/team/auth", false),
        ("r.example/team/auth", "r.example/team/auth2", false),
        ("r.example/*", "r.example.evil/a", false),
        ("r.example/*", "https://r.example@evil.example/a", false),
        ("r.example/team/*", "https://r.example/team/../other", false),
        ("r.example/team/*", "https://r.example/team/..%2Fother", false),
        ("r.example/team/*", "https://r.example/other?/team/", false),
    ] {
        assert_eq!(
            pattern.parse::<larder_fetcher::Pattern>().unwrap().matches(&source(url)),
            expected,
            "{pattern} on {url}"
        );
    }
}

#[tokio::test]
async fn a_source_that_is_not_allowed_is_refused_even_if_it_is_cached() {
    let mut env = TestEnv::new();
    let url = env.registry.push("other/auth:v1", &plugin("v1"));
    env.assert_pulled(&url, &plugin("v1")).await;
    env.options.allow_sources = vec![format!("{}/team/*", env.registry.host()).parse().unwrap()];
    env.restart();
    env.take_request_count();
    env.assert_fails(&url, defaults, Code::ForbiddenSource, &["allowSources"]).await;
    assert_eq!(env.take_request_count(), 0);
}
