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

async fn download_starts(lab: &Lab) {
    while lab.registry.count("/blobs/") == 0 {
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
        download_starts(&lab).await;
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
        () = download_starts(&lab) => {}
    }
    lab.pulls(&quick, &plugin("quick")).await;
    gate.open();
    lab.fetcher.settle().await;
    lab.expect(&slow, never, Outcome::Hit, &plugin("slow")).await;
}

#[tokio::test]
async fn a_flood_of_pulls_is_refused_past_its_bound_and_hits_go_on() {
    let lab = Lab::new();
    let cached = lab.registry.push("cached:v1", &plugin("v1"));
    lab.pulls(&cached, &plugin("v1")).await;
    lab.registry.tamper("", |_, _, reply| reply.delivered(Delivery::HeldAfter(0, Gate::default())));
    let urls: Vec<_> = (0..129)
        .map(|index| lab.registry.push(&format!("flood:v{index}"), &plugin("v2")))
        .collect();
    let (first, _, _waiting) =
        futures_util::future::select_all(urls.iter().map(|url| Box::pin(lab.fetch(url, plain))))
            .await;
    assert!(first.unwrap_err().to_string().contains("128 others"));
    lab.expect(&cached, plain, Outcome::Hit, &plugin("v1")).await;
}
