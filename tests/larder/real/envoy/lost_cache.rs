//! Tests that a sidecar which has lost its cache leaves a running Envoy with the plugins that it
//! has.

use larder_testkit::{eventually, real::Envoy, server::Response, sha256};
use serde_json::json;

use super::{
    delivery::bootstrap,
    fail_closed::{DELIVERIES, FILES, GRPC, auth_plugin, await_auth_plugin, get, without_token},
    *,
};
use crate::plugins::{auth, await_status, declare, inconclusive, post};

#[test]
#[ignore = "needs Envoy: run scripts/test"]
fn a_lost_cache_leaves_envoy_alone_until_its_version_is_denied_or_back() {
    let cases = DELIVERIES.into_iter().flat_map(|it| [(it, ""), (it, "stateDir: state\n")]);
    for ((delivery, flags), state) in cases {
        let (home, registry) = Home::with_registry(Auth::None);
        let spare = format!("file://{}", home.write("spare.wasm", auth_plugin('0')).display());
        let fallback =
            if state.is_empty() { String::new() } else { format!("fallback: {{url: '{spare}'}}") };
        let plugins = [auth(
            &registry.push("auth:v1", &auth_plugin('1')),
            &format!("pluginConfig: a, {fallback}"),
        )];
        declare(&home, &plugins, &format!("{delivery}{state}"));
        let sidecar = home.serve("-c larder.yaml");
        let config = bootstrap(&home, flags);
        let envoy = Envoy::start(&config);
        await_auth_plugin(&envoy, "1a");
        let status = await_status(&sidecar, "auth", |it| it["manifestDigest"].is_string());
        let manifest = text(&status, "manifestDigest").to_owned();

        drop(sidecar);
        fs::remove_dir_all(home.cache()).unwrap();
        registry.tamper("/v2/", |_, _, _| Response::new(404, ""));
        let sidecar = home.serve("-c larder.yaml");
        let has_fallback = !state.is_empty();
        let status = await_status(&sidecar, "auth", |it| {
            it["error"].is_string()
                && it["fallback"] == has_fallback
                && (delivery == FILES || it["proxies"][0]["runs"] == "kept")
        });
        assert_eq!(
            status["proxies"][0]["sha256"],
            json!((delivery == GRPC).then(|| sha256(auth_plugin('1'))))
        );
        let new_envoy = Envoy::start(&config);
        assert_eq!(get(&new_envoy, "x-nothing").status, if has_fallback { 401 } else { 403 });
        // With files both Envoys read the same one, so the running Envoy gets the fallback too.
        await_auth_plugin(&envoy, if has_fallback && delivery == FILES { "0a" } else { "1a" });

        without_token(&envoy, &[401], || {
            registry.stop_tampering();
            post(&sidecar, "refresh");
            await_auth_plugin(&new_envoy, "1a");
            await_auth_plugin(&envoy, "1a");
        });

        drop(sidecar);
        fs::remove_dir_all(home.cache()).unwrap();
        drop(registry);
        declare(
            &home,
            &plugins,
            &format!("{delivery}{state}denyDigests: ['{}']", &manifest[7..19]),
        );
        let _sidecar = home.serve("-c larder.yaml");
        eventually("the denied version is gone", || {
            (get(&envoy, "authorization").header("x-plugin") != Some("1a")).then_some(())
        });
        assert!([401, 403].contains(&get(&envoy, "x-nothing").status));
    }
}

#[test]
#[ignore = "needs Envoy: run scripts/test"]
fn a_lost_state_brings_back_neither_a_held_release_nor_one_that_was_rolled_back() {
    for release in [inconclusive(), auth_plugin('2')] {
        let (home, registry) = Home::with_registry(Auth::None);
        declare(
            &home,
            &[auth(&registry.push("auth:v1", &auth_plugin('1')), "pluginConfig: a")],
            GRPC,
        );
        let sidecar = home.serve("-c larder.yaml");
        let envoy = Envoy::start(&bootstrap(&home, ""));
        await_auth_plugin(&envoy, "1a");
        registry.push("auth:v1", &release);
        if post(&sidecar, "refresh")["state"] == "ready" {
            post(&sidecar, "rollback");
        }
        await_status(&sidecar, "auth", |it| it["proxies"][0]["sha256"] == sha256(auth_plugin('1')));

        drop(sidecar);
        fs::remove_dir_all(home.cache()).unwrap();
        let sidecar = home.serve("-c larder.yaml");
        await_status(&sidecar, "auth", |it| {
            it["state"] == "degraded"
                && it["notice"].as_str().is_some_and(|it| it.contains("larder promote"))
        });
        await_auth_plugin(&envoy, "1a");
        post(&sidecar, "promote");
        await_status(&sidecar, "auth", |it| {
            it["state"] == "ready" && it["proxies"][0]["sha256"] == sha256(&release)
        });
    }
}
