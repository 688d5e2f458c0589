//! Canaries: the split, the comparison, and what happens in between.

use std::collections::BTreeSet;

use larder_testkit::cases::{call, complete, on};

use super::{super::delivery::bootstrap, *};
use crate::plugins::{
    auth,
    config_from::{FROM_SECRET, echoing, mount_key},
};

const TENTH: &str = "rollout: {steps: [{percent: 10, for: 1h}]}";

/// The label of the one version that the request passed through.
#[track_caller]
fn version_of(response: &Response) -> &str {
    let labels: Vec<_> = response.headers.iter().filter(|(name, _)| name == "x-auth").collect();
    assert_eq!(labels.len(), 1, "a request with the status {} met {labels:?}", response.status);
    &labels[0].1
}

#[test]
#[ignore = "needs envoy: run scripts/test"]
fn a_canary_gets_its_share_whatever_the_client_sends_and_goes_on_after_a_restart_until_promoted() {
    for program in ENVOYS {
        // Envoy keeps a client's request id under this setting.
        let keep_ids =
            |it: String| it.replace("use_remote_address: true", "use_remote_address: false");
        let mut site = Site::start_edited(program, &[("auth", TENTH)], keep_ids);
        site.await_reports("auth");
        site.release("auth", "2", Fault::None);
        let headers = [USER, ("x-request-id", "00000000-0000-4000-8000-000000000000")];
        let assert_split = |site: &Site| {
            eventually("a canary", || (version_of(&site.get(&headers)) == "2").then_some(()));
            let canaries = (0..1000).filter(|_| version_of(&site.get(&headers)) == "2").count();
            assert!((50..=160).contains(&canaries), "{canaries}");
            await_status(&site.sidecar, "auth", |status| {
                let requests = |counts| status["rollout"]["canary"][counts]["requests"].as_u64();
                site.get(&headers);
                requests("counts") > Some(10) && requests("baselineCounts") > requests("counts")
            });
        };
        assert_split(&site);
        site.restart_sidecar();
        assert_split(&site);

        let listen = format!("--listen {}", site.sidecar.address);
        let waited = site.home.run(&format!("status --wait=1s {listen}")).exits(1);
        assert!(waited.stdout.contains("a canary with 10% of requests"), "{}", waited.stdout);
        let responses = site.under_traffic(|| {
            site.home.run(&format!("promote auth {listen}")).exits(0);
            site.home.run(&format!("status --wait {listen}")).exits(0);
            site.await_release("auth", "2");
        });
        assert!(responses.iter().all(|it| it.status == 200 && !version_of(it).is_empty()));
    }
}

#[test]
#[ignore = "needs envoy: run scripts/test"]
fn a_canary_that_locks_users_out_or_crashes_is_ended() {
    for program in ENVOYS {
        let site = Site::start(program, &[("auth", TENTH)]);
        site.await_reports("auth");
        site.release("auth", "2", Fault::LocksUsersOut);
        site.under_traffic(|| {
            let status =
                await_status(&site.sidecar, "auth", |it| it["automaticRollback"] == "canary");
            assert!(text(&status, "error").contains("as a canary it refused"), "{status}");
        });
        site.await_release("auth", "1");
        site.home.run(&format!("status --wait --listen {}", site.sidecar.address)).exits(1);

        site.release("auth", "3", Fault::TrapsOnRequest);
        let breaks = || site.get(&[USER, ("x-break-auth", "1")]).status == 503;
        eventually("the canary crashes", || breaks().then_some(()));
        await_status(&site.sidecar, "auth", |status| status["automaticRollback"] == "crash");
        await_status(&site.sidecar, "auth", |status| status["proxies"][0]["runs"] == "published");
    }
}

#[test]
#[ignore = "needs envoy: run scripts/test"]
fn fifty_good_rollouts_lose_no_request_and_stay_though_the_upstream_fails_in_some() {
    for program in ENVOYS {
        let steps = "rollout: {steps: [{percent: 10, for: 250ms}, {percent: 50, for: 250ms}]}";
        let site = Site::start(program, &[("auth", steps)]);
        site.await_reports("auth");
        let responses = site.under_traffic(|| {
            for number in 2..52 {
                let digest = site.release("auth", &number.to_string(), Fault::None);
                // The upstream begins or ceases to fail in the middle of a canary.
                site.is_upstream_failing.store(number % 4 == 0, Ordering::Relaxed);
                let status = eventually("the canary ends", || {
                    Some(site.status("auth")).filter(|it| it["rollout"]["canary"].is_null())
                });
                assert_eq!((text(&status, "state"), text(&status, "sha256")), ("ready", &*digest));
            }
        });
        println!("{program}: {} requests", responses.len());
        assert!(responses.iter().all(|it| it.body == b"upstream" && !version_of(it).is_empty()));
        assert!(responses.iter().any(|response| response.status == 503));
    }
}

#[test]
#[ignore = "needs envoy: run scripts/test"]
fn an_envoy_on_the_first_releases_configuration_runs_the_plugin_for_all_and_waits_out_a_canary() {
    let keys = format!("{TENTH}, match: [{{pathPrefix: /admin}}]");
    let mut site = Site::start("envoy", &[("auth", &keys)]);
    let socket = site.home.path("xds.sock");
    site.bootstrap = include_str!("first_release.yaml").replace("SOCKET", socket.to_str().unwrap());
    site.restart_envoy();
    site.await_release("auth", "1");
    assert_eq!(site.get(&[]).status, 401);

    site.registry.push("auth:latest", &guard("auth", "2", Fault::None));
    post(&site.sidecar, "refresh");
    let shown = site.home.run(&format!("status --listen {}", site.sidecar.address)).exits(0).stdout;
    for words in ["until the canary ends, and sends no reports", "does not take its `match`"] {
        assert!(shown.contains(words), "{shown}");
    }
    site.await_release("auth", "1");
    post(&site.sidecar, "promote");
    site.await_release("auth", "2");
}

#[test]
#[ignore = "needs envoy: run scripts/test"]
fn a_plugin_that_pauses_inside_every_kind_of_composite_filter_does_not_skip_the_next_plugin() {
    let pausing = |label: &str| {
        let configure = format!("(drop {})", call("proxy_set_tick_period_milliseconds 5"));
        let resume = format!(
            "(if (global.get $stream) (then (drop (call $proxy_set_effective_context (global.get $stream)))
               (global.set $stream (i32.const 0)) (drop {})))",
            call("proxy_continue_stream 0")
        );
        complete(&format!(
            r#"(global $stream (mut i32) (i32.const 0)) (data (i32.const 0) "x-first{label}") {} {} {} {}"#,
            on("configure", &configure),
            on("request_headers", "(global.set $stream (local.get 0)) (return (i32.const 1))"),
            on("tick", &resume),
            on(
                "response_headers",
                &format!("(drop {})", call("proxy_add_header_map_value 2 0 7 7 1"))
            ),
        ))
    };
    let keys = "failStrategy: FAIL_OPEN, match: [{methods: [GET]}], \
        rollout: {steps: [{percent: 50, for: 1h}]}";
    for program in ENVOYS {
        let site = Site::start(program, &[("first", keys), ("auth", "")]);
        site.registry.push("first:latest", &pausing("b"));
        site.post("first", "refresh");
        site.post("first", "promote");
        site.registry.push("first:latest", &pausing("c"));
        site.post("first", "refresh");
        for label in ["b", "c"] {
            eventually(label, || {
                let response = site.get(&[]);
                assert_eq!(response.status, 401);
                (response.header("x-first") == Some(label)).then_some(())
            });
        }
    }
}

#[test]
#[ignore = "needs envoy: run scripts/test"]
fn a_secret_that_changes_during_a_canary_reaches_both_versions() {
    let (home, registry) = Home::with_registry(Auth::None);
    let url = registry.push("auth:latest", &echoing('1'));
    mount_key(&home, "secret-a");
    let keys = format!("{FROM_SECRET}, rollout: {{steps: [{{percent: 50, for: 1h}}]}}");
    declare(&home, &[auth(&url, &keys)], &format!("{GRPC}credentials: {{secretsDir: secrets}}"));
    let sidecar = home.serve("-c larder.yaml");
    let envoy = Envoy::start(&bootstrap(&home, ""));
    registry.push("auth:latest", &echoing('2'));
    post(&sidecar, "refresh");
    let await_both = |key: &str| {
        let labels = || (0..40).map(|_| envoy.get("/").header("x-plugin").unwrap().to_owned());
        let expected = BTreeSet::from([format!("1{key}"), format!("2{key}")]);
        eventually(key, || (BTreeSet::from_iter(labels()) == expected).then_some(()));
    };
    await_both("secret-a");
    mount_key(&home, "secret-b");
    await_both("secret-b");
    drop(sidecar);
    mount_key(&home, "secret-c");
    let _sidecar = home.serve("-c larder.yaml");
    await_both("secret-c");
}
