//! What the gate serves as releases come and go.

use larder_testkit::{signing::Key, wasm::padded};

use super::*;

fn image_digest(sidecar: &Sidecar) -> String {
    digest(client::get(sidecar.gate(), "/v2/auth/manifests/current").body)
}

#[test]
fn the_image_is_the_same_for_any_packaging_on_any_replica_and_after_a_restart() {
    let module = padded("one", 700_000);
    let (home, registry, first) = serving(&module, "");
    let image = image_digest(&first);
    assert_eq!(first.get("/v1/plugins/auth").json()["gateDigest"], image);
    assert!(current(&first) == Some(module.clone()));
    assert!(client::get(first.gate(), "/modules/auth.wasm").body == module);
    let range = [("range", "bytes=262000-525000")];
    let part = client::send(first.gate(), "GET", "/modules/auth.wasm", &range).unwrap();
    assert!(part.status == 206 && part.body == module[262_000..=525_000]);
    assert_eq!(client::get(first.gate(), "/v2/auth/tags/list").json()["tags"][0], "current");

    let other = Home::new(&registry.host());
    let url = registry.push_for_istio("packed:v1", &module);
    declare(&other, &[format!("name: Auth, url: '{url}'")], OPEN_GATE);
    assert_eq!(image_digest(&other.serve("-c larder.yaml")), image);

    drop((first, registry));
    let restarted = home.serve("-c larder.yaml");
    assert!(pull(restarted.gate(), "auth", &image, &[]).ok() == Some(module));

    let url = format!("oci://{}/auth:current", restarted.gate());
    let resource = format!("kind: WasmPlugin\nspec: {{url: '{url}', sha256: '{}'}}", &image[7..]);
    other.write("plugin.yaml", resource);
    other.run(&format!("check -f plugin.yaml --plain-http {}", restarted.gate())).exits(0);
}

#[test]
fn a_pull_that_straddles_a_release_completes_unless_that_version_is_denied() {
    let (home, registry, sidecar) = serving(&plugin("one"), "keepVersions: 1");
    let (gate, old) = (sidecar.gate(), image_digest(&sidecar));
    let blob_status =
        |module: &[u8]| client::get(gate, &format!("/v2/auth/blobs/{}", digest(module))).status;

    registry.push("auth:stable", &broken());
    assert_eq!(post(&sidecar, "refresh")["state"], "degraded");
    assert_eq!((current(&sidecar), blob_status(&broken())), (Some(plugin("one")), 404));

    let url = registry.push("auth:stable", &plugin("two"));
    post(&sidecar, "refresh");
    assert_eq!(current(&sidecar), Some(plugin("two")));
    assert_eq!(pull(gate, "auth", &old, &[]).ok(), Some(plugin("one")));
    let new = image_digest(&sidecar);

    post(&sidecar, &format!("rollback?to={}", &old[7..19]));
    assert_eq!((current(&sidecar), blob_status(&plugin("two"))), (Some(plugin("one")), 200));
    post(&sidecar, "promote");

    // The digest that Istio logs will do.
    declare(&home, &[auth(&url, "")], &format!("{OPEN_GATE}\ndenyDigests: ['{new}']"));
    await_state(&sidecar, "auth", "degraded", Some(&plugin("one")));
    assert_eq!((current(&sidecar), blob_status(&plugin("two"))), (Some(plugin("one")), 404));
    assert!(
        error_of(&pull(gate, "auth", &new, &[]).unwrap_err()).starts_with("404 MANIFEST_UNKNOWN")
    );
}

#[test]
fn once_the_last_version_is_denied_a_pull_waits_for_its_replacement() {
    let (home, registry, sidecar) = serving(&plugin("one"), "");
    let url = registry.push("auth:stable", &plugin("two"));
    let download = registry.hold_downloads();
    let denied = format!("{OPEN_GATE}\ndenyDigests: ['{}']", sha256(plugin("one")));
    declare(&home, &[auth(&url, "")], &denied);
    plugins::await_status(&sidecar, "auth", |status| status["code"] == "untrusted_module");
    let answers = client::send_concurrently(sidecar.gate(), "GET", "/modules/auth.wasm", 1);
    assert!(answers.recv_timeout(std::time::Duration::from_millis(200)).is_err());
    download.open();
    assert_eq!(answers.recv().unwrap().body, plugin("two"));
}

#[test]
fn a_new_signature_rule_takes_out_the_versions_that_do_not_satisfy_it() {
    let (home, registry, sidecar) = serving(&plugin("one"), "");
    let image = image_digest(&sidecar);
    home.write("cosign.pub", Key::ecdsa().pem());
    let rule = format!("{OPEN_GATE}\nsignatures: [{{match: '*', keys: [cosign.pub]}}]");
    declare(&home, &[auth(&registry.oci("auth:stable"), "")], &rule);
    plugins::await_status(&sidecar, "auth", |status| status["code"] == "untrusted_module");
    let refusal = error_of(&pull(sidecar.gate(), "auth", "current", &[]).unwrap_err());
    assert!(refusal.contains("lacks a required signature"), "{refusal}");
    assert!(pull(sidecar.gate(), "auth", &image, &[]).is_err());
}

#[test]
fn with_nothing_good_the_error_says_why_and_repeats_nothing_of_the_plugin() {
    let (home, registry) = Home::with_registry(Auth::None);
    let noisy = registry.push("private/noisy:v1", &larder_testkit::wasm::echoing('a'));
    let plugins = [
        format!("name: bad, url: '{noisy}', pluginConfig: '!a b c d'"),
        format!("name: missing, url: '{}'", registry.oci("private/missing:v1")),
        format!("name: down, url: '{}'", registry.oci("private/down:v1")),
    ];
    registry.tamper("/down/", |_, _, _| Response::new(400, ""));
    declare(&home, &plugins, OPEN_GATE);
    let sidecar = home.serve("-c larder.yaml");
    for (name, start, why) in [
        ("bad", "404 MANIFEST_UNKNOWN", "did not pass the checks"),
        ("missing", "404 MANIFEST_UNKNOWN", "no such release"),
        ("down", "503 UNAVAILABLE", "cannot be reached"),
        ("other", "404 NAME_UNKNOWN", "is declared"),
    ] {
        let error = error_of(&pull(sidecar.gate(), name, "current", &[]).unwrap_err());
        assert!(error.starts_with(start) && error.contains(why), "{error}");
        assert!(["private", "127.0.0.1", "!a"].iter().all(|it| !error.contains(it)), "{error}");
    }
}

#[test]
fn a_pull_waits_for_the_first_release() {
    let (home, registry) = Home::with_registry(Auth::None);
    declare(&home, &[auth(&registry.push("auth:v1", &plugin("one")), "")], OPEN_GATE);
    let download = registry.hold_downloads();
    let sidecar = home.serve("-c larder.yaml");
    let answers = client::send_concurrently(sidecar.gate(), "GET", "/modules/auth.wasm", 1);
    registry.await_request("/blobs/");
    assert!(answers.recv_timeout(std::time::Duration::from_millis(200)).is_err());
    download.open();
    assert_eq!(answers.recv().unwrap().body, plugin("one"));
}

#[test]
fn a_cold_fleet_costs_one_download_and_outlasts_the_gate() {
    let (_gate_home, registry, gate) = serving(&plugin("one"), "");
    let url = format!("oci://{}/auth:current", gate.gate());
    let start = |home: &Home| {
        plugins::declare(home, &[auth(&url, "refreshInterval: 1h")], "");
        home.serve("-c larder.yaml")
    };
    let homes = [(); 3].map(|()| Home::new(gate.gate()));
    let fleet = homes.each_ref().map(start);
    fleet.iter().for_each(|it| _ = await_state(it, "auth", "ready", Some(&plugin("one"))));
    assert_eq!((registry.count("/manifests/"), registry.count("/blobs/")), (1, 1));

    registry.push("auth:stable", &plugin("two"));
    post(&gate, "refresh");
    assert_eq!(post(&fleet[0], "refresh")["sha256"], sha256(plugin("two")));
    post(&gate, "rollback");
    assert_eq!(post(&fleet[0], "refresh")["sha256"], sha256(plugin("one")));

    drop(gate);
    let status = post(&fleet[1], "refresh");
    assert!(status["state"] == "ready" && status["warning"].is_string(), "{status}");
    drop(fleet);
    await_state(&start(&homes[2]), "auth", "ready", Some(&plugin("one")));
}
