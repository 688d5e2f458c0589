//! Tests the commands that work on declared plugins.

use super::*;

#[test]
fn status_refresh_and_rollback_reach_the_sidecar_by_its_configuration() {
    let (home, registry) = Home::with_registry(Auth::None);
    let plugins = [
        auth(&registry.push("auth:v1", &plugin("one")), ""),
        format!("name: limit, url: '{}'", registry.oci("limit:v1")),
    ];
    declare(&home, &plugins, "listen: unix:api.sock");
    home.run("status -c larder.yaml")
        .exits(1)
        .stderr_contains(&["no sidecar answers on unix:api.sock"]);
    let _sidecar = home.serve("-c larder.yaml --listen unix:api.sock");

    home.run("refresh auth -c larder.yaml").exits(0);
    home.run("refresh limit -c larder.yaml").exits(1);
    let table = home.run("status -c larder.yaml").exits(1).stdout;
    let lines: Vec<_> = table.lines().collect();
    assert_eq!(lines[0], "NAME   STATE     SHA256        LAST CHECK  NEXT ATTEMPT  REASON");
    assert!(
        lines[1].starts_with(&format!("auth   ready     {}  ", &sha256(plugin("one"))[..12])),
        "{table}"
    );
    assert!(lines[3].starts_with("limit  failed    -  ") && lines[3].contains("404"), "{table}");

    home.run("rollback auth -c larder.yaml").exits(1).stderr_contains(&["no previous version"]);
    home.run("refresh ../x -c larder.yaml").exits(1).stderr_contains(&["no plugin of that name"]);
    registry.push("auth:v1", &plugin("two"));
    registry.push("limit:v1", &plugin("limit"));
    for (command, label) in [
        ("refresh limit", "limit"),
        ("refresh auth", "two"),
        ("rollback auth", "one"),
        ("refresh --force auth", "two"),
    ] {
        assert_eq!(
            home.run(&format!("{command} -c larder.yaml --json")).exits(0).column("sha256"),
            [sha256(plugin(label))]
        );
    }
    registry.tamper("/", |_, _, _| larder_testkit::registry::error(503, "UNAVAILABLE", "down"));
    assert_eq!(home.run("refresh auth -c larder.yaml --json").exits(1).column("state"), ["ready"]);
    declare(&home, &plugins, "listen: unix:api.sock\nmistake: here");
    assert_eq!(home.run("status -c larder.yaml --json").exits(0).column("name"), ["auth", "limit"]);
}

#[test]
fn warm_with_no_url_serves_as_an_init_container() {
    let (home, registry) = Home::with_registry(Auth::None);
    home.run("warm").exits(2).stderr_contains(&["give a URL"]);
    let good = auth(&registry.push("auth:v1", &plugin("one")), "");
    let bad = format!("name: limit, url: '{}'", registry.push("limit:v1", &broken()));
    declare(&home, &[good.clone(), bad.clone()], "");
    assert_eq!(
        home.run("warm -c larder.yaml --dry-run --json").exits(0).column("action"),
        ["pull", "pull"]
    );
    assert!(!home.path("envoy").exists());

    let lines = home.run("warm -c larder.yaml --json").exits(1).objects();
    assert_eq!(
        (text(&lines[0], "outcome"), text(&lines[1], "code")),
        ("pulled", "incompatible_module")
    );
    assert_eq!(published(&home), plugin("one"));
    assert!(filter(&home, "limit")["rules"].is_object());

    declare(&home, &[good, bad + ", failStrategy: FAIL_OPEN"], "");
    home.run("warm -c larder.yaml --allow-degraded")
        .exits(0)
        .stderr_contains(&["warning: limit: incompatible_module"]);
    assert!(filter(&home, "limit")["rules"].is_null());

    drop(registry);
    let sidecar = home.serve(CONFIG);
    assert_eq!(sidecar.get("/v1/plugins/auth").json()["state"], "ready");
    home.run("warm -c larder.yaml").exits(0).stderr_contains(&["only fills the cache"]);
}

#[test]
fn envoy_config_needs_plugins_and_a_way_to_deliver_them() {
    let home = Home::new("");
    home.run("envoy-config").exits(2).stderr_contains(&["no plugin is declared"]);
    declare(&home, &[auth("registry.example/auth", "")], "envoy: {dir: 'a \"b\": c'}");
    home.run("envoy-config -c larder.yaml --delta").exits(2).stderr_contains(&["envoy.xdsListen"]);
    let pasted = home.run("envoy-config -c larder.yaml --json").exits(0).objects().remove(0);
    let source =
        &pasted["http_filters"][0]["config_discovery"]["config_source"]["path_config_source"];
    assert!(
        text(source, "path").starts_with('/')
            && text(source, "path").ends_with("/a \"b\": c/auth.json")
    );
}

#[test]
fn the_examples_are_what_envoy_config_prints() {
    let home = Home::new("");
    for (config, example, flags) in [
        ("examples/plugins.yaml", "examples/envoy-plugins.yaml", ""),
        (
            "deploy/kustomize/example/larder.yaml",
            "deploy/kustomize/example/envoy.yaml",
            "--proxy-listen 0.0.0.0:10000",
        ),
    ] {
        home.write("larder.yaml", fs::read(config).unwrap());
        let printed =
            home.run(&format!("envoy-config -c larder.yaml --bootstrap {flags}")).exits(0);
        assert!(fs::read_to_string(example).unwrap().ends_with(&printed.stdout), "{example}");
    }
    for flags in
        ["--upstream app:80", "--bootstrap --upstream http://app:80", "--bootstrap --upstream app"]
    {
        home.run(&format!("envoy-config -c larder.yaml {flags}")).exits(2);
    }
}
