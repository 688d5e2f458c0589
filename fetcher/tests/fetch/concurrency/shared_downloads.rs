//! Callers that want the same module share one download.

use std::time::Duration;

use futures_util::future::join_all;
use larder_testkit::{
    archive::tar,
    digest,
    registry::TAR,
    server::{Delivery, Gate},
    wasm::{padded, plugin},
};

use crate::*;

/// Holds the first download until the gate opens.
fn hold_first_download(env: &TestEnv) -> Gate {
    let gate = Gate::default();
    let held = gate.clone();
    env.registry.tamper("/blobs/", move |seen, _, reply| match seen {
        0 => reply.delivered(Delivery::HeldAfter(100, held.clone())),
        _ => reply,
    });
    gate
}

async fn wait_for_download_starts(env: &TestEnv, count: usize) {
    while env.registry.count("/blobs/") < count {
        tokio::time::sleep(Duration::from_millis(2)).await;
    }
}

#[tokio::test]
async fn sixty_four_callers_cause_one_download() {
    let (env, module) =
        (TestEnv::with(Registry::start(Auth::Bearer), |_| {}), padded("v1", 300_000));
    let url = env.registry.push("auth:v1", &module);
    let answers = join_all((0..64).map(|_| env.fetch(&url, defaults))).await;
    assert!(
        answers
            .into_iter()
            .all(|answer| answer.unwrap().module.digest.to_string() == digest(&module))
    );
    assert_eq!(env.take_request_count(), 4);
}

#[tokio::test]
async fn different_urls_share_one_download_and_each_pin_is_checked_separately() {
    let (env, module) = (TestEnv::new(), padded("v1", 300_000));
    let layer = env.registry.blob(TAR, &tar(&[("plugin.wasm", &module)]));
    let urls = ["a:v1", "a:v2", "b:v1"].map(|name| {
        env.registry.push_image(name, std::slice::from_ref(&layer));
        env.registry.oci(name)
    });
    let others = join_all(urls.iter().map(|url| env.assert_pulled(url, &module)));
    let wrong = async {
        wait_for_download_starts(&env, 1).await;
        env.fetch(&urls[0], pinned(digest("other"), Policy::Always)).await
    };
    assert_eq!(tokio::join!(others, wrong).1.unwrap_err().code(), Code::ChecksumMismatch);
    assert_eq!(env.registry.count("/blobs/"), 1);
}

#[tokio::test]
async fn a_slow_pull_holds_up_no_other_and_outlives_its_caller() {
    let env = TestEnv::new();
    let [slow, quick] =
        ["slow", "quick"].map(|name| env.registry.push(&format!("{name}:v1"), &plugin(name)));
    let gate = hold_first_download(&env);
    tokio::select! {
        _ = env.fetch(&slow, defaults) => panic!("the download is held"),
        () = wait_for_download_starts(&env, 1) => {}
    }
    env.assert_pulled(&quick, &plugin("quick")).await;
    gate.open();
    env.fetcher.wait_for_downloads().await;
    env.assert_outcome(&slow, never, Outcome::Hit, &plugin("slow")).await;
}

#[tokio::test]
async fn a_caller_who_may_not_wait_gets_the_stale_copy() {
    let env = TestEnv::new();
    let url = env.registry.push("auth:latest", &plugin("v1"));
    env.assert_pulled(&url, &plugin("v1")).await;
    env.registry.push("auth:latest", &plugin("v2"));
    let (gate, hasty) = (env.registry.hold_downloads(), env.fetcher.with_max_waiting(0));
    let request = Request::new(url.parse().unwrap());
    tokio::select! {
        _ = hasty.fetch(&request) => {}
        () = wait_for_download_starts(&env, 2) => {}
    }
    let answer = hasty.fetch(&request).await.unwrap();
    assert_eq!(answer.outcome, Outcome::Stale);
    assert!(answer.failure.unwrap().to_string().contains("too many callers"));
    gate.open();
    env.fetcher.wait_for_downloads().await;
    env.assert_outcome(&url, never, Outcome::Hit, &plugin("v2")).await;
}

#[tokio::test]
async fn queuing_behind_slow_downloads_does_not_give_the_stale_copy() {
    let env = TestEnv::new();
    let push_all = |release: &str| -> Vec<_> {
        let modules = (0..7).map(|index| (index, padded(&format!("{release}{index}"), 9000)));
        modules
            .map(|(index, module)| {
                (env.registry.push(&format!("r{index}:latest"), &module), module)
            })
            .collect()
    };
    join_all(push_all("old").iter().map(|(url, module)| env.assert_pulled(url, module))).await;

    // Six slow downloads use all of the host's permits, for longer than a caller waits for a
    // stalled pull.
    let new = push_all("new");
    env.registry.tamper("/blobs/", |seen, _, reply| match seen {
        0..6 => reply.delivered(Delivery::Paced(200, Duration::from_millis(100))),
        _ => reply,
    });
    let other_process = async {
        while env.registry.count("/r0/manifests/") < 2 {
            tokio::time::sleep(Duration::from_millis(2)).await;
        }
        fetcher(&env.dir, &env.options).fetch(&Request::new(new[0].0.parse().unwrap())).await
    };
    let (_, answer) = tokio::join!(
        join_all(new.iter().map(|(url, module)| env.assert_pulled(url, module))),
        other_process
    );
    assert_eq!(answer.unwrap().module.digest.to_string(), digest(&new[0].1));
}
