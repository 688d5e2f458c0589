//! Tests how the sidecar keeps each declared plugin at a good version.

use std::os::unix::fs::{MetadataExt, PermissionsExt};

use larder_testkit::{
    PASSWORD, age, docker_config, files,
    secrets::mount,
    server::{Response, Server},
};
use serde_json::json;

use super::*;

#[test]
fn a_tag_is_followed_and_only_a_good_change_is_published() {
    let (home, registry) = Home::with_registry(Auth::None);
    let url = registry.push("auth:latest", &plugin("one"));
    declare(&home, &[auth(&url, "refreshInterval: 50ms")], "");
    let sidecar = home.serve(CONFIG);
    await_state(&sidecar, "auth", "ready", Some(&plugin("one")));
    let inode = || fs::metadata(home.path("envoy/auth.json")).unwrap().ino();
    let first = inode();
    eventually("more refreshes", || (registry.count("/manifests/") > 3).then_some(()));

    for (release, words) in [
        (broken(), "failed its trial at configure"),
        (complete("(; proxy_abi_version ;)"), "does not fit"),
    ] {
        registry.take_requests();
        registry.push("auth:latest", &release);
        for _ in 0..3 {
            let status = post(&sidecar, "refresh");
            assert!(
                status["state"] == "degraded" && text(&status, "error").contains(words),
                "{status}"
            );
        }
        assert_eq!((registry.count("/blobs/"), inode()), (1, first));
    }
    assert_eq!(files(&home.cache().join("state/v1/trials")).len(), 2);

    registry.push("auth:latest", &plugin("two"));
    let status = post(&sidecar, "refresh");
    assert_eq!(
        (&status["previous"], &status["error"]),
        (&json!(sha256(plugin("one"))), &Value::Null)
    );
    assert_eq!(published(&home), plugin("two"));

    let log = sidecar.process.log();
    let events: Vec<Value> = log
        .lines()
        .filter(|line| line.contains(r#""published""#))
        .map(|line| serde_json::from_str(line).unwrap())
        .collect();
    let [_, upgrade] = &events[..] else { panic!("{log}") };
    assert_eq!(
        ["sha256", "previous", "verdict", "cause"].map(|field| text(upgrade, field)),
        [&sha256(plugin("two")), &sha256(plugin("one")), "pass", "wanted"]
    );
    assert_eq!(text(upgrade, "config_hash").len(), 64);
}

#[test]
fn the_last_good_version_and_its_settings_are_published_before_any_request() {
    let (home, registry) = Home::with_registry(Auth::None);
    let url = registry.push("auth:v1", &plugin("one"));
    declare(&home, &[auth(&url, "pluginConfig: first")], "");
    await_state(&home.serve(CONFIG), "auth", "ready", Some(&plugin("one")));

    fs::remove_dir_all(home.path("envoy")).unwrap();
    declare(&home, &[auth(&registry.push("auth:v2", &broken()), "pluginConfig: second")], "");
    let gate = registry.hold_downloads();
    let sidecar = home.serve(CONFIG);
    assert_eq!((published(&home), sidecar.get("/readyz").status), (plugin("one"), 200));
    gate.open();
    await_state(&sidecar, "auth", "degraded", Some(&plugin("one")));
    assert_eq!(filter(&home, "auth")["config"]["configuration"]["value"], "first");

    let mode = |path: PathBuf| fs::metadata(path).unwrap().permissions().mode() & 0o077;
    assert_eq!(
        ["state", "state/v1/plugins/auth.json"].map(|path| mode(home.cache().join(path))),
        [0, 0]
    );
    home.run("serve --config larder.yaml --listen 127.0.0.1:0")
        .exits(1)
        .stderr_contains(&["stateDir", "another larder"]);
}

#[test]
fn plugins_start_independently_and_readiness_waits_for_those_that_fail_closed() {
    let (home, registry) = Home::with_registry(Auth::None);
    let slow = Registry::start(Auth::None);
    let (gate, spare) = (slow.hold_downloads(), registry.push("spare:v0", &plugin("spare")));
    let absent = registry.oci("absent:v1");
    let plugins = [
        auth(&slow.push("auth:v1", &plugin("slow")), ""),
        format!("name: open, url: '{absent}', failStrategy: FAIL_OPEN"),
        format!("name: closed, url: '{}', type: NETWORK", registry.oci("late:v1")),
        format!(
            "name: spare, url: '{absent}', pluginConfig: new, fallback: {{url: '{spare}', pluginConfig: old}}"
        ),
        format!("name: warned, url: '{}', trial: warn", registry.push("bad:v1", &broken())),
    ];
    declare(&home, &plugins, &format!("registries: {{'{}': {{plainHttp: true}}}}", slow.host()));
    let sidecar = home.serve(CONFIG);

    assert_eq!(await_state(&sidecar, "open", "failed", None)["code"], "not_found");
    await_state(&sidecar, "closed", "failed", None);
    await_state(&sidecar, "spare", "degraded", Some(&plugin("spare")));
    await_state(&sidecar, "warned", "degraded", Some(&broken()));
    await_state(&sidecar, "auth", "pending", None);
    assert_eq!(filter(&home, "spare")["config"]["configuration"]["value"], "old");
    assert_eq!(
        ["auth", "open"].map(|name| filter(&home, name)["rules"].clone()),
        [json!({}), Value::Null]
    );
    assert!(
        filter(&home, "closed")["config"]["vm_config"]["code"]["local"]["inline_bytes"].is_string()
    );

    gate.open();
    await_state(&sidecar, "auth", "ready", Some(&plugin("slow")));
    assert_eq!(sidecar.get("/readyz").status, 503);
    registry.push("late:v1", &plugin("late"));
    await_state(&sidecar, "closed", "ready", Some(&plugin("late")));
    assert_eq!(sidecar.get("/readyz").status, 200);

    let metrics = eventually("start-up is timed", || {
        let metrics = String::from_utf8(sidecar.get("/metrics").body).unwrap();
        (!metrics.contains("larder_startup_seconds 0.0\n")).then_some(metrics)
    });
    for line in [
        r#"larder_plugin_state{name="open",state="failed"} 1"#,
        r#"larder_plugin_state{name="closed",state="failed"} 0"#,
        &format!(r#"larder_plugin_info{{name="spare",sha256="{}"}} 1"#, sha256(plugin("spare"))),
    ] {
        assert!(metrics.contains(line), "{line}\n{metrics}");
    }
    let value = |name: &str| -> f64 {
        metrics.lines().find_map(|line| line.strip_prefix(name)).unwrap().parse().unwrap()
    };
    assert!(
        (f64::MIN_POSITIVE..=value("larder_startup_seconds "))
            .contains(&value("larder_startup_pull_seconds "))
    );

    declare(&home, &[auth(&absent, "").replace("auth,", "added,")], "");
    await_state(&sidecar, "added", "failed", None);
    assert_eq!(sidecar.get("/readyz").status, 200);
}

#[test]
fn a_rollback_survives_a_restart_and_ends_with_the_next_release() {
    let (home, registry) = Home::with_registry(Auth::None);
    declare(&home, &[auth(&registry.push("auth:v1", &plugin("one")), "")], "");
    let sidecar = home.serve(CONFIG);
    await_state(&sidecar, "auth", "ready", Some(&plugin("one")));
    assert_eq!(post(&sidecar, "rollback")["status"], 409);
    registry.push("auth:v1", &plugin("two"));
    assert_eq!(post(&sidecar, "refresh")["sha256"], sha256(plugin("two")));
    assert_eq!(post(&sidecar, "rollback")["sha256"], sha256(plugin("one")));

    drop(sidecar);
    let sidecar = home.serve(CONFIG);
    let status = post(&sidecar, "refresh");
    assert_eq!(
        (text(&status, "state"), text(&status, "code"), published(&home)),
        ("degraded", "rolled_back", plugin("one"))
    );
    registry.push("auth:v1", &plugin("three"));
    assert_eq!(
        (post(&sidecar, "refresh")["state"].as_str(), published(&home)),
        (Some("ready"), plugin("three"))
    );
}

#[test]
fn modules_in_use_survive_pruning_and_are_pulled_again_when_removed() {
    let (home, registry) = Home::with_registry(Auth::None);
    declare(&home, &[auth(&registry.push("auth:v1", &plugin("one")), "keepVersions: 2")], "");
    let sidecar = home.serve(CONFIG);
    for label in ["one", "two", "three"] {
        registry.push("auth:v1", &plugin(label));
        assert_eq!(post(&sidecar, "refresh")["sha256"], sha256(plugin(label)));
    }
    drop(sidecar);
    ["one", "two", "three"]
        .iter()
        .for_each(|label| age(&home.cache(), &sha256(plugin(label)), 3600));
    assert_eq!(
        home.run("prune --all --max-cache-size 1 --json").exits(0).column("sha256"),
        [sha256(plugin("one"))]
    );

    let sidecar = home.serve(CONFIG);
    assert_eq!(post(&sidecar, "refresh")["previous"], sha256(plugin("two")));
    home.run(&format!("remove {} {}", sha256(plugin("two")), sha256(plugin("three")))).exits(0);

    // The tag has moved on, and the records have gone with the modules.
    registry.push("auth:v1", &plugin("four"));
    fs::rename(home.cache().join("v1/copies"), home.path("old-copies")).unwrap();
    let gate = registry.hold_downloads();
    assert_eq!(post(&sidecar, "rollback")["status"], 409);
    fs::rename(home.path("envoy"), home.path("old-envoy")).unwrap();
    fs::rename(home.cache().join("state"), home.path("old-state")).unwrap();
    gate.open();
    eventually("the files are back", || {
        let copies = home.cache().join("v1/copies");
        let file = fs::read_to_string(home.path("envoy/auth.json")).ok()?;
        let mut copies = fs::read_dir(copies).ok()?.flatten();
        copies.any(|copy| file.contains(copy.path().to_str().unwrap())).then_some(())
    });
    assert_eq!(published(&home), plugin("three"));
    assert_eq!(post(&sidecar, "rollback")["sha256"], sha256(plugin("two")));
    assert!(home.cache().join("state/v1/plugins/auth.json").exists());
}

#[test]
fn a_changed_secret_cuts_the_back_off_short() {
    let (home, registry) = Home::with_registry(Auth::Basic);
    let set_password = |password| {
        mount(
            &home.path("secrets/pull"),
            &[(".dockerconfigjson", docker_config(&registry.host(), password))],
        )
    };
    set_password("wrong");
    declare(
        &home,
        &[auth(&registry.push("auth:v1", &plugin("one")), "imagePullSecret: pull")],
        "credentials: {secretsDir: secrets}",
    );
    let sidecar = home.serve(CONFIG);
    // Each failure doubles the delay.
    let [.., planned] = [(); 7].map(|()| post(&sidecar, "refresh"));
    assert_eq!(planned["code"], "access_denied");
    set_password(PASSWORD);
    let status = await_state(&sidecar, "auth", "ready", Some(&plugin("one")));
    assert!(text(&status, "lastCheck") < text(&planned, "nextAttempt"));
}

#[test]
fn a_bad_file_on_a_web_server_is_downloaded_once() {
    let served = std::sync::Arc::new(std::sync::Mutex::new((b"\0asm broken".to_vec(), 0)));
    let state = served.clone();
    let server = Server::start(move |request| {
        let (module, downloads) = &mut *state.lock().unwrap();
        let tag = format!("\"{}\"", sha256(&module));
        if request.header("if-none-match") == Some(&tag) {
            return Response::new(304, "");
        }
        *downloads += 1;
        Response::new(200, module.clone()).with("etag", &tag)
    });
    let home = Home::new("");
    declare(&home, &[auth(&server.url("/auth.wasm"), "")], "");
    let sidecar = home.serve(CONFIG);
    (0..3).for_each(|_| assert_eq!(post(&sidecar, "refresh")["code"], "invalid_module"));
    served.lock().unwrap().0 = plugin("mended");
    assert_eq!(
        (post(&sidecar, "refresh")["state"].as_str(), served.lock().unwrap().1),
        (Some("ready"), 2)
    );
}

#[test]
fn settings_that_a_failing_plugin_logs_are_shown_nowhere() {
    let (home, registry) = Home::with_registry(Auth::None);
    let echo = format!(
        "(drop {}) (drop (call $proxy_log (i32.const 4) (i32.load (i32.const 0)) (i32.load (i32.const 4)))) unreachable",
        call("proxy_get_buffer_bytes 7 0 99 0 4")
    );
    let url = registry.push("auth:v1", &complete(&on("configure", &echo)));
    declare(&home, &[auth(&url, "pluginConfig: {token: hunter2}")], "");
    let sidecar = home.serve("--config larder.yaml --log-level trace");
    assert!(
        text(&await_state(&sidecar, "auth", "failed", None), "error")
            .contains(r#"error: {"token":"***"}"#)
    );
    let pages = ["/", "/v1/status", "/metrics"]
        .map(|route| String::from_utf8(sidecar.get(route).body).unwrap());
    assert!(!(pages.concat() + &sidecar.process.log()).contains("hunter2"));
}

/// The state is written out here, so that every later release must be able to read it.
#[test]
fn state_in_format_v1_is_restored() {
    let home = Home::new("");
    let file = home.write("old.wasm", plugin("old"));
    home.run(&format!("warm file://{}", file.display())).exits(0);
    let slot = json!({"kind": "HTTP", "failStrategy": "FAIL_OPEN"});
    let digest = larder_testkit::digest;
    let failure = json!({"code": "rolled_back", "detail": "why", "isVerdict": false});
    let state = json!({
        "declared": digest(b"a"), "slot": slot, "trouble": failure,
        "accepted": {"id": digest(b"b"), "module": digest(b"c")},
        "rejections": [{"id": digest(b"d"), "isRollback": true, "failure": failure}],
        "versions": [{
            "url": "oci://registry.example/auth:v1", "module": larder_testkit::digest(plugin("old")),
            "manifest": digest(b"e"), "index": null, "size": 1, "verdict": "pass", "isFallback": false,
            "settings": {"slot": slot, "rootId": "root", "configuration": "kept", "variables": {"A": "b"}, "hostVariables": ["C"]},
        }],
    });
    home.write("state/v1/plugins/auth.json", state.to_string());
    home.write("state/v1/plugins/damaged.json", "{");
    declare(&home, &[auth("oci://registry.example/auth:v1", "")], "stateDir: state\noffline: true");
    await_state(&home.serve(CONFIG), "auth", "degraded", Some(&plugin("old")));
    let config = &filter(&home, "auth")["config"];
    assert_eq!(
        (text(config, "root_id"), text(&config["configuration"], "value")),
        ("root", "kept")
    );
    assert_eq!(
        config["vm_config"]["environment_variables"],
        json!({"host_env_keys": ["C"], "key_values": {"A": "b"}})
    );
}
