//! Hosts that are down, and hosts that only look so.

use futures_util::future::join_all;
use larder_testkit::{
    server::{Delivery, Response},
    wasm::plugin,
};

use crate::*;

async fn fetch_all(lab: &Lab, urls: &[String]) -> Vec<Result<Outcome, Code>> {
    let results = join_all(urls.iter().map(|url| lab.fetch(url, plain))).await;
    results.into_iter().map(|it| it.map(|it| it.outcome).map_err(|error| error.code())).collect()
}

/// `name` has `N` in place of a number.
fn push_many(lab: &Lab, name: &str, count: usize) -> Vec<String> {
    let names = (0..count).map(|number| name.replace('N', &number.to_string()));
    names.map(|name| lab.registry.push(&name, &plugin("v1"))).collect()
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
        let lab = Lab::with(Registry::start(auth), |options| {
            options.silence_timeout = Duration::from_secs(2)
        });
        let urls = push_many(&lab, name, 50);
        let cached = lab.registry.push("one:latest", &plugin("v1"));
        lab.pulls(&cached, &plugin("v1")).await;
        lab.requests();
        lab.registry.tamper(step, move |_, _, _| response.clone());
        for _ in 0..3 {
            assert_eq!(fetch_all(&lab, &urls).await, [Err(Code::Unavailable); 50]);
            lab.expect(&cached, plain, Outcome::Stale, &plugin("v1")).await;
        }
        let requests = lab.requests();
        assert!(requests <= 40, "{name}: {requests}");

        let recovery = lab.fetcher.next_recovery();
        lab.registry.stop_tampering();
        recovery.await;
        assert_eq!(fetch_all(&lab, &urls).await, [Ok(Outcome::Pulled); 50]);
    }))
    .await;
}

#[tokio::test]
async fn a_short_failure_of_the_whole_host_fails_no_pull() {
    let lab = Lab::new();
    let urls = push_many(&lab, "rN:v1", 30);
    lab.registry.tamper("", |seen, _, reply| if seen < 4 { Response::new(503, "") } else { reply });
    assert_eq!(fetch_all(&lab, &urls).await, [Ok(Outcome::Pulled); 30]);
}

#[tokio::test]
async fn broken_repositories_keep_no_healthy_one_out() {
    join_all(["broken:vN", "brokenN:v1"].map(async |name| {
        let lab = Lab::new();
        let (broken, healthy) = (push_many(&lab, name, 10), push_many(&lab, "healthyN:v1", 10));
        lab.registry.tamper("/broken", |_, _, _| Response::new(500, ""));
        assert_eq!(fetch_all(&lab, &broken).await, [Err(Code::Unavailable); 10]);
        assert_eq!(fetch_all(&lab, &healthy).await, [Ok(Outcome::Pulled); 10], "{name}");
    }))
    .await;
}

#[tokio::test]
async fn a_mirror_that_is_down_is_passed_over() {
    let mirror = Registry::start(Auth::None);
    mirror.tamper("", |_, _, _| Response::new(503, ""));
    let mut lab = Lab::new();
    lab.options.registries.entry(mirror.host()).or_default().plain_http = true;
    lab.configure(|entry| entry.mirrors = vec![mirror.host().parse().unwrap()]);
    assert_eq!(fetch_all(&lab, &push_many(&lab, "rN:v1", 50)).await, [Ok(Outcome::Pulled); 50]);
    assert!(mirror.count("") <= 40);
}
