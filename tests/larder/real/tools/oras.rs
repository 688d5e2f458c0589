//! Pulls artifacts that oras has pushed to a real registry.

use larder_testkit::{docker_config, eventually, wasm::plugin};

use super::*;

#[test]
#[ignore = "needs Distribution and oras: run scripts/test"]
fn artifacts_are_pulled_however_oras_pushed_them() {
    let ((home, registry), module) = (logged_in(Protection::Password), plugin("v1"));
    fs::create_dir(registry.file("dist")).unwrap();
    let files = [
        ("a.wasm", &module[..]),
        ("dist/plugin.wasm", &module),
        ("README.md", b"# Hello"),
        ("empty.json", b"{}"),
    ];
    for (tag, arguments) in [
        ("typed", "a.wasm:application/wasm"),
        ("untyped", "a.wasm"),
        ("readme-last", "a.wasm README.md"),
        ("folder", "README.md dist"),
        (
            "solo",
            "--config empty.json:application/vnd.module.wasm.config.v1+json README.md:text/markdown a.wasm:application/vnd.module.wasm.content.layer.v1+wasm",
        ),
    ] {
        let url = format!("{}/team/auth:{tag}", registry.host);
        registry.client(&format!("oras push --plain-http {url} {arguments}"), &files);
        let digest = registry.client(&format!("oras resolve --plain-http {url}"), &[]);
        assert_eq!(assert_pulls(&home, &url, &module)["manifestDigest"], digest);
        assert_pulls(&home, &format!("{}/team/auth@{digest}", registry.host), &module);
    }
    for (tag, status) in [("solo", 0), ("typed", 1)] {
        home.write(
            "plugin.yaml",
            format!("kind: WasmPlugin\nspec:\n  url: {}/team/auth:{tag}\n", registry.host),
        );
        home.run("warm --config larder.yaml -f plugin.yaml").exits(status);
    }
    let docs = format!("{}/team/docs:v1", registry.host);
    registry.client(&format!("oras push --plain-http {docs} README.md"), &[]);
    home.run(&format!("warm --config larder.yaml {docs}")).exits(1).stderr_contains(&[
        "no_module",
        "README.md",
        "application/vnd.unknown.artifact.v1",
    ]);
}

#[test]
#[ignore = "needs Distribution and oras: run scripts/test"]
fn tokens_over_tls_stay_within_the_request_budget_and_follow_the_login() {
    let (home, registry) = logged_in(Protection::TokensOverTls);
    let [v1, v2] = ["v1", "v2"].map(|tag| {
        let url = format!("{}/team/auth:{tag}", registry.host);
        registry.client(
            &format!("oras push --plain-http=false {url} a.wasm:application/wasm"),
            &[("a.wasm", &plugin(tag))],
        );
        url
    });
    let sidecar = home.serve("--config larder.yaml");
    // The token service's one request is not in the registry's log.
    for (url, policy, outcome, total) in [
        (&v1, "", "pulled", 3),
        (&v2, "", "pulled", 5),
        (&v1, "", "hit", 5),
        (&v1, "Always", "revalidated", 6),
    ] {
        assert_eq!(text(&sidecar.lookup(url, &[("policy", policy)]), "outcome"), outcome);
        assert_eq!(
            eventually("the log catches up", || Some(registry.requests_from_larder())
                .filter(|seen| *seen >= total)),
            total
        );
    }
    assert_eq!(sidecar.lookup(&format!("{v1}0"), &[])["code"], "not_found");
    assert_eq!(sidecar.lookup(&v1, &[("sha256", &"0".repeat(64))])["code"], "checksum_mismatch");
    home.write(".docker/config.json", docker_config(&registry.host, "expired"));
    assert_eq!(sidecar.lookup(&v1, &[("policy", "Always")])["code"], "access_denied");
    home.run(&format!("warm --cache-dir other {v1}")).exits(1).stderr_contains(&["caFile"]);
    home.run(&format!("warm --cache-dir other --plain-http {} {v1}", registry.host))
        .exits(1)
        .stderr_contains(&["speaks TLS"]);
}

#[test]
#[ignore = "needs Distribution and oras: run scripts/test"]
fn a_pull_through_cache_is_asked_first_and_its_outage_falls_back() {
    let (home, origin) = logged_in(Protection::None);
    let mirror = Distribution::mirror_of(&origin);
    let url = format!("{}/team/auth:v1", origin.host);
    origin.client(&format!("oras push --plain-http {url} a.wasm"), &[("a.wasm", &plugin("v1"))]);
    let (host, mirror_host) = (&origin.host, &mirror.host);
    let entries = format!(
        "'{host}': {{plainHttp: true, mirrors: ['{mirror_host}']}}, '{mirror_host}': {{plainHttp: true}}"
    );
    home.write("larder.yaml", format!("registries: {{{entries}}}"));

    assert_pulls(&home, &url, &plugin("v1"));
    eventually("the mirror logs the pull", || (mirror.requests_from_larder() == 2).then_some(()));
    assert_eq!(origin.requests_from_larder(), 0);
    drop(mirror);
    assert_pulls(&home, &url, &plugin("v1"));
}
