//! Many pulls at once, and pulls that wait for others.

use futures_util::future::join_all;
use larder_testkit::{
    server::{Delivery, Gate, Response, Server},
    wasm::{padded, plugin},
};
use tokio::task::JoinHandle;

use crate::*;

/// An environment in which a stalled download does not time out during the test.
fn env_with_long_timeout() -> TestEnv {
    let hour = Duration::from_secs(3600);
    TestEnv::with(Registry::start(Auth::None), |options| options.silence_timeout = hour)
}

fn spawn_fetch(fetcher: &Fetcher, url: &str) -> JoinHandle<Result<Answer, Error>> {
    let (fetcher, request) = (fetcher.clone(), request(url));
    tokio::spawn(async move { fetcher.fetch(&request).await })
}

fn push_many(env: &TestEnv, count: usize, size: usize) -> Vec<String> {
    let push = |n| env.registry.push(&format!("many:v{n}"), &padded(&format!("{n}"), size));
    (0..count).map(push).collect()
}

#[tokio::test]
async fn many_pulls_queue_and_a_stalled_host_holds_up_no_other() {
    let env = env_with_long_timeout();
    let (urls, gate) = (push_many(&env, 200, 10), env.registry.hold_downloads());
    let pulls: Vec<_> = urls.iter().map(|url| spawn_fetch(&env.fetcher, url)).collect();
    wait_until("the host's limits are reached", || {
        env.registry.count("/blobs/") == 6 && env.registry.count("/manifests/") == 20
    })
    .await;
    let other_host = Server::start(|_| Response::new(200, plugin("other")));
    env.assert_pulled(&other_host.url("/a.wasm"), &plugin("other")).await;
    wait_until("none counts as queued", || {
        !urls.iter().any(|url| env.fetcher.is_queued(&request(url)))
    })
    .await;
    assert_eq!(env.take_request_count(), 26);
    gate.open();
    for pull in join_all(pulls).await {
        assert_eq!(pull.unwrap().unwrap().outcome, Outcome::Pulled);
    }
}

#[tokio::test]
async fn pulls_count_as_queued_while_other_downloads_make_progress() {
    let env = env_with_long_timeout();
    let urls = push_many(&env, 30, 1 << 20);
    let slow = Delivery::Paced(200, Duration::from_millis(50));
    env.registry.tamper("/blobs/", move |_, _, reply| reply.delivered(slow.clone()));
    let _pulls: Vec<_> = urls.iter().map(|url| spawn_fetch(&env.fetcher, url)).collect();
    // A new pull counts as making progress for its first seconds, so wait until those are over.
    tokio::time::sleep(Duration::from_secs(4)).await;
    let queued = || urls.iter().filter(|url| env.fetcher.is_queued(&request(url))).count();
    wait_until("all but the six downloads are queued", || queued() == 24).await;
}

#[tokio::test]
async fn lookups_over_the_limit_are_refused_and_block_no_other_caller() {
    let env = env_with_long_timeout();
    env.registry.tamper("/many/blobs/", |_, _, reply| {
        reply.delivered(Delivery::HeldAfter(0, Gate::default()))
    });
    let lookups = env.fetcher.with_max_waiting(10);
    let flood = push_many(&env, 97, 10).into_iter().map(|url| spawn_fetch(&lookups, &url));
    let (first, ..) = futures_util::future::select_all(flood).await;
    assert!(first.unwrap().unwrap_err().to_string().contains("96 others"));
    wait_until("the lookups have their slots", || env.registry.count("/blobs/") == 5).await;
    env.assert_pulled(&env.registry.push("auth:v1", &plugin("v1")), &plugin("v1")).await;
}

#[tokio::test]
async fn restarting_a_stuck_pull_gives_its_callers_the_new_result() {
    let env = env_with_long_timeout();
    let (url, _gate) = (env.registry.push("auth:v1", &plugin("v1")), env.registry.hold_downloads());
    let stuck = spawn_fetch(&env.fetcher, &url);
    wait_until("the download starts", || env.registry.count("/blobs/") == 1).await;
    env.registry.stop_tampering();
    env.fetcher.restart(&request(&url));
    assert_eq!(fs::read(stuck.await.unwrap().unwrap().module.path).unwrap(), plugin("v1"));
    assert_eq!(env.registry.count("/blobs/"), 2);
}

#[tokio::test]
async fn restarting_a_pull_forgets_a_failure_but_not_a_rate_limit() {
    for (status, is_asked_again) in [(503, true), (429, false)] {
        let env = TestEnv::new();
        let url = env.registry.push("auth:v1", &plugin("v1"));
        env.registry
            .tamper("", move |_, _, _| Response::new(status, "").with("retry-after", "200"));
        env.fetch(&url, defaults).await.unwrap_err();
        env.registry.stop_tampering();
        env.fetch(&url, defaults).await.unwrap_err();
        env.fetcher.restart(&request(&url));
        assert_eq!(env.fetch(&url, defaults).await.is_ok(), is_asked_again, "{status}");
    }
}

#[tokio::test]
async fn a_download_lock_is_respected_while_its_holder_waits_for_the_registry() {
    let env = env_with_long_timeout();
    let (url, gate) = (env.registry.push("auth:v1", &plugin("v1")), env.registry.hold_downloads());
    let holder = spawn_fetch(&env.fetcher, &url);
    wait_until("the download starts", || env.registry.count("/blobs/") == 1).await;
    let other_process = spawn_fetch(&fetcher(&env.dir, &env.options), &url);
    // Wait longer than it takes to give up on a lock whose process has stopped.
    tokio::time::sleep(Duration::from_secs(7)).await;
    gate.open();
    holder.await.unwrap().unwrap();
    assert_eq!(other_process.await.unwrap().unwrap().outcome, Outcome::Hit);
    assert_eq!(env.take_request_count(), 2);
}

#[test]
fn stalled_downloads_leave_blocking_threads_for_a_hit() {
    let mut builder = tokio::runtime::Builder::new_current_thread();
    // One more than the downloads that may run at once.
    builder.enable_all().max_blocking_threads(17).build().unwrap().block_on(async {
        let env = env_with_long_timeout();
        let url = env.registry.push("auth:v1", &plugin("v1"));
        let digest = env.assert_pulled(&url, &plugin("v1")).await.module.digest;

        let hosts = [(); 4].map(|()| Registry::start(Auth::None));
        let mut options = env.options.clone();
        for host in &hosts {
            options.registries.entry(host.host()).or_default().plain_http = true;
        }
        let fetcher = fetcher(&env.dir, &options);
        let _gates = hosts.each_ref().map(Registry::hold_downloads);
        for host in &hosts {
            for n in 0..30 {
                let module = plugin(&format!("{} {n}", host.host()));
                spawn_fetch(&fetcher, &host.push(&format!("many:v{n}"), &module));
            }
        }
        let count = |part| hosts.iter().map(|host| host.count(part)).sum::<usize>();
        wait_until("the limits are reached", || {
            count("/blobs/") == 16 && count("/manifests/") == 80
        })
        .await;

        let hits = async { (fetcher.fetch(&request(&url)).await, fetcher.module(digest).await) };
        let (by_url, by_digest) =
            tokio::time::timeout(Duration::from_secs(60), hits).await.unwrap();
        assert_eq!((by_url.unwrap().outcome, by_digest.unwrap().digest), (Outcome::Hit, digest));
    });
}
