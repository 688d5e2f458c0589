//! Tests plugins that follow a range of tags.

use larder_testkit::server::Response;

use super::*;

fn declare_range(home: &Home, registry: &Registry, range: &str, more: &str) {
    declare(home, &[auth(&registry.oci("auth"), &format!("semver: '{range}', {more}"))], "");
}

#[track_caller]
fn assert_runs(status: &Value, state: &str, tag: &str) {
    assert_eq!((text(status, "state"), text(status, "tag")), (state, tag), "{status:#}");
}

#[test]
fn the_highest_tag_in_the_range_runs_whatever_page_it_is_on() {
    let (home, registry) = Home::with_registry(Auth::None);
    for tag in ["1.1.9", "1.2.0", "v1.9.0", "1.10.0", "1.11.0-rc.1", "2.0.0", "latest", "1.99"] {
        registry.push(&format!("auth:{tag}"), &plugin(tag));
    }
    declare_range(&home, &registry, "^1.2", "");
    let sidecar = home.serve(CONFIG);
    let status = await_state(&sidecar, "auth", "ready", Some(&plugin("1.10.0")));
    assert_eq!((text(&status, "semver"), registry.count("/blobs/")), ("^1.2", 1));

    registry.push("auth:v1.12.0", &plugin("v1.12.0"));
    assert_runs(&post(&sidecar, "refresh"), "ready", "v1.12.0");
    registry.delete_tag("auth:v1.12.0");
    assert_runs(&post(&sidecar, "refresh"), "ready", "1.10.0");

    // The withdrawn tag is still cached, and an outage must not bring it back.
    registry.tamper("/tags/", |_, _, _| Response::new(400, ""));
    let status = post(&sidecar, "refresh");
    assert_runs(&status, "ready", "1.10.0");
    assert!(text(&status, "warning").contains("listing the tags"), "{status}");
    let exported = home.run("export -c larder.yaml -o all.tar --json").exits(0);
    assert_eq!(exported.column("sha256"), [sha256(plugin("1.10.0"))]);

    registry.stop_tampering();
    declare_range(&home, &registry, "^1.2.0-0", "");
    await_state(&sidecar, "auth", "ready", Some(&plugin("1.11.0-rc.1")));
}

#[test]
fn a_new_pod_starts_on_the_highest_good_release() {
    for (bad, fallback_runs) in
        [(broken(), true), (inconclusive(), false), (b"junk".to_vec(), true)]
    {
        let (home, registry) = Home::with_registry(Auth::None);
        let fallback = format!("fallback: {{url: '{}'}}", registry.push("old:v1", &plugin("old")));
        registry.push("auth:1.0.0", &plugin("1.0.0"));
        registry.push("auth:1.1.0", &plugin("1.1.0"));
        registry.push("auth:1.2.0", &broken());
        registry.push("auth:1.3.0", &bad);
        declare_range(&home, &registry, "1.x", &fallback);
        let status = &home.run("warm -c larder.yaml --json --allow-degraded").exits(0).objects()[0];
        assert_runs(status, "degraded", "1.1.0");
        assert_eq!(published(&home), plugin("1.1.0"));
        assert_eq!(registry.count("/old/") + registry.count("/1.0.0"), 0);

        fs::remove_dir_all(home.cache()).unwrap();
        declare_range(&home, &registry, ">=1.2", &fallback);
        let status = &home.run("warm -c larder.yaml --json --allow-degraded").exits(0).objects()[0];
        assert_eq!(status["fallback"], fallback_runs, "{status:#}");
    }
}

#[test]
fn a_new_pod_takes_an_inconclusive_release_only_if_no_lower_one_passes() {
    let (home, registry) = Home::with_registry(Auth::None);
    registry.push("auth:1.0.0", &plugin("1.0.0"));
    for tag in ["1.1.0", "1.2.0"] {
        let name = larder_testkit::wasm::section(0, format!("\x05{tag}").as_bytes());
        registry.push(&format!("auth:{tag}"), &[inconclusive(), name].concat());
    }
    registry.push("auth:1.3.0", &broken());
    for (range, state, tag) in [
        ("<1.3", "degraded", "1.0.0"),
        ("*", "degraded", "1.0.0"),
        ("1.1 - 1.2", "ready", "1.2.0"),
        (">=1.1", "degraded", "1.2.0"),
    ] {
        let _ = fs::remove_dir_all(home.cache());
        declare_range(&home, &registry, range, "");
        assert_runs(
            &home.run("warm -c larder.yaml --json --allow-degraded").exits(0).objects()[0],
            state,
            tag,
        );
    }
}

#[test]
fn the_registry_withdraws_a_tag_by_deleting_it_and_a_mirror_that_lags_does_not() {
    let (origin, mirror) = (Registry::start(Auth::None), Registry::start(Auth::None));
    let home = Home::new(&format!("{},{}", origin.host(), mirror.host()));
    origin.push("auth:1.0.0", &plugin("1.0.0"));
    origin.push("auth:1.1.0", &plugin("1.1.0"));
    let mirrors =
        format!("registries: {{'{}': {{mirrors: ['{}']}}}}", origin.host(), mirror.host());
    declare(&home, &[auth(&origin.oci("auth"), "semver: ^1")], &mirrors);
    let sidecar = home.serve(CONFIG);
    await_state(&sidecar, "auth", "ready", Some(&plugin("1.1.0")));

    mirror.push("auth:1.0.0", &plugin("1.0.0"));
    assert_runs(&post(&sidecar, "refresh"), "ready", "1.1.0");
    origin.push("auth:1.2.0", &broken());
    origin.delete_tag("auth:1.1.0");
    let status = post(&sidecar, "refresh");
    assert_runs(&status, "degraded", "1.0.0");
}

#[test]
fn a_good_release_below_a_bad_one_is_not_held_back_and_a_rollback_is_not_undone() {
    let (home, registry) = Home::with_registry(Auth::None);
    registry.push("auth:1.0.0", &plugin("1.0.0"));
    declare_range(&home, &registry, "^1", "");
    let sidecar = home.serve(CONFIG);
    await_state(&sidecar, "auth", "ready", Some(&plugin("1.0.0")));

    registry.push("auth:1.2.0", b"junk");
    registry.push("auth:1.1.0", &plugin("1.1.0"));
    assert_runs(&post(&sidecar, "refresh"), "degraded", "1.1.0");
    let history = sidecar.get("/v1/plugins/auth/history").json();
    assert_eq!((text(&history[2], "state"), text(&history[2], "tag")), ("refused", "1.2.0"));

    registry.push("auth:1.4.0", &plugin("1.4.0"));
    registry.push("auth:1.3.0", &plugin("1.3.0"));
    assert_runs(&post(&sidecar, "refresh"), "ready", "1.4.0");
    post(&sidecar, "rollback");
    assert_runs(&post(&sidecar, "refresh"), "degraded", "1.1.0");

    // The search passes neither the release that was rolled back, nor the rollback itself.
    registry.push("auth:1.5.0", &broken());
    assert_runs(&post(&sidecar, "refresh"), "degraded", "1.1.0");
}

#[test]
fn settings_that_the_running_release_refuses_do_not_bring_an_older_one_back() {
    let (home, registry) = Home::with_registry(Auth::None);
    let strict = larder_testkit::wasm::echoing('s');
    registry.push("auth:1.0.0", &plugin("ignores its settings"));
    registry.push("auth:1.1.0", &strict);
    declare_range(&home, &registry, "^1", "pluginConfig: fine");
    let sidecar = home.serve(CONFIG);
    await_state(&sidecar, "auth", "ready", Some(&strict));
    declare_range(&home, &registry, "^1", "pluginConfig: '!refused'");
    await_state(&sidecar, "auth", "degraded", Some(&strict));
    assert_runs(&post(&sidecar, "refresh"), "degraded", "1.1.0");
    assert_eq!(registry.count("/1.0.0"), 0);
}

#[test]
fn check_export_and_an_offline_start_take_the_highest_tag_too() {
    let (home, registry) = Home::with_registry(Auth::None);
    registry.push("auth:1.0.0", &plugin("one"));
    let url = registry.push("auth:1.1.0", &plugin("two"));
    declare_range(&home, &registry, "^1", "");
    assert_eq!(home.run("check -c larder.yaml --json").exits(0).column("url"), [&*url]);
    let exported = home.run("export -c larder.yaml -o all.tar --json").exits(0);
    assert_eq!(exported.column("url"), [&*url]);

    drop(registry);
    home.run("import --cache-dir seed all.tar").exits(0);
    for flags in ["--cache-dir a --offline", "--cache-dir b"] {
        let warmed = home.run(&format!("warm -c larder.yaml --json --seed-dirs seed {flags}"));
        assert_runs(&warmed.exits(0).objects()[0], "ready", "1.1.0");
    }
}

#[test]
fn mistakes_are_named() {
    let (home, registry) = Home::with_registry(Auth::None);
    let pinned = format!("semver: ^1, sha256: '{}'", sha256(""));
    for (url, more, words) in [
        ("registry.example:5000/auth:v1", "semver: ^1", "no tag or digest"),
        ("https://plugins.example/auth", "semver: ^1", "oci://"),
        ("registry.example/auth", "semver: newest", "reads like ^1.2"),
        ("registry.example/auth", "semver: ''", "in quotes"),
        ("registry.example/auth", &pinned, "sha256"),
        ("registry.example/auth", "semver: ^1, imagePullPolicy: IfNotPresent", "IfNotPresent"),
    ] {
        declare(&home, &[auth(url, more)], "");
        home.run("validate -c larder.yaml").exits(2).stderr_contains(&[words]);
    }
    // Unquoted, this is still 1.10 and not 1.1.
    registry.push("auth:1.1.0", &plugin("one"));
    declare(&home, &[auth(&registry.oci("auth"), "semver: 1.10")], "");
    home.run("warm -c larder.yaml").exits(1).stderr_contains(&["none is within 1.10"]);
}
