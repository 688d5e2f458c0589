//! `export`, `import` and `seedDirs`.

use larder_testkit::{files, sha256, wasm::plugin};

use crate::{
    plugins::{auth, await_state, declare},
    *,
};

#[test]
fn declared_plugins_and_their_fallbacks_travel_and_seed_a_new_pod() {
    let (home, registry) = Home::with_registry(Auth::None);
    let [url, spare] =
        ["latest", "v0"].map(|tag| registry.push(&format!("auth:{tag}"), &plugin(tag)));
    declare(&home, &[auth(&url, &format!("fallback: {{url: '{spare}'}}"))], "seedDirs: [seed]");
    let exported = home.run("export -c larder.yaml -o plugins.tar --json").exits(0);
    assert_eq!(exported.column("tag"), ["latest", "v0"]);
    drop(registry);

    let imported = home.run("import plugins.tar --cache-dir seed --pin --offline --json").exits(0);
    assert_eq!(imported.column("manifestDigest"), exported.column("manifestDigest"));
    assert_eq!(home.run("list --cache-dir seed --json").column("pinned"), [true, true]);
    assert!(
        home.run("import plugins.tar --cache-dir seed").exits(0).stdout.starts_with("unchanged")
    );
    let pin = format!("import plugins.tar --name {spare} --sha256 {}", sha256(plugin("latest")));
    home.run(&pin).exits(1).complains(&["checksum_mismatch"]);

    fs::remove_dir_all(home.cache()).unwrap();
    home.run(&format!("check -c larder.yaml --offline {spare}")).exits(0);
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
        .complains(&["absent:v1: not_found", "was not written"]);
    assert_eq!((fs::read(&old).unwrap(), files(&home.path("out"))), (b"old".to_vec(), vec![old]));
    home.run("export -o out -f list").exits(2);
    home.run("export -o x.tar").exits(2).complains(&["give a URL"]);
    home.run("import absent.tar").exits(1).complains(&["absent.tar: not_found"]);
}
