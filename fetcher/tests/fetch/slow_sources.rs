//! The floor on the rate.

use futures_util::future::join_all;
use larder_testkit::{
    server::{Delivery, Response, Server},
    wasm::{padded, plugin},
};

use crate::*;

const PAUSE: Duration = Duration::from_millis(100);

fn hasty_lab() -> Lab {
    Lab::with(Registry::start(Auth::Bearer), |options| options.silence_timeout = 10 * PAUSE)
}

#[tokio::test]
async fn a_trickle_ends_at_every_step() {
    let (body, head) = (Delivery::Paced(1, PAUSE), Delivery::PacedHead(PAUSE));
    let cases = [
        ("/token", &body, "too slowly"),
        ("/manifests/", &body, "too slowly"),
        ("/blobs/", &body, "too slowly"),
        ("/blobs/", &head, "silent"),
    ];
    join_all(cases.map(async |(step, delivery, words)| {
        let (lab, delivery) = (hasty_lab(), delivery.clone());
        lab.registry.tamper(step, move |_, _, reply| reply.delivered(delivery.clone()));
        let url = lab.registry.push("auth:v1", &plugin("v1"));
        let error = lab.fetch(&url, plain).await.unwrap_err();
        assert!(error.code() == Code::Unavailable && error.to_string().contains(words), "{error}");
    }))
    .await;
}

#[tokio::test]
async fn trickles_free_their_slots_and_a_slow_link_finishes() {
    let (lab, module) = (hasty_lab(), padded("v1", 30_000));
    let served = module.clone();
    let web = Server::start(move |request| {
        let size = if request.path == "/slow.wasm" { 1100 } else { 1 };
        Response::ranged(request, &served)
            .with("etag", "\"a\"")
            .delivered(Delivery::Paced(size, PAUSE))
    });
    let trickles = (0..6).map(async |index| {
        let error = lab.fetch(&web.url(&format!("/trickle{index}.wasm")), plain).await.unwrap_err();
        assert!(error.to_string().contains("too slowly"), "{error}");
    });
    let slow = async {
        until("the trickles have begun", || web.count("/trickle") >= 6).await;
        lab.pulls(&web.url("/slow.wasm"), &module).await
    };
    tokio::join!(join_all(trickles), slow);
    assert_eq!(web.count("/trickle"), 12);
}
