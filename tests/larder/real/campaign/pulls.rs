//! Pulls that are numerous, slow or frozen. Each case needs its own set-up.

use larder_testkit::{
    process::Process,
    server::{Delivery, Response},
    wasm::{padded, plugin},
};

use super::*;
use crate::plugins::{auth, await_state, await_status, declare};

/// Declares that many plugins, each with a repository of its own, and returns their names.
fn declare_many(home: &Home, registry: &Registry, count: usize) -> Vec<String> {
    let names: Vec<_> = (0..count).map(|number| format!("p{number}")).collect();
    let fields = |name: &String| {
        format!("name: {name}, url: '{}'", registry.push(&format!("{name}:v1"), &plugin("v1")))
    };
    declare(home, &names.iter().map(fields).collect::<Vec<_>>(), "");
    names
}

#[test]
fn two_hundred_plugins_start_on_a_cold_cache_with_no_failed_pull() {
    let (home, registry) = Home::with_registry(Auth::None);
    let names = declare_many(&home, &registry, 200);
    let sidecar = home.serve("--config larder.yaml");
    // The trials come in any order, and on a busy machine one plugin may wait minutes for its turn.
    let published = || sidecar.process.log().matches(r#""cause":"wanted""#).count();
    for count in 1..=names.len() {
        eventually("another plugin is published", || (published() >= count).then_some(()));
    }
    for name in names {
        await_state(&sidecar, &name, "ready", Some(&plugin("v1")));
    }
    assert!(!sidecar.process.log().contains("unavailable"), "{}", sidecar.process.log());
    assert_eq!(registry.count("/manifests/"), 200);
}

#[test]
fn warm_takes_a_thousand_urls_with_few_file_descriptors() {
    let (home, registry) = Home::with_registry(Auth::None);
    let urls = (0..1000).map(|n| registry.push(&format!("p:v{n}"), &plugin(&n.to_string())));
    let mut warm = home.command("sh");
    warm.args(["-c", r#"ulimit -n 256 && exec "$0" warm "$@""#, env!("CARGO_BIN_EXE_larder")]);
    CommandOutput::from(warm.args(urls).output().unwrap()).exits(0);
    assert_eq!(registry.count("/blobs/"), 1000);
}

#[test]
fn a_very_slow_download_is_abandoned_and_retried() {
    let (home, registry) = Home::with_registry(Auth::None);
    let module = padded("v1", 10_000);
    let trickle = Delivery::Paced(1, Duration::from_millis(100));
    registry.tamper("/blobs/", move |_, _, reply| reply.delivered(trickle.clone()));
    declare(&home, &[auth(&registry.push("auth:v1", &module), "")], "silenceTimeout: 1s");
    let sidecar = home.serve("--config larder.yaml");
    await_status(&sidecar, "auth", |status| status["error"].to_string().contains("too slowly"));
    registry.stop_tampering();
    await_state(&sidecar, "auth", "ready", Some(&module));
}

#[test]
fn fifty_plugins_send_few_requests_to_a_registry_that_is_down_and_recover_with_it() {
    let (home, registry) = Home::with_registry(Auth::Bearer);
    let names = declare_many(&home, &registry, 50);
    home.write(
        ".docker/config.json",
        larder_testkit::docker_config(&registry.host(), larder_testkit::PASSWORD),
    );
    registry.tamper("", |_, _, _| Response::new(503, ""));
    let sidecar = home.serve("--config larder.yaml");
    for name in &names {
        await_status(&sidecar, name, |status| status["error"].to_string().contains("503"));
    }
    assert!(registry.count("") <= 60, "{}", registry.count(""));
    registry.stop_tampering();
    for name in &names {
        await_state(&sidecar, name, "ready", Some(&plugin("v1")));
    }
}

#[test]
fn another_process_takes_over_the_pull_of_a_stopped_one() {
    let (home, registry) = Home::with_registry(Auth::None);
    let (url, _gate) = (registry.push("auth:v1", &plugin("v1")), registry.hold_downloads());
    let holder = Process::spawn(&mut home.larder(&format!("warm {url}")));
    registry.await_request("/blobs/");
    holder.signal("STOP");
    registry.stop_tampering();
    assert!(Process::spawn(&mut home.larder(&format!("warm {url}"))).wait().success());
}
