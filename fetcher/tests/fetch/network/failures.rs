//! Errors, broken downloads and wrong bytes from a registry, and which of them are retried.

use std::time::Duration;

use larder_fetcher::Outcome::*;
use larder_testkit::{
    archive::{gzip, tar},
    digest,
    registry::{TAR, WASM, error},
    server::{Delivery, Gate, Response, Server},
    wasm::{padded, plugin},
};
use serde_json::json;

use crate::*;

/// The `Range` headers that the registry got since its requests were last taken.
fn take_range_headers(env: &TestEnv) -> Vec<String> {
    env.registry
        .take_requests()
        .iter()
        .filter_map(|request| request.header("range"))
        .map(Into::into)
        .collect()
}

#[tokio::test]
async fn temporary_failures_at_each_step_are_retried() {
    for (step, status) in [
        ("/token", 500),
        ("/manifests/", 429),
        ("/blobs/", 408),
        ("/blobs/", 522),
        ("/manifests/", 0),
    ] {
        let env = TestEnv::with(Registry::start(Auth::Bearer), |_| {});
        env.registry.tamper(step, move |seen, _, reply| match (seen, status) {
            (0, 0) => reply.delivered(Delivery::Nothing),
            (0, _) => Response::new(status, ""),
            _ => reply,
        });
        env.assert_pulled(&env.registry.push("auth:v1", &plugin("v1")), &plugin("v1")).await;
    }
}

#[tokio::test]
async fn a_failing_source_gets_five_attempts_and_a_missing_one_gets_one() {
    let env = TestEnv::new();
    env.assert_fails(
        &env.registry.oci("auth:gone"),
        defaults,
        Code::NotFound,
        &["manifest", "404", "manifest unknown"],
    )
    .await;
    assert_eq!(env.registry.count("/manifests/"), 1);
    env.take_request_count();
    env.registry.tamper("", |_, _, _| Response::new(503, ""));
    env.assert_fails(
        &env.registry.oci("auth:v1"),
        defaults,
        Code::Unavailable,
        &["503", "5 attempts"],
    )
    .await;
    assert_eq!(env.take_request_count(), 5);
}

#[tokio::test]
async fn after_a_429_no_url_of_the_host_is_asked_and_cached_copies_are_served() {
    // The token expires at once, so that every step is taken again.
    let short_lived = |reply: Response| {
        Response::new(200, json!({"token": reply.json()["token"], "expires_in": 1e-6}).to_string())
    };
    for (step, retry_after, refused, words) in [
        ("/manifests/", Some("3600"), 1, "left alone for 3"),
        ("/token", Some("3600"), 1, "left alone for 3"),
        ("/blobs/", Some("3600"), 1, "left alone for 3"),
        ("/manifests/", None, 3, "left alone for"),
    ] {
        let env = TestEnv::with(Registry::start(Auth::Bearer), |_| {});
        env.registry.tamper("/token", move |_, _, reply| short_lived(reply));
        let cached = env.registry.push("auth:latest", &plugin("v1"));
        env.assert_pulled(&cached, &plugin("v1")).await;
        let new = env.registry.push("auth:v2", &plugin("v2"));
        env.registry.tamper(step, move |_, _, _| {
            let limited = error(429, "TOOMANYREQUESTS", "slow down");
            retry_after.into_iter().fold(limited, |reply, time| reply.with("retry-after", time))
        });
        env.take_request_count();
        env.assert_fails(&new, defaults, Code::Unavailable, &["429", words]).await;
        assert_eq!(env.registry.count(step), refused, "{step}");

        env.take_request_count();
        for round in 0..20 {
            env.assert_outcome(&cached, defaults, Stale, &plugin("v1")).await;
            let other = env.registry.oci(&format!("other{round}:v1"));
            env.assert_fails(&other, defaults, Code::Unavailable, &["429", words]).await;
        }
        assert_eq!(env.take_request_count(), 0, "{step}");

        let web = Server::start(|_| Response::new(200, plugin("web")));
        env.assert_pulled(&web.url("/a.wasm"), &plugin("web")).await;
    }
}

#[tokio::test]
async fn a_412_is_a_refusal_that_quotes_the_registrys_reason() {
    let env = TestEnv::new();
    let url = env.registry.push("auth:latest", &plugin("v1"));
    env.assert_pulled(&url, &plugin("v1")).await;
    env.registry
        .tamper("", |_, _, _| error(412, "PROJECTPOLICYVIOLATION", "it has 3 vulnerabilities"));
    let message = env
        .assert_fails(&url, defaults, Code::AccessDenied, &["412", "policy", "vulnerabilities"])
        .await;
    assert!(!message.contains("login"), "{message}");
}

#[tokio::test]
async fn a_disk_that_fails_without_being_full_is_a_disk_error() {
    let env = TestEnv::new();
    env.write("cache", "a file in the folder's place");
    let error =
        env.fetch(&env.registry.push("auth:v1", &plugin("v1")), defaults).await.unwrap_err();
    assert_eq!(error.code(), Code::DiskError, "{error}");
}

#[tokio::test]
async fn outages_give_the_stale_copy_and_refusals_do_not() {
    let mut env = TestEnv::new();
    let url = env.registry.push("auth:latest", &plugin("v1"));
    env.assert_pulled(&url, &plugin("v1")).await;
    for (status, code) in
        [(401, Code::AccessDenied), (403, Code::AccessDenied), (404, Code::NotFound)]
    {
        env.registry.tamper("", move |_, _, _| Response::new(status, ""));
        env.assert_fails(&url, defaults, code, &[&status.to_string()]).await;
    }

    env.registry.tamper("", |_, _, _| Response::new(200, LOGIN_PAGE));
    env.assert_outcome(&url, defaults, Stale, &plugin("v1")).await;
    env.registry.stop_tampering();
    while env.fetch(&url, defaults).await.unwrap().outcome != Revalidated {
        tokio::time::sleep(Duration::from_millis(50)).await;
    }

    env.options.stale_if_error = false;
    env.restart();
    env.registry.tamper("", |_, _, _| Response::new(200, LOGIN_PAGE));
    env.assert_fails(&url, defaults, Code::Unavailable, &["HTML"]).await;
}

#[tokio::test]
async fn a_stalled_download_gives_the_stale_copy_and_finishes_in_the_background() {
    let env = TestEnv::with(Registry::start(Auth::None), |options| {
        options.silence_timeout = Duration::from_secs(3600)
    });
    let url = env.registry.push("auth:latest", &plugin("v1"));
    env.assert_pulled(&url, &plugin("v1")).await;
    env.registry.push("auth:latest", &plugin("v2"));
    let gate = env.registry.hold_downloads();
    env.take_request_count();
    for _ in 0..20 {
        env.assert_outcome(&url, defaults, Stale, &plugin("v1")).await;
    }
    // All twenty fetches share one HEAD, one GET of the manifest and one GET of the layer.
    assert_eq!(env.take_request_count(), 3);
    gate.open();
    env.fetcher.wait_for_downloads().await;
    env.assert_outcome(&url, never, Hit, &plugin("v2")).await;
}

#[tokio::test]
async fn a_stalled_download_is_retried_and_a_slow_one_is_not() {
    let env = TestEnv::with(Registry::start(Auth::None), |options| {
        options.silence_timeout = Duration::from_secs(1)
    });
    let module = padded("v1", 30_000);
    env.registry.tamper("/blobs/", |_, request, reply| match request.header("range") {
        None => reply.delivered(Delivery::HeldAfter(1000, Gate::default())),
        Some(_) => reply.delivered(Delivery::Paced(1000, Duration::from_millis(50))),
    });
    env.assert_pulled(&env.registry.push("auth:v1", &module), &module).await;
    assert_eq!(take_range_headers(&env)[0], "bytes=1000-");
}

#[tokio::test]
async fn a_cut_download_resumes_or_starts_over() {
    let module = padded("v1", 100_000);
    let layer = gzip(&tar(&[("plugin.wasm", &module)]));
    for style in ["resumes", "unframed", "ignores the range", "another range", "416"] {
        let (env, whole) = (TestEnv::new(), layer.clone());
        env.registry.push_image("auth:v1", &[env.registry.blob(TAR, &layer)]);
        env.registry.tamper("/blobs/", move |seen, _, reply| match (seen, style) {
            (0, "unframed") => reply.delivered(Delivery::UnframedCutAfter(30_000)),
            (0, _) => reply.delivered(Delivery::CutAfter(30_000)),
            (1, "ignores the range") => Response::new(200, whole.clone()),
            (1, "another range") => {
                Response::new(206, &whole[5..]).with("content-range", "bytes 5-9/*")
            }
            (1, "416") => Response::new(416, ""),
            _ => reply,
        });
        env.assert_pulled(&env.registry.oci("auth:v1"), &module).await;
        assert_eq!(take_range_headers(&env), ["bytes=30000-"], "{style}");
    }
}

#[tokio::test]
async fn a_download_that_is_always_cut_early_is_given_up() {
    let env = TestEnv::new();
    env.assert_pulled(&env.registry.push("auth:v0", &plugin("v0")), &plugin("v0")).await;
    env.registry.tamper("/blobs/", |_, _, reply| reply.delivered(Delivery::CutAfter(10)));
    env.assert_fails(
        &env.registry.push("auth:v1", &plugin("v1")),
        defaults,
        Code::Unavailable,
        &["layer", "broke"],
    )
    .await;
    assert_eq!(take_range_headers(&env).len(), 4);
}

#[tokio::test]
async fn bytes_that_differ_from_their_digest_are_refused() {
    let env = TestEnv::new();
    let url = env.registry.push("auth:v1", &plugin("v1"));
    for (body, word) in [
        (plugin("v2"), digest(plugin("v2"))),
        (plugin("v1")[..99].to_vec(), "layer".into()),
        (LOGIN_PAGE.into(), "HTML".into()),
    ] {
        env.registry.tamper("/blobs/", move |_, _, _| Response::new(200, body.clone()));
        env.assert_fails(&url, defaults, Code::ChecksumMismatch, &[&digest(plugin("v1")), &word])
            .await;
    }

    // Junk in place of the top layer must not uncover the old module below it.
    let layers = ["old", "new"]
        .map(|label| env.registry.blob(TAR, &tar(&[("plugin.wasm", &plugin(label))])));
    let manifest = env.registry.push_image("auth:v2", &layers);
    env.registry.tamper(
        "/blobs/",
        |seen, _, reply| if seen == 0 { Response::new(200, "junk") } else { reply },
    );
    env.assert_fails(&env.registry.oci("auth:v2"), defaults, Code::ChecksumMismatch, &[]).await;

    env.registry.tamper("/manifests/", |_, _, reply| Response::new(200, reply.text() + " "));
    let by_digest = env.registry.oci(&format!("auth@{}", manifest["digest"].as_str().unwrap()));
    env.assert_fails(&by_digest, defaults, Code::ChecksumMismatch, &["manifest"]).await;
}

#[tokio::test]
async fn every_response_body_has_a_size_limit() {
    for (step, status, code) in [
        ("/manifests/", 200, Code::TooLarge),
        ("/blobs/", 200, Code::ChecksumMismatch),
        ("/blobs/", 404, Code::NotFound),
    ] {
        let env = TestEnv::new();
        env.registry.tamper(step, move |_, _, reply| {
            Response { status, ..reply }.delivered(Delivery::Overlong)
        });
        env.assert_fails(&env.registry.push("auth:v1", &plugin("v1")), defaults, code, &[]).await;
    }
}

#[tokio::test]
async fn wrong_headers_and_sizes_are_tolerated_if_the_digest_matches() {
    let env = TestEnv::new();
    env.registry.tamper("", |_, request, reply| match request.path.contains("/blobs/") {
        true => Response::new(200, gzip(&reply.body)).with("content-encoding", "gzip"),
        false => {
            reply.with("content-type", "text/plain").with("docker-content-digest", &digest("wrong"))
        }
    });
    for (index, size) in
        [json!(0), json!(-1), json!(null), json!(12), json!(90_000)].into_iter().enumerate()
    {
        let module = plugin(&index.to_string());
        let mut layer = env.registry.blob(WASM, &module);
        (layer["size"], layer["annotations"]) = (size, json!(null));
        let foreign = json!({"digest": "sha512:00", "mediaType": "text/plain"});
        let manifest = env.registry.push_manifest(
            &format!("auth:v{index}"),
            &json!({"layers": [foreign, layer], "manifests": null}),
        );
        let answer = env.assert_pulled(&env.registry.oci(&format!("auth:v{index}")), &module).await;
        assert_eq!(answer.manifest.unwrap().to_string(), manifest["digest"]);
    }
}

#[tokio::test]
async fn manifests_that_cannot_be_used_say_why() {
    let env = TestEnv::new();
    for (index, (manifest, code, words)) in [
        (json!({"schemaVersion": 1, "fsLayers": []}), Code::NoModule, "schema 1"),
        (
            json!({"layers": [{"digest": "sha256:../../token", "mediaType": WASM}]}),
            Code::NoModule,
            "not a SHA-256 digest",
        ),
        (json!({"layers": vec![json!({"digest": digest("")}); 300]}), Code::TooLarge, "layers"),
        (json!({"status": "maintenance"}), Code::Unavailable, "not a manifest"),
    ]
    .into_iter()
    .enumerate()
    {
        env.registry.push_manifest(&format!("auth:v{index}"), &manifest);
        env.assert_fails(&env.registry.oci(&format!("auth:v{index}")), defaults, code, &[words])
            .await;
    }
    assert_eq!(env.registry.count("/blobs/"), 0);
}
