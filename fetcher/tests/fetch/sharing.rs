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
fn hold_first_download(lab: &Lab) -> Gate {
    let gate = Gate::default();
    let held = gate.clone();
    lab.registry.tamper("/blobs/", move |seen, _, reply| match seen {
        0 => reply.delivered(Delivery::HeldAfter(100, held.clone())),
        _ => reply,
    });
    gate
}

async fn downloads_start(lab: &Lab, count: usize) {
    while lab.registry.count("/blobs/") < count {
        tokio::time::sleep(Duration::from_millis(2)).await;
    }
}

#[tokio::test]
async fn sixty_four_callers_cause_one_download() {
    let (lab, module) = (Lab::with(Registry::start(Auth::Bearer), |_| {}), padded("v1", 300_000));
    let url = lab.registry.push("auth:v1", &module);
    let answers = join_all((0..64).map(|_| lab.fetch(&url, plain))).await;
    assert!(
        answers
            .into_iter()
            .all(|answer| answer.unwrap().module.digest.to_string() == digest(&module))
    );
    assert_eq!(lab.requests(), 4);
}

#[tokio::test]
async fn different_names_and_pins_share_the_download_but_not_the_verdict() {
    let (lab, module) = (Lab::new(), padded("v1", 300_000));
    let layer = lab.registry.blob(TAR, &tar(&[("plugin.wasm", &module)]));
    let urls = ["a:v1", "a:v2", "b:v1"].map(|name| {
        lab.registry.push_image(name, std::slice::from_ref(&layer));
        lab.registry.oci(name)
    });
    let others = join_all(urls.iter().map(|url| lab.pulls(url, &module)));
    let wrong = async {
        downloads_start(&lab, 1).await;
        lab.fetch(&urls[0], pinned(digest("other"), Policy::Always)).await
    };
    assert_eq!(tokio::join!(others, wrong).1.unwrap_err().code(), Code::ChecksumMismatch);
    assert_eq!(lab.registry.count("/blobs/"), 1);
}

#[tokio::test]
async fn a_slow_pull_holds_up_no_other_and_outlives_its_caller() {
    let lab = Lab::new();
    let [slow, quick] =
        ["slow", "quick"].map(|name| lab.registry.push(&format!("{name}:v1"), &plugin(name)));
    let gate = hold_first_download(&lab);
    tokio::select! {
        _ = lab.fetch(&slow, plain) => panic!("the download is held"),
        () = downloads_start(&lab, 1) => {}
    }
    lab.pulls(&quick, &plugin("quick")).await;
    gate.open();
    lab.fetcher.wait_for_downloads().await;
    lab.expect(&slow, never, Outcome::Hit, &plugin("slow")).await;
}

#[tokio::test]
async fn a_caller_who_may_not_wait_gets_the_stale_copy() {
    let lab = Lab::new();
    let url = lab.registry.push("auth:latest", &plugin("v1"));
    lab.pulls(&url, &plugin("v1")).await;
    lab.registry.push("auth:latest", &plugin("v2"));
    let (gate, hasty) = (lab.registry.hold_downloads(), lab.fetcher.with_max_waiting(0));
    let request = Request::new(url.parse().unwrap());
    tokio::select! {
        _ = hasty.fetch(&request) => {}
        () = downloads_start(&lab, 2) => {}
    }
    let answer = hasty.fetch(&request).await.unwrap();
    assert_eq!(answer.outcome, Outcome::Stale);
    assert!(answer.failure.unwrap().to_string().contains("too many callers"));
    gate.open();
    lab.fetcher.wait_for_downloads().await;
    lab.expect(&url, never, Outcome::Hit, &plugin("v2")).await;
}

#[tokio::test]
async fn queuing_behind_moving_downloads_is_no_outage() {
    let lab = Lab::new();
    let push_all = |release: &str| -> Vec<_> {
        let modules = (0..7).map(|index| (index, padded(&format!("{release}{index}"), 9000)));
        modules
            .map(|(index, module)| {
                (lab.registry.push(&format!("r{index}:latest"), &module), module)
            })
            .collect()
    };
    join_all(push_all("old").iter().map(|(url, module)| lab.pulls(url, module))).await;

    // Six take every slot for longer than callers otherwise wait.
    let new = push_all("new");
    lab.registry.tamper("/blobs/", |seen, _, reply| match seen {
        0..6 => reply.delivered(Delivery::Paced(200, Duration::from_millis(100))),
        _ => reply,
    });
    let other_process = async {
        while lab.registry.count("/r0/manifests/") < 2 {
            tokio::time::sleep(Duration::from_millis(2)).await;
        }
        fetcher(&lab.dir, &lab.options).fetch(&Request::new(new[0].0.parse().unwrap())).await
    };
    let (_, answer) = tokio::join!(
        join_all(new.iter().map(|(url, module)| lab.pulls(url, module))),
        other_process
    );
    assert_eq!(answer.unwrap().module.digest.to_string(), digest(&new[0].1));
}
