//! Tests `pluginConfigFrom`, through the status and the files that are written for Envoy.

use std::os::unix::fs::PermissionsExt;

pub(crate) use larder_testkit::wasm::echoing;
use larder_testkit::{files, secrets::mount};

use super::*;

pub(crate) const FROM_SECRET: &str = "pluginConfigFrom: [{secret: keys, key: hmac}]";
const MOUNTED: &str = "credentials: {secretsDir: secrets}";

pub(crate) fn mount_key(home: &Home, value: &str) {
    mount(&home.path("secrets/keys"), &[("hmac", value.into())]);
}

#[track_caller]
pub(crate) fn await_configuration(home: &Home, expected: &str) {
    eventually(&format!("the filter has {expected}"), || {
        (filter(home, "auth")["config"]["configuration"]["value"] == expected).then_some(())
    });
}

#[test]
fn values_are_merged_into_a_private_file_and_followed() {
    let (home, registry) = Home::with_registry(Auth::None);
    let url = registry.push("auth:v1", &plugin("1"));
    mount_key(&home, "first");
    home.write("rules.conf", "\u{feff}deny all\r\n");
    home.write("base.json", r#"{"issuer": "later", "signing": {"bits": 256}}"#);
    let keys = "pluginConfig: {issuer: earlier, ttl: 60}, pluginConfigFrom: [\
        {secret: keys, key: hmac, targetPath: signing.key}, {file: rules.conf, targetPath: rules}, \
        {file: base.json}]";
    declare(&home, &[auth(&url, keys)], MOUNTED);
    let _sidecar = home.serve("-c larder.yaml");
    let merged =
        r#"{"issuer":"later","rules":"deny all\n","signing":{"bits":256,"key":"first"},"ttl":60}"#;
    await_configuration(&home, merged);
    assert_eq!(fs::metadata(home.path("envoy/auth.json")).unwrap().permissions().mode() & 0o077, 0);

    home.write("rules.conf", "allow all\n");
    mount_key(&home, "second");
    let merged = merged.replace("deny", "allow").replace("first", "second");
    await_configuration(&home, &merged);

    // Envoy starts a new VM only for other code, and must do so when the same values move.
    let code = || filter(&home, "auth")["config"]["vm_config"]["code"].clone();
    let before = code();
    declare(&home, &[auth(&url, &keys.replace("Path: rules", "Path: rulez"))], MOUNTED);
    await_configuration(&home, &merged.replace("rules", "rulez"));
    assert_ne!(code(), before);
}

#[test]
fn a_missing_or_bad_value_keeps_what_runs_and_no_value_is_saved_logged_or_shown() {
    const VALUES: [&str; 3] = ["zq7first", "!zq7oops", "zq7third"];
    let (home, registry) = Home::with_registry(Auth::None);
    let (module, url) = (echoing('1'), registry.push("auth:latest", &echoing('1')));
    fs::create_dir(home.path("secrets")).unwrap();
    declare(&home, &[auth(&url, FROM_SECRET)], MOUNTED);
    let sidecar = home.serve("-c larder.yaml --log-level trace");
    let mut shown = String::new();
    let mut await_error = |state: &str, part: &str| {
        let status = await_status(&sidecar, "auth", |status| {
            status["state"] == state && status["error"].as_str().is_some_and(|it| it.contains(part))
        });
        shown += &(status.to_string() + &sidecar.get("/").text());
    };
    await_error("failed", r#"the Secret "keys" is missing"#);
    mount_key(&home, VALUES[0]);
    await_state(&sidecar, "auth", "ready", Some(&module));

    mount_key(&home, VALUES[1]);
    await_error("degraded", "refused the configuration");
    post(&sidecar, "refresh");
    await_error("degraded", "failed its trial");
    mount(&home.path("secrets/keys"), &[("other", "x".into())]);
    await_error("degraded", r#"the Secret "keys" has no key "hmac""#);
    await_configuration(&home, VALUES[0]);
    mount_key(&home, VALUES[2]);
    await_state(&sidecar, "auth", "ready", Some(&module));
    await_configuration(&home, VALUES[2]);

    shown += &(sidecar.process.log() + &sidecar.get("/v1/plugins/auth/history").text());
    sidecar.stop();
    let saved = files(&home.cache());
    assert!(saved.iter().any(|file| file.ends_with("plugins/auth.json")));
    for file in saved {
        shown += &format!("{file:?}{}", String::from_utf8_lossy(&fs::read(&file).unwrap()));
    }
    for value in VALUES {
        assert!(!shown.contains("zq7") && !shown.contains(&sha256(value)[..16]), "{shown}");
    }
}

#[test]
fn no_name_or_hash_that_is_saved_depends_on_the_value() {
    // A name that was a hash of the value would repeat when the same value is written again.
    let (home, registry) = Home::with_registry(Auth::None);
    let url = registry.push("auth:v1", &echoing('1'));
    declare(&home, &[auth(&url, FROM_SECRET)], MOUNTED);
    let names_after = |value: &str| {
        mount_key(&home, value);
        let _ = fs::remove_dir_all(home.cache());
        home.run("warm -c larder.yaml").exits(0);
        let file: Value =
            serde_json::from_slice(&fs::read(home.path("envoy/auth.json")).unwrap()).unwrap();
        let mut names = files(&home.cache().join("v1/copies"));
        names.extend(files(&home.cache().join("state/v1/trials")));
        names.push(text(&file, "version_info").split(';').next().unwrap().into());
        names
    };
    let (first, again) = (names_after("password"), names_after("password"));
    assert_eq!(first.len(), 3);
    assert!(first.iter().all(|name| !again.contains(name)), "{first:?}");
}

#[test]
fn a_rollback_is_refused_while_the_old_version_cannot_have_todays_value() {
    let (home, registry) = Home::with_registry(Auth::None);
    let url = registry.push("auth:latest", &echoing('1'));
    mount_key(&home, "original");
    declare(&home, &[auth(&url, FROM_SECRET)], MOUNTED);
    let sidecar = home.serve("-c larder.yaml");
    await_state(&sidecar, "auth", "ready", Some(&echoing('1')));
    registry.push("auth:latest", &plugin("takes any configuration"));
    post(&sidecar, "refresh");

    mount_key(&home, "!rotated");
    await_configuration(&home, "!rotated");
    assert!(text(&post(&sidecar, "rollback"), "detail").contains("with today's values"));
    fs::rename(home.path("secrets/keys"), home.path("old-keys")).unwrap();
    await_status(&sidecar, "auth", |status| status["code"] == "config_unavailable");
    assert!(text(&post(&sidecar, "rollback"), "detail").contains("is missing"));
    assert_eq!(published(&home), plugin("takes any configuration"));
}

#[test]
fn mistakes_in_the_entries_are_named() {
    let home = Home::new("");
    for (keys, expected) in [
        (
            "pluginConfigFrom: [{secret: keys}]",
            "entry 1: give either a secret and a key, or a file",
        ),
        ("pluginConfigFrom: [{file: a}, {secret: s, key: k, file: a}]", "entry 2: give either"),
        ("pluginConfigFrom: [{secret: s, key: ../k}]", "a Secret's key has only"),
        ("pluginConfigFrom: [{file: a, targetPath: 'a..b'}]", "targetPath is up to 16 keys"),
        ("pluginConfigFrom: [{file: a, path: b}]", "path"),
        ("pluginConfig: text, pluginConfigFrom: [{file: a}]", "must be a mapping"),
    ] {
        declare(&home, &[auth("oci://registry.invalid/auth:v1", keys)], "");
        home.run("list -c larder.yaml").exits(2).stderr_contains(&[expected]);
    }
}
