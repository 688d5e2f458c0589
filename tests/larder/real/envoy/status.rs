//! Tests that the status and `/readyz` match what real Envoy does.

use larder_testkit::{
    cases::{call, complete, on},
    client, eventually, files,
    real::Envoy,
    sha256,
    wasm::plugin,
};
use serde_json::json;

use super::{
    delivery::{await_header, bootstrap},
    fail_closed::GRPC,
    *,
};
use crate::plugins::{auth, await_state, await_status, broken, declare, post};

#[test]
#[ignore = "needs Envoy: run scripts/test"]
fn the_status_shows_each_envoy_and_says_when_there_is_none() {
    let (home, registry) = Home::with_registry(Auth::None);
    let url = registry.push("auth:v1", &plugin("one"));
    declare(&home, &[auth(&url, "")], GRPC);
    let sidecar = home.serve("-c larder.yaml");
    let table = || home.run(&format!("status --listen {}", sidecar.address)).exits(0).stdout;
    let is_unused = || {
        await_status(&sidecar, "auth", |it| it["state"] == "ready" && it["proxies"] == json!([]));
        table().contains("not in use: no Envoy is subscribed")
            && has_metric(&sidecar, r#"larder_plugin_proxies{name="auth",runs="published"} 0"#)
    };
    assert!(is_unused());

    let config = bootstrap(&home, "");
    let misspelt = Envoy::launch(&config.replace(r#""name":"auth""#, r#""name":"auht""#));
    eventually("the name shows", || table().contains("not declared: auht").then_some(()));
    assert!(is_unused());
    drop(misspelt);

    let envoys = [
        Envoy::start(&config),
        Envoy::start(&config.replace(r#""id":"envoy""#, r#""id":"second""#)),
    ];
    let status = await_status(&sidecar, "auth", |it| {
        it["proxies"][1]["runs"] == "published" && it["proxies"][1]["reports"] == true
    });
    let expected = json!({
        "reports": true, "node": "second", "envoyVersion": "1.40.2", "runs": "published",
        "sha256": sha256(plugin("one")), "url": url, "tag": "v1", "verdict": "pass",
    });
    assert_eq!((&status["proxies"][1], &status["notice"]), (&expected, &Value::Null));
    let line =
        format!(r#"Envoy 1.40.2 with node id "second" runs {}"#, &sha256(plugin("one"))[..12]);
    assert!(table().contains(&line) && table().contains(&format!("from {url}, trial: pass")));
    assert!(has_metric(&sidecar, r#"larder_plugin_proxies{name="auth",runs="published"} 2"#));
    drop(envoys);
    assert!(is_unused());
}

#[test]
#[ignore = "needs Envoy: run scripts/test"]
fn readiness_lasts_only_for_plugins_that_envoy_has_accepted() {
    let (home, registry) = Home::with_registry(Auth::None);
    let good = format!("name: good, url: '{}'", registry.push("good:v1", &complete("")));
    let plugins = [good, auth(&registry.push("auth:v1", &broken()), "trial: off")];
    declare(&home, &plugins, GRPC);
    let sidecar = home.serve("-c larder.yaml");
    let await_readiness =
        |status| eventually("/readyz", || (sidecar.get("/readyz").status == status).then_some(()));
    await_readiness(200);

    let envoy = Envoy::start(&bootstrap(&home, ""));
    await_state(&sidecar, "auth", "failed", None);
    await_status(&sidecar, "good", |it| it["proxies"][0]["runs"] == "published");
    assert_eq!((envoy.get("/").status, sidecar.get("/readyz").status), (403, 503));

    // A command returns only after Envoy's ACK or NACK.
    home.run(&format!("promote auth --listen {}", sidecar.address)).exits(1);
    registry.push("auth:v1", &plugin("one"));
    assert_eq!(post(&sidecar, "refresh")["proxies"][0]["sha256"], sha256(plugin("one")));
    await_readiness(200);

    let added = format!("name: added, url: '{}'", registry.oci("absent:v1"));
    let denial = format!("{GRPC}denyDigests: ['{}']", sha256(plugin("one")));
    declare(&home, &[&plugins[..], &[added]].concat(), &denial);
    ["auth", "added"].iter().for_each(|name| _ = await_state(&sidecar, name, "failed", None));
    assert_eq!(sidecar.get("/readyz").status, 200);
}

#[test]
#[ignore = "needs Envoy: run scripts/test"]
fn a_removed_plugin_shows_while_envoy_uses_it_and_is_then_forgotten() {
    let (home, registry) = Home::with_registry(Auth::None);
    let other = format!("name: other, url: '{}'", registry.push("other:v1", &complete("")));
    declare(&home, &[auth(&registry.push("auth:v1", &plugin("one")), ""), other], GRPC);
    let sidecar = home.serve("-c larder.yaml");
    let envoy = Envoy::start(&bootstrap(&home, ""));
    let status = format!("status --listen {}", sidecar.address);

    declare(&home, &[], GRPC);
    await_status(&sidecar, "auth", |it| it["removed"] == true && it["state"] == "ready");
    assert!(home.run(&status).exits(0).stdout.contains("no longer declared, but served while"));
    await_header(&envoy, "one");
    declare(&home, &[], &format!("{GRPC}denyDigests: ['{}']", sha256(plugin("one"))));
    await_status(&sidecar, "auth", |it| it["proxies"][0]["runs"] == "stand_in");
    assert!(home.run(&status).exits(1).stdout.contains("denyDigests"));
    assert!(has_metric(&sidecar, r#"larder_plugin_state{name="auth",state="failed"} 1"#));
    eventually("a refusal", || (envoy.get("/").status == 403).then_some(()));

    drop(envoy);
    eventually("they are forgotten", || {
        (sidecar.get("/v1/status").json()["removed"] == json!([])).then_some(())
    });
    assert_eq!(home.run("list --json").column("held"), [false, false]);
    for dir in ["state/v1/plugins", "v1/copies"] {
        assert_eq!(files(&home.cache().join(dir)), [] as [PathBuf; 0]);
    }
}

#[test]
#[ignore = "needs Envoy: run scripts/test"]
fn envoy_gets_the_settings_of_the_vm_and_lets_a_paused_plugin_have_the_body() {
    // The plugin pauses on the headers of a request with a body, and shows the VM's configuration
    // and id.
    let start = format!(
        "(drop {}) (i32.store8 (i32.const 32) (i32.load8_u (i32.const 4096)))
         (drop {}) (i32.store8 (i32.const 33) (i32.load8_u (i32.const 4096)))",
        call("proxy_get_buffer_bytes 6 0 1 200 204"),
        call("proxy_get_property 16 12 200 204"),
    );
    let module = complete(&format!(
        r#"(data (i32.const 0) "x-plugin") (data (i32.const 16) "plugin_vm_id") {} {} {} {}"#,
        on("vm_start", &start),
        on("request_headers", "(return (i32.eqz (local.get 2)))"),
        on("request_body", ""),
        on("response_headers", &(call("proxy_add_header_map_value 2 0 8 32 2") + " drop")),
    ));
    for (flags, delivery) in [("", GRPC), ("--files", "")] {
        let (home, registry) = Home::with_registry(Auth::None);
        let fields = "allowOnHeadersStopIteration: true, vmConfig: {id: shared, configuration: eu}";
        declare(&home, &[auth(&registry.push("auth:v1", &module), fields)], delivery);
        let sidecar = home.serve("-c larder.yaml");
        let status = await_state(&sidecar, "auth", "ready", Some(&module));
        assert_eq!((text(&status, "vm_id"), text(&status, "verdict")), ("shared", "pass"));
        let envoy = Envoy::start(&bootstrap(&home, flags));
        await_header(&envoy, "es");
        assert_eq!(client::post(&envoy.address(), "/", "a body").status, 200);
    }
}

#[test]
#[ignore = "needs Envoy 1.36 and 1.40: run scripts/test"]
fn modules_must_fit_the_connected_envoy_and_an_upgraded_one_gets_what_the_old_one_could_not() {
    let needs_newer = complete(&format!("(func (drop {}))", call("path_filestat_get 0 0 0 0 0")));
    // Under Envoy 1.36's rules the sidecar does not send the module. Under 1.40's it does, and gets
    // a NACK.
    for (setting, words) in
        [("", "does not fit Envoy 1.36"), ("envoyVersion: 1.40", "Envoy rejected")]
    {
        let (home, registry) = Home::with_registry(Auth::None);
        declare(
            &home,
            &[auth(&registry.push("auth:v1", &plugin("one")), "")],
            &format!("{GRPC}{setting}"),
        );
        let sidecar = home.serve("-c larder.yaml");
        await_state(&sidecar, "auth", "ready", Some(&plugin("one")));
        registry.push("auth:v1", &needs_newer);
        assert_eq!(post(&sidecar, "refresh")["state"], "ready");

        let old = Envoy::start_program("envoy-1.36", &bootstrap(&home, ""));
        await_header(&old, "one");
        await_status(&sidecar, "auth", |it| {
            it["error"].as_str().is_some_and(|it| it.contains(words))
        });
        assert_eq!(old.process.log().contains("path_filestat_get"), !setting.is_empty());

        drop(old);
        let _new = Envoy::start(&bootstrap(&home, ""));
        await_status(&sidecar, "auth", |it| {
            it["state"] == "ready" && it["proxies"][0]["sha256"] == sha256(&needs_newer)
        });
    }
}
