//! Tests changes to the configuration file while the sidecar runs.

use std::os::unix::fs::symlink;

use larder_testkit::registry::WASM;
use serde_json::json;

use super::*;

#[track_caller]
fn await_overview(sidecar: &Sidecar, field: &str, is_done: impl Fn(&Value) -> bool) -> Value {
    eventually(field, || Some(sidecar.get("/v1/status").json()[field].clone()).filter(&is_done))
}

#[test]
fn a_configmap_swap_is_followed_and_a_bad_file_changes_nothing() {
    let (home, registry) = Home::with_registry(Auth::None);
    let swap = |generation: &str, text: String| {
        home.write(&format!("map/{generation}/larder.yaml"), text);
        symlink(generation, home.path("map/next")).unwrap();
        fs::rename(home.path("map/next"), home.path("map/..data")).unwrap();
    };
    let file = |label: &str| {
        format!(
            "plugins: [{{{}}}]\n",
            auth(&registry.push(&format!("auth:{label}"), &plugin(label)), "")
        )
    };
    swap("1", file("one"));
    symlink("..data/larder.yaml", home.path("map/larder.yaml")).unwrap();
    let sidecar = home.serve("--config map/larder.yaml --envoy-dir envoy");
    await_state(&sidecar, "auth", "ready", Some(&plugin("one")));

    swap("2", file("two").replace("url", "urll"));
    let error = await_overview(&sidecar, "configError", Value::is_string);
    assert!(
        error
            .as_str()
            .unwrap()
            .contains("line 1: unknown key `urll`; the nearest known key is `url`")
    );
    assert_eq!(await_state(&sidecar, "auth", "ready", Some(&plugin("one")))["configError"], error);
    assert!(
        home.run(&format!("status --listen {}", sidecar.address)).exits(0).stdout.contains("urll")
    );
    assert!(has_metric(&sidecar, "larder_config_ok 0"));

    swap("3", file("three") + "maxCacheSize: 2Gi\n");
    await_state(&sidecar, "auth", "ready", Some(&plugin("three")));
    await_overview(&sidecar, "restartNeeded", |keys| *keys == json!(["maxCacheSize"]));
    await_overview(&sidecar, "configError", Value::is_null);
    assert!(has_metric(&sidecar, "larder_config_ok 1"));

    sidecar.process.signal("HUP");
    eventually("a reload with no change", || {
        (sidecar.process.log().matches("reloaded the").count() == 2).then_some(())
    });
}

#[test]
fn plugins_can_be_added_to_a_plain_sidecar_and_removed_ones_are_still_served() {
    let (home, registry) = Home::with_registry(Auth::None);
    home.write("larder.yaml", "");
    let (sidecar, _neighbour) = (home.serve(CONFIG), home.serve(""));
    assert!(!home.cache().join("state").exists());
    declare(&home, &[auth(&registry.push("auth:v1", &plugin("one")), "")], "");
    await_state(&sidecar, "auth", "ready", Some(&plugin("one")));

    declare(&home, &[], "");
    await_overview(&sidecar, "removed", |removed| removed[0]["name"] == "auth");
    assert_eq!(
        (sidecar.get("/v1/plugins").json(), sidecar.get("/v1/plugins/auth").status),
        (json!([]), 404)
    );
    drop(sidecar);
    let _sidecar = home.serve(CONFIG);
    assert_eq!(published(&home), plugin("one"));
}

#[test]
fn one_denied_digest_takes_a_release_out_of_old_pods_new_pods_and_every_route() {
    for denied in ["module", "manifest", "index"] {
        let (old, registry) = Home::with_registry(Auth::None);
        let (new, spare) =
            (Home::new(&registry.host()), registry.push("auth:v0", &plugin("spare")));
        let url = registry.push("auth:latest", &plugin("one"));
        let plugins = [auth(&url, &format!("fallback: {{url: '{spare}'}}"))];
        declare(&old, &plugins, "");
        let sidecar = old.serve(CONFIG);
        await_state(&sidecar, "auth", "ready", Some(&plugin("one")));
        let image = registry.push_image("auth:inner", &[registry.blob(WASM, &plugin("two"))]);
        registry.push_index("auth:latest", &[image]);
        let release = post(&sidecar, "refresh");
        assert_eq!(published(&old), plugin("two"));

        let field =
            if denied == "module" { "sha256".to_owned() } else { format!("{denied}Digest") };
        let edit = format!("denyDigests: [{}]", text(&release, &field).to_uppercase());
        [&old, &new].iter().for_each(|home| declare(home, &plugins, &edit));
        assert_eq!(
            await_state(&sidecar, "auth", "degraded", Some(&plugin("one")))["code"],
            "untrusted_module"
        );
        for target in [
            format!("/v1/lookup?url={url}&policy=Never"),
            format!("/v1/module?url={url}"),
            text(&release, "href").into(),
        ] {
            assert_eq!(
                sidecar.get(&target).json()["code"],
                "untrusted_module",
                "{denied} {target}"
            );
        }
        await_state(&new.serve(CONFIG), "auth", "degraded", Some(&plugin("spare")));
        assert_eq!(registry.count(&sha256(plugin("two"))), 1);

        declare(&old, &plugins, "");
        await_state(&sidecar, "auth", "ready", Some(&plugin("two")));
    }
}
