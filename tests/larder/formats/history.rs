//! The state under `v1-history/`, which the first release wrote for these plugins:
//!
//! - `auth` was rolled back from its second module to its first.
//! - `limit` was rolled back from the settings that the file has, with the same module.
//! - `audit` runs its second module, and still has its first.
//! - `cors` runs its first module, since Envoy rejected the second.
//! - `broken` failed its trial, and runs its fallback.
//! - `team/relayed` came from a control plane, and was rolled back.
//!
//! Each module is `plugin("<name> <number>")`. The digests here are what that release computed.

use larder_testkit::{
    client,
    wasm::plugin,
    xds::{DiscoveryRequest, EXTENSIONS, Listener, Peer, Variant, resources::Wasm},
};

use super::*;
use crate::{plugins::await_state, relay::relaying_to};

fn post_action(sidecar: &Sidecar, name: &str, action: &str) -> Value {
    let target = format!("/v1/plugins/{name}/{action}");
    client::send(&sidecar.address, "POST", &target, &[]).unwrap().json()
}

#[test]
fn rollbacks_rejections_and_failures_are_restored_under_either_fail_strategy() {
    for strategy in ["FAIL_RELOAD", "FAIL_CLOSE"] {
        let home = home_with("v1-history");
        if strategy == "FAIL_CLOSE" {
            let file = fs::read_to_string(home.path("larder.yaml")).unwrap();
            let lines = file.lines().map(|line| match line.contains("failStrategy") {
                true => format!("{line}\n"),
                false => line.replace("- {name:", "- {failStrategy: FAIL_CLOSE, name:") + "\n",
            });
            home.write("larder.yaml", lines.collect::<String>());
        }
        // The second start reads what the first has migrated.
        for _ in 0..2 {
            let sidecar = home.serve("-c larder.yaml --offline");
            for (name, label, code, versions) in [
                ("auth", "auth 1", Some("rolled_back"), 2),
                ("limit", "limit 1", Some("rolled_back"), 2),
                ("audit", "audit 2", None, 2),
                ("cors", "cors 1", Some("incompatible_module"), 2),
                ("broken", "limit 1", Some("incompatible_module"), 2),
            ] {
                let status = post_action(&sidecar, name, "refresh");
                assert_eq!(
                    (status["code"].as_str(), text(&status, "sha256")),
                    (code, &*sha256(plugin(label))),
                    "{status}"
                );
                assert_eq!(
                    status["failStrategy"],
                    if name == "audit" { "FAIL_OPEN" } else { strategy }
                );
                assert_eq!(status["accepted"].is_string(), name != "broken");
                let history = sidecar.get(&format!("/v1/plugins/{name}/history")).json();
                assert_eq!(history.as_array().unwrap().len(), versions, "{history}");
            }
        }

        let sidecar = home.serve("-c larder.yaml --offline");
        assert_eq!(post_action(&sidecar, "audit", "rollback")["sha256"], sha256(plugin("audit 1")));
        for name in ["auth", "cors"] {
            post_action(&sidecar, name, "refresh?force=true");
            await_state(&sidecar, name, "ready", Some(&plugin(&format!("{name} 2"))));
        }
    }
}

#[test]
fn a_version_keeps_its_id_and_its_settings_their_hash() {
    let home = home_with("v1-history");
    let file = fs::read_to_string(home.path("larder.yaml")).unwrap();
    let file = file.replace("{name: limit,", "{name: limit, failStrategy: FAIL_CLOSE,");
    home.write("larder.yaml", file + "envoy: {dir: envoy}");
    let sidecar = home.serve("-c larder.yaml --offline");
    let settings = r#"{"configuration":"{\"rate\":10}","hostVariables":["POD"],"rootId":"main","slot":{"failStrategy":"FAIL_CLOSE","kind":"HTTP"},"variables":{"ZONE":"eu"}}"#;
    assert_eq!(sidecar.get("/v1/plugins/limit/history").json()[0]["configHash"], sha256(settings));
    // The version string has the first digits of the id that the saved ACK names.
    for (name, id) in [("limit", ".2a7e507fe76e."), ("audit", ".bdbb3f8428cc.")] {
        assert!(fs::read_to_string(home.path(&format!("envoy/{name}.json"))).unwrap().contains(id));
    }
}

#[test]
fn a_relayed_plugin_keeps_its_version_and_its_rollback() {
    let (home, listener) = (home_with("v1-history"), Listener::start());
    home.write("larder.yaml", relaying_to(listener.port) + "cacheDir: cache");
    let sidecar = home.serve("-c larder.yaml --offline");
    let (variant, name) = (Variant::Sotw, "team/relayed");
    let envoy = Peer::connect(&format!("unix:{}", home.path("xds.sock").display()), variant, &[]);
    let subscription = DiscoveryRequest {
        type_url: EXTENSIONS.into(),
        names: vec![name.into()],
        ..DiscoveryRequest::default()
    };
    envoy.send(variant.request("gateway", &subscription));
    let control_plane = listener.accept();
    control_plane.next();
    let wasm = Wasm {
        configuration: "theirs".into(),
        ..Wasm::new(name, "oci://registry.example/relayed:v1")
    };
    control_plane.send(variant.response(EXTENSIONS, "1", &[wasm.resource()]));

    let response = envoy.next();
    assert!(
        response.contains(sha256(plugin("relayed 1")))
            && response.text(&[1]).contains(".5b27cd6ebbac.")
    );
    assert_eq!(post_action(&sidecar, "team%2Frelayed", "refresh")["code"], "rolled_back");
    // The same filter from the control plane is the same version as the saved one.
    let history = sidecar.get("/v1/plugins/team%2Frelayed/history").json();
    post_action(&sidecar, "team%2Frelayed", "promote");
    assert_eq!(
        sidecar.get("/v1/plugins/team%2Frelayed/history").json()[0]["configHash"],
        history[0]["configHash"]
    );
    assert_eq!(larder_testkit::files(&home.path("cache/state/v1/plugins")).len(), 6);
}
