//! Hosts that are down, and hosts that fail only briefly or for some repositories.

use futures_util::future::join_all;
use larder_testkit::{
    server::{Delivery, Response},
    wasm::plugin,
};

use crate::*;

async fn fetch_all(env: &TestEnv, urls: &[String]) -> Vec<Result<Outcome, Code>> {
    let results = join_all(urls.iter().map(|url| env.fetch(url, defaults))).await;
    results.into_iter().map(|it| it.map(|it| it.outcome).map_err(|error| error.code())).collect()
}

/// Pushes `count` images, with a number in place of the `N` in `name`. Returns their URLs.
fn push_many(env: &TestEnv, name: &str, count: usize) -> Vec<String> {
    let names = (0..count).map(|number| name.replace('N', &number.to_string()));
    names.map(|name| env.registry.push(&name, &plugin("v1"))).collect()
}

#[tokio::test]
async fn a_host_that_is_down_gets_few_requests_and_its_return_is_noticed() {
    let failing = Response::new(503, "");
    let cases = [
        (Auth::None, "rN:latest", "", failing.clone()),
        (Auth::None, "one:vN", "", failing.clone()),
        (Auth::Bearer, "rN:latest", "", failing.clone().delivered(Delivery::Nothing)),
        (
            Auth::None,
            "rN:latest",
            "",
            failing.delivered(Delivery::PacedHead(Duration::from_secs(5))),
        ),
    ];
    join_all(cases.map(async |(auth, name, step, response)| {
        let env = TestEnv::with(Registry::start(auth), |options| {
            options.silence_timeout = Duration::from_secs(2)
        });
        let urls = push_many(&env, name, 50);
        let cached = env.registry.push("one:latest", &plugin("v1"));
        env.assert_pulled(&cached, &plugin("v1")).await;
        env.take_request_count();
        env.registry.tamper(step, move |_, _, _| response.clone());
        for _ in 0..3 {
            assert_eq!(fetch_all(&env, &urls).await, [Err(Code::Unavailable); 50]);
            env.assert_outcome(&cached, defaults, Outcome::Stale, &plugin("v1")).await;
        }
        let requests = env.take_request_count();
        assert!(requests <= 40, "{name}: {requests}");

        let recovery = env.fetcher.next_recovery();
        env.registry.stop_tampering();
        recovery.await;
        // Other pulls wait only a second for a probe, so the probe goes alone.
        env.assert_pulled(&urls[0], &plugin("v1")).await;
        assert_eq!(fetch_all(&env, &urls[1..]).await, [Ok(Outcome::Pulled); 49]);
    }))
    .await;
}

#[tokio::test]
async fn a_short_failure_of_the_whole_host_fails_no_pull() {
    let env = TestEnv::new();
    let urls = push_many(&env, "rN:v1", 30);
    env.registry.tamper("", |seen, _, reply| if seen < 4 { Response::new(503, "") } else { reply });
    assert_eq!(fetch_all(&env, &urls).await, [Ok(Outcome::Pulled); 30]);
}

#[tokio::test]
async fn broken_repositories_do_not_block_healthy_ones_on_the_same_host() {
    join_all(["broken:vN", "brokenN:v1"].map(async |name| {
        let env = TestEnv::new();
        let (broken, healthy) = (push_many(&env, name, 10), push_many(&env, "healthyN:v1", 10));
        // A first request that came after the outage had begun would use up the probe for new paths.
        let (release, held) = std::sync::mpsc::channel::<()>();
        env.registry.tamper("/broken", move |_, _, _| {
            let _ = held.recv();
            Response::new(500, "")
        });
        let answer = async {
            wait_until("all ten have asked", || env.registry.count("/broken") >= 10).await;
            drop(release);
        };
        assert_eq!(tokio::join!(fetch_all(&env, &broken), answer).0, [Err(Code::Unavailable); 10]);
        assert_eq!(fetch_all(&env, &healthy).await, [Ok(Outcome::Pulled); 10], "{name}");
    }))
    .await;
}

#[tokio::test]
async fn a_mirror_that_is_down_is_passed_over() {
    let mirror = Registry::start(Auth::None);
    mirror.tamper("", |_, _, _| Response::new(503, ""));
    let mut env = TestEnv::new();
    env.options.registries.entry(mirror.host()).or_default().plain_http = true;
    env.configure_registry(|entry| entry.mirrors = vec![mirror.host().parse().unwrap()]);
    assert_eq!(fetch_all(&env, &push_many(&env, "rN:v1", 50)).await, [Ok(Outcome::Pulled); 50]);
    assert!(mirror.count("") <= 40);
}
