//! Runs the example plugin in real Envoy, loaded by its path and by its URL on the sidecar.

use larder_testkit::real::Envoy;

use super::*;

#[track_caller]
fn assert_runs_by_path_and_by_href(sidecar: &Sidecar, answer: &Value) {
    let by_path = include_str!("../../../../examples/envoy-path.yaml")
        .replace("MODULE_PATH", text(answer, "path"));
    let by_href = include_str!("../../../../examples/envoy-href.yaml")
        .replace("MODULE_SHA256", text(answer, "sha256"))
        .replace("7870", sidecar.address.rsplit(':').next().unwrap());
    assert!(by_href.contains(text(answer, "href")));
    for config in [by_path, by_href] {
        let reply = Envoy::start(&config).get("/");
        assert_eq!((reply.status, reply.header("x-plugin")), (200, Some("hello from Rust")));
    }
}

#[test]
#[ignore = "needs Distribution, oras, Envoy and the example plugin: run scripts/test"]
fn a_rust_plugin_runs_in_envoy_through_a_bad_release_an_outage_and_a_restart() {
    let plugin =
        fs::read(std::env::var_os("EXAMPLE_PLUGIN").expect("the path of the built plugin"))
            .unwrap();
    let (home, registry) = logged_in(Protection::Password);
    let url = format!("{}/team/hello:v1", registry.host);
    let push = |bytes| {
        registry.client(
            &format!("oras push --plain-http {url} plugin.wasm:application/wasm"),
            &[("plugin.wasm", bytes)],
        )
    };
    push(&plugin);

    let sidecar = home.serve("--config larder.yaml");
    let answer = sidecar.lookup(&url, &[]);
    assert_eq!(answer["outcome"], "pulled");
    assert_runs_by_path_and_by_href(&sidecar, &answer);

    push(&plugin[..plugin.len() / 2]);
    assert_eq!(sidecar.lookup(&url, &[("policy", "Always")])["code"], "invalid_module");

    drop(registry);
    sidecar.stop();
    let sidecar = home.serve("--config larder.yaml");
    assert_runs_by_path_and_by_href(&sidecar, &answer);
    for (policy, outcome) in [("IfNotPresent", "hit"), ("Always", "stale")] {
        let again = sidecar.lookup(&url, &[("policy", policy)]);
        assert_eq!(
            (text(&again, "outcome"), &again["path"], &again["href"]),
            (outcome, &answer["path"], &answer["href"])
        );
    }
}

#[test]
#[ignore = "needs the example plugin: run scripts/test"]
fn the_example_plugin_passes_its_tests_and_a_plugin_that_does_nothing_fails_them() {
    let home = Home::new("");
    let plugin = std::env::var_os("EXAMPLE_PLUGIN").expect("the path of the built plugin");
    home.write("plugin.wasm", fs::read(plugin).unwrap());
    home.write("idle.wasm", larder_testkit::cases::complete(""));
    home.write("tests.yaml", read("examples/plugin/tests.yaml"));
    for (module, status, count) in
        [("plugin.wasm", 0, "4 passed, 0 failed"), ("idle.wasm", 1, "1 passed, 3 failed")]
    {
        let ran = home.run(&format!("check --strict --tests tests.yaml {module}")).exits(status);
        assert!(ran.stdout.contains(count), "{ran:?}");
    }
}
