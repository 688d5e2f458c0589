//! Many pulls at once, and pulls that wait for others.

use futures_util::future::join_all;
use larder_testkit::{
    server::{Delivery, Gate, Response, Server},
    wasm::{padded, plugin},
};
use tokio::task::JoinHandle;

use crate::*;

fn patient_lab() -> Lab {
    let hour = Duration::from_secs(3600);
    Lab::with(Registry::start(Auth::None), |options| options.silence_timeout = hour)
}

fn start(fetcher: &Fetcher, url: &str) -> JoinHandle<Result<Answer, Error>> {
    let (fetcher, request) = (fetcher.clone(), request(url));
    tokio::spawn(async move { fetcher.fetch(&request).await })
}

fn push_many(lab: &Lab, count: usize, size: usize) -> Vec<String> {
    let push = |n| lab.registry.push(&format!("many:v{n}"), &padded(&format!("{n}"), size));
    (0..count).map(push).collect()
}

#[tokio::test]
async fn many_pulls_queue_and_a_stalled_host_holds_up_no_other() {
    let lab = patient_lab();
    let (urls, gate) = (push_many(&lab, 200, 10), lab.registry.hold_downloads());
    let pulls: Vec<_> = urls.iter().map(|url| start(&lab.fetcher, url)).collect();
    until("the host's limits are reached", || {
        lab.registry.count("/blobs/") == 6 && lab.registry.count("/manifests/") == 20
    })
    .await;
    let other_host = Server::start(|_| Response::new(200, plugin("other")));
    lab.pulls(&other_host.url("/a.wasm"), &plugin("other")).await;
    until("none counts as queued", || !urls.iter().any(|url| lab.fetcher.is_queued(&request(url))))
        .await;
    assert_eq!(lab.requests(), 26);
    gate.open();
    for pull in join_all(pulls).await {
        assert_eq!(pull.unwrap().unwrap().outcome, Outcome::Pulled);
    }
}

#[tokio::test]
async fn pulls_count_as_queued_for_as_long_as_downloads_move() {
    let lab = patient_lab();
    let urls = push_many(&lab, 30, 1 << 20);
    let slow = Delivery::Paced(200, Duration::from_millis(50));
    lab.registry.tamper("/blobs/", move |_, _, reply| reply.delivered(slow.clone()));
    let _pulls: Vec<_> = urls.iter().map(|url| start(&lab.fetcher, url)).collect();
    // Past the time for which a new pull counts as moving anyway.
    tokio::time::sleep(Duration::from_secs(4)).await;
    let queued = || urls.iter().filter(|url| lab.fetcher.is_queued(&request(url))).count();
    until("all but the six downloads are queued", || queued() == 24).await;
}

#[tokio::test]
async fn a_flood_of_lookups_is_refused_past_its_bound_and_keeps_no_other_caller_out() {
    let lab = patient_lab();
    lab.registry.tamper("/many/blobs/", |_, _, reply| {
        reply.delivered(Delivery::HeldAfter(0, Gate::default()))
    });
    let lookups = lab.fetcher.with_max_waiting(10);
    let flood = push_many(&lab, 97, 10).into_iter().map(|url| start(&lookups, &url));
    let (first, ..) = futures_util::future::select_all(flood).await;
    assert!(first.unwrap().unwrap_err().to_string().contains("96 others"));
    until("the lookups have their slots", || lab.registry.count("/blobs/") == 5).await;
    lab.pulls(&lab.registry.push("auth:v1", &plugin("v1")), &plugin("v1")).await;
}

#[tokio::test]
async fn a_restart_ends_a_stuck_pull_and_its_callers_get_the_new_result() {
    let lab = patient_lab();
    let (url, _gate) = (lab.registry.push("auth:v1", &plugin("v1")), lab.registry.hold_downloads());
    let stuck = start(&lab.fetcher, &url);
    until("the download starts", || lab.registry.count("/blobs/") == 1).await;
    lab.registry.stop_tampering();
    lab.fetcher.restart(&request(&url));
    assert_eq!(fs::read(stuck.await.unwrap().unwrap().module.path).unwrap(), plugin("v1"));
    assert_eq!(lab.registry.count("/blobs/"), 2);
}

#[tokio::test]
async fn a_restart_forgets_a_failure_but_not_a_rate_limit() {
    for (status, is_asked_again) in [(503, true), (429, false)] {
        let lab = Lab::new();
        let url = lab.registry.push("auth:v1", &plugin("v1"));
        lab.registry
            .tamper("", move |_, _, _| Response::new(status, "").with("retry-after", "200"));
        lab.fetch(&url, plain).await.unwrap_err();
        lab.registry.stop_tampering();
        lab.fetch(&url, plain).await.unwrap_err();
        lab.fetcher.restart(&request(&url));
        assert_eq!(lab.fetch(&url, plain).await.is_ok(), is_asked_again, "{status}");
    }
}

#[tokio::test]
async fn a_claim_whose_holder_only_waits_is_respected() {
    let lab = patient_lab();
    let (url, gate) = (lab.registry.push("auth:v1", &plugin("v1")), lab.registry.hold_downloads());
    let holder = start(&lab.fetcher, &url);
    until("the download starts", || lab.registry.count("/blobs/") == 1).await;
    let other_process = start(&fetcher(&lab.dir, &lab.options), &url);
    // Past the time after which a stopped holder is passed over.
    tokio::time::sleep(Duration::from_secs(7)).await;
    gate.open();
    holder.await.unwrap().unwrap();
    assert_eq!(other_process.await.unwrap().unwrap().outcome, Outcome::Hit);
    assert_eq!(lab.requests(), 2);
}

#[test]
fn stalled_downloads_leave_blocking_threads_for_a_hit() {
    let mut builder = tokio::runtime::Builder::new_current_thread();
    // One more than the downloads that may run at once.
    builder.enable_all().max_blocking_threads(17).build().unwrap().block_on(async {
        let lab = patient_lab();
        let url = lab.registry.push("auth:v1", &plugin("v1"));
        let digest = lab.pulls(&url, &plugin("v1")).await.module.digest;

        let hosts = [(); 4].map(|()| Registry::start(Auth::None));
        let mut options = lab.options.clone();
        for host in &hosts {
            options.registries.entry(host.host()).or_default().plain_http = true;
        }
        let fetcher = fetcher(&lab.dir, &options);
        let _gates = hosts.each_ref().map(Registry::hold_downloads);
        for host in &hosts {
            for n in 0..30 {
                let module = plugin(&format!("{} {n}", host.host()));
                start(&fetcher, &host.push(&format!("many:v{n}"), &module));
            }
        }
        let count = |part| hosts.iter().map(|host| host.count(part)).sum::<usize>();
        until("the limits are reached", || count("/blobs/") == 16 && count("/manifests/") == 80)
            .await;

        let hits = async { (fetcher.fetch(&request(&url)).await, fetcher.module(digest).await) };
        let (by_url, by_digest) =
            tokio::time::timeout(Duration::from_secs(60), hits).await.unwrap();
        assert_eq!((by_url.unwrap().outcome, by_digest.unwrap().digest), (Outcome::Hit, digest));
    });
}
