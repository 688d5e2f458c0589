//! Tests `export`, `import` and `seedDirs`.

use larder_testkit::{files, sha256, wasm::plugin};

use crate::{
    plugins::{auth, await_state, broken, declare, post},
    *,
};

#[test]
fn declared_plugins_and_their_fallbacks_are_exported_and_seed_a_new_pod() {
    let (home, registry) = Home::with_registry(Auth::None);
    let [url, fallback] =
        ["latest", "v0"].map(|tag| registry.push(&format!("auth:{tag}"), &plugin(tag)));
    declare(&home, &[auth(&url, &format!("fallback: {{url: '{fallback}'}}"))], "seedDirs: [seed]");
    let exported = home.run("export -c larder.yaml -o plugins.tar --json").exits(0);
    assert_eq!(exported.column("tag"), ["latest", "v0"]);
    drop(registry);

    let imported = home.run("import plugins.tar --cache-dir seed --pin --offline --json").exits(0);
    assert_eq!(imported.column("manifestDigest"), exported.column("manifestDigest"));
    assert_eq!(home.run("list --cache-dir seed --json").column("pinned"), [true, true]);
    assert!(
        home.run("import plugins.tar --cache-dir seed").exits(0).stdout.starts_with("unchanged")
    );
    let pin = format!("import plugins.tar --name {fallback} --sha256 {}", sha256(plugin("latest")));
    home.run(&pin).exits(1).stderr_contains(&["checksum_mismatch"]);

    fs::remove_dir_all(home.cache()).unwrap();
    home.run(&format!("check -c larder.yaml --offline {fallback}")).exits(0);
    let status =
        await_state(&home.serve("-c larder.yaml"), "auth", "ready", Some(&plugin("latest")));
    assert!(text(&status, "path").starts_with(home.cache().to_str().unwrap()));
}

#[test]
fn an_export_that_fails_leaves_the_old_file() {
    let (home, registry) = Home::with_registry(Auth::None);
    let old = home.write("out/plugins.tar", "old");
    home.write(
        "list",
        format!("{}\n{}", registry.push("auth:v1", &plugin("one")), registry.oci("absent:v1")),
    );
    home.run("export -o out/plugins.tar -f list")
        .exits(1)
        .stderr_contains(&["absent:v1: not_found", "was not written"]);
    assert_eq!((fs::read(&old).unwrap(), files(&home.path("out"))), (b"old".to_vec(), vec![old]));
    home.run("export -o out -f list").exits(2);
    home.run("export -o x.tar").exits(2).stderr_contains(&["give a URL"]);
    home.run("import absent.tar").exits(1).stderr_contains(&["absent.tar: not_found"]);
}

#[test]
fn a_degraded_plugin_exports_what_it_runs_and_a_pinned_fallback_does_not_take_its_tag() {
    let (home, registry) = Home::with_registry(Auth::None);
    let url = registry.push("auth:v1", &plugin("spare"));
    home.run(&format!("warm {url}")).exits(0);
    let plugins =
        [auth(&url, &format!("fallback: {{url: '{url}', sha256: {}}}", sha256(plugin("spare"))))];
    declare(&home, &plugins, "");
    let sidecar = home.serve("-c larder.yaml");
    for release in [plugin("good"), broken()] {
        registry.push("auth:v1", &release);
        post(&sidecar, "refresh");
    }
    home.run("export -c larder.yaml -o out.tar")
        .exits(0)
        .stderr_contains(&["exports what it runs"]);
    home.run("import out.tar --cache-dir inside").exits(0);
    for (pin, label) in
        [(String::new(), "good"), (format!("--sha256 {}", sha256(plugin("spare"))), "spare")]
    {
        let hit = home.run(&format!("warm --cache-dir inside --offline --json {url} {pin}"));
        assert_eq!(hit.column("sha256"), [sha256(plugin(label))]);
    }
}

#[test]
fn a_declared_version_that_was_refused_is_not_exported() {
    let (home, registry) = Home::with_registry(Auth::None);
    let good = registry.push("auth:v1", &plugin("good"));
    for url in [&good, &registry.push("auth:v2", &broken())] {
        declare(&home, &[auth(url, "")], "");
        home.run("warm -c larder.yaml --allow-degraded").exits(0);
    }
    home.run("export -c larder.yaml -o out.tar").exits(1).stderr_contains(&[
        "auth is degraded",
        &good,
        "was not written",
    ]);
}
