//! Responses that arrive more slowly than the minimum rate.

use futures_util::future::join_all;
use larder_testkit::{
    server::{Delivery, Response, Server},
    wasm::{padded, plugin},
};

use crate::*;

const PAUSE: Duration = Duration::from_millis(100);

fn env_with_timeout(timeout: Duration) -> TestEnv {
    TestEnv::with(Registry::start(Auth::Bearer), |options| options.silence_timeout = timeout)
}

#[tokio::test]
async fn a_response_that_is_too_slow_fails_at_every_step_of_a_pull() {
    let (body, head) = (Delivery::Paced(1, PAUSE), Delivery::PacedHead(PAUSE));
    let cases = [
        ("/token", &body, "too slowly"),
        ("/manifests/", &body, "too slowly"),
        ("/blobs/", &body, "too slowly"),
        ("/blobs/", &head, "silent"),
    ];
    join_all(cases.map(async |(step, delivery, words)| {
        let (env, delivery) = (env_with_timeout(10 * PAUSE), delivery.clone());
        env.registry.tamper(step, move |_, _, reply| reply.delivered(delivery.clone()));
        let url = env.registry.push("auth:v1", &plugin("v1"));
        let error = env.fetch(&url, defaults).await.unwrap_err();
        assert!(error.code() == Code::Unavailable && error.to_string().contains(words), "{error}");
    }))
    .await;
}

#[tokio::test]
async fn downloads_below_the_minimum_rate_give_way_and_one_above_it_finishes() {
    let (env, module) = (env_with_timeout(40 * PAUSE), padded("v1", 55_000));
    let served = module.clone();
    let web = Server::start(move |request| {
        let size = if request.path == "/slow.wasm" { 1100 } else { 1 };
        Response::ranged(request, &served)
            .with("etag", "\"a\"")
            .delivered(Delivery::Paced(size, PAUSE))
    });
    let trickles = (0..6).map(async |index| {
        let error =
            env.fetch(&web.url(&format!("/trickle{index}.wasm")), defaults).await.unwrap_err();
        assert!(error.to_string().contains("too slowly"), "{error}");
    });
    let slow = async {
        wait_until("the trickles have begun", || web.count("/trickle") >= 6).await;
        env.assert_pulled(&web.url("/slow.wasm"), &module).await
    };
    tokio::join!(join_all(trickles), slow);
    assert_eq!(web.count("/trickle"), 12);
}
