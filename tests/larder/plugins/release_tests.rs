//! Tests how a plugin's `tests`, and the comparison with the running version, decide which releases
//! and edits are published.

use super::{config_from::*, *};

fn expecting(label: &str) -> String {
    format!("[{{name: has its label, expect: {{responseHeaders: {{x-plugin: {label}}}}}}}]")
}

fn traps_on_trailers() -> Vec<u8> {
    complete(&on("request_trailers", "unreachable"))
}

fn refuses_all() -> Vec<u8> {
    let refuse = format!("(drop {})", call("proxy_send_local_response 403 0 0 0 0 0 0 -1"));
    complete(&on("request_headers", &refuse))
}

#[test]
fn a_release_that_does_worse_is_held_through_a_restart_and_runs_once_promoted() {
    let (home, registry) = Home::with_registry(Auth::None);
    let url = registry.push("auth:latest", &plugin("one"));
    declare(&home, &[auth(&url, "")], "");
    let sidecar = home.serve("-c larder.yaml");
    await_state(&sidecar, "auth", "ready", Some(&plugin("one")));

    registry.push("auth:latest", &traps_on_trailers());
    let reason = "on a POST with trailers, this release trapped in proxy_on_request_trailers, \
        where the version before it forwarded it";
    assert!(text(&post(&sidecar, "refresh"), "error").contains(reason));
    let verdicts = || {
        let paths = larder_testkit::files(&home.cache().join("state/v1/trials"));
        paths.iter().map(|path| path.metadata().unwrap().modified().unwrap()).max()
    };
    let before = verdicts().unwrap();
    drop(sidecar);
    let sidecar = home.serve("-c larder.yaml");
    let status = post(&sidecar, "refresh");
    assert!(status["state"] == "degraded" && text(&status, "error").contains(reason), "{status}");
    assert_eq!((published(&home), verdicts()), (plugin("one"), Some(before)));

    post(&sidecar, "promote");
    let status = await_state(&sidecar, "auth", "ready", Some(&traps_on_trailers()));
    assert!(text(&status, "trialReason").starts_with("on a POST with trailers it trapped"));
}

#[test]
fn answers_may_flip_with_an_edit_or_a_test_but_a_new_trap_is_held_all_the_same() {
    let (home, registry) = Home::with_registry(Auth::None);
    let url = registry.push("auth:latest", &plugin("one"));
    declare(&home, &[auth(&url, "")], "");
    let sidecar = home.serve("-c larder.yaml");
    await_state(&sidecar, "auth", "ready", Some(&plugin("one")));
    registry.push("auth:latest", &refuses_all());
    assert!(text(&post(&sidecar, "refresh"), "error").contains("refused it with 403"));
    declare(&home, &[auth(&url, "pluginConfig: closed")], "");
    await_state(&sidecar, "auth", "ready", Some(&refuses_all()));

    // The running version fails this test, and is compared all the same.
    registry.push("auth:latest", &traps_on_trailers());
    let keys = "pluginConfig: closed, tests: [{name: open, expect: {forwarded: true}}]";
    declare(&home, &[auth(&url, keys)], "");
    await_status(&sidecar, "auth", |status| status["error"].to_string().contains("trapped"));
    assert_eq!(published(&home), refuses_all());
    registry.push("auth:latest", &plugin("two"));
    post(&sidecar, "refresh");
    await_state(&sidecar, "auth", "ready", Some(&plugin("two")));
}

#[test]
fn a_release_that_fails_a_test_is_not_published_until_its_tests_file_changes() {
    let (home, registry) = Home::with_registry(Auth::None);
    let url = registry.push("auth:latest", &plugin("one"));
    home.write("tests.yaml", expecting("one"));
    declare(&home, &[auth(&url, "testsFile: tests.yaml")], "");
    let sidecar = home.serve("-c larder.yaml");
    await_state(&sidecar, "auth", "ready", Some(&plugin("one")));

    registry.push("auth:latest", &plugin("two"));
    let status = post(&sidecar, "refresh");
    let error = text(&status, "error");
    assert!(
        ["has its label", "x-plugin", "one", "two"].iter().all(|it| error.contains(it)),
        "{error}"
    );
    assert_eq!(published(&home), plugin("one"));

    home.write("tests.yaml", "");
    await_status(&sidecar, "auth", |status| status["configError"].to_string().contains("no tests"));
    assert_eq!(published(&home), plugin("one"));
    home.write("tests.yaml", expecting("two"));
    await_state(&sidecar, "auth", "ready", Some(&plugin("two")));
}

#[test]
fn an_edit_that_fails_a_test_is_not_published() {
    let (home, registry) = Home::with_registry(Auth::None);
    let url = registry.push("auth:v1", &echoing('1'));
    let edit = |configuration: &str| {
        let keys = format!("pluginConfig: {configuration}, tests: {}", expecting("1original"));
        declare(&home, &[auth(&url, &keys)], "");
    };
    edit("original");
    let sidecar = home.serve("-c larder.yaml");
    await_state(&sidecar, "auth", "ready", Some(&echoing('1')));
    edit("mistaken");
    let status = await_state(&sidecar, "auth", "degraded", Some(&echoing('1')));
    assert!(text(&status, "error").contains("has its label"));
    await_configuration(&home, "original");
}

#[test]
fn a_test_neither_keeps_an_old_secret_in_use_nor_shows_the_new_one() {
    let (home, registry) = Home::with_registry(Auth::None);
    let url = registry.push("auth:latest", &echoing('1'));
    mount_key(&home, "original");
    let keys = format!("{FROM_SECRET}, tests: {}", expecting("1original"));
    declare(&home, &[auth(&url, &keys)], "credentials: {secretsDir: secrets}");
    let sidecar = home.serve("-c larder.yaml");
    await_state(&sidecar, "auth", "ready", Some(&echoing('1')));

    mount_key(&home, "zq7fresh");
    await_configuration(&home, "zq7fresh");
    let status = post(&sidecar, "refresh").to_string();
    assert!(status.contains("has its label") && !status.contains("zq7"), "{status}");
}

#[test]
fn tests_that_could_never_run_are_an_error() {
    let home = Home::new("");
    home.write("tests.yaml", expecting("one"));
    for (keys, more, expected) in [
        ("testsFile: tests.yaml, trial: off", "", "`trial: off`"),
        ("testsFile: tests.yaml", "host: none", "`host: none`"),
        ("testsFile: tests.yaml, type: NETWORK", "", "a NETWORK plugin"),
        ("testsFile: other.yaml", "", "testsFile: other.yaml"),
        (&format!("testsFile: tests.yaml, tests: {}", expecting("one")), "", "not both"),
    ] {
        declare(&home, &[auth("oci://registry.invalid/auth:v1", keys)], more);
        home.run("list -c larder.yaml").exits(2).stderr_contains(&[expected]);
    }
}
