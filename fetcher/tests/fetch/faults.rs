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

fn ranges(lab: &Lab) -> Vec<String> {
    lab.registry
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
        let lab = Lab::with(Registry::start(Auth::Bearer), |_| {});
        lab.registry.tamper(step, move |seen, _, reply| match (seen, status) {
            (0, 0) => reply.delivered(Delivery::Nothing),
            (0, _) => Response::new(status, ""),
            _ => reply,
        });
        lab.pulls(&lab.registry.push("auth:v1", &plugin("v1")), &plugin("v1")).await;
    }
}

#[tokio::test]
async fn a_failing_source_gets_five_attempts_and_a_missing_one_gets_one() {
    let lab = Lab::new();
    lab.refuses(
        &lab.registry.oci("auth:gone"),
        plain,
        Code::NotFound,
        &["manifest", "404", "manifest unknown"],
    )
    .await;
    assert_eq!(lab.registry.count("/manifests/"), 1);
    lab.requests();
    lab.registry.tamper("", |_, _, _| Response::new(503, ""));
    lab.refuses(&lab.registry.oci("auth:v1"), plain, Code::Unavailable, &["503", "5 attempts"])
        .await;
    assert_eq!(lab.requests(), 5);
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
        let lab = Lab::with(Registry::start(Auth::Bearer), |_| {});
        lab.registry.tamper("/token", move |_, _, reply| short_lived(reply));
        let cached = lab.registry.push("auth:latest", &plugin("v1"));
        lab.pulls(&cached, &plugin("v1")).await;
        let new = lab.registry.push("auth:v2", &plugin("v2"));
        lab.registry.tamper(step, move |_, _, _| {
            let limited = error(429, "TOOMANYREQUESTS", "slow down");
            retry_after.into_iter().fold(limited, |reply, time| reply.with("retry-after", time))
        });
        lab.requests();
        lab.refuses(&new, plain, Code::Unavailable, &["429", words]).await;
        assert_eq!(lab.registry.count(step), refused, "{step}");

        lab.requests();
        for round in 0..20 {
            lab.expect(&cached, plain, Stale, &plugin("v1")).await;
            let other = lab.registry.oci(&format!("other{round}:v1"));
            lab.refuses(&other, plain, Code::Unavailable, &["429", words]).await;
        }
        assert_eq!(lab.requests(), 0, "{step}");

        let web = Server::start(|_| Response::new(200, plugin("web")));
        lab.pulls(&web.url("/a.wasm"), &plugin("web")).await;
    }
}

#[tokio::test]
async fn a_412_is_a_refusal_that_quotes_the_registrys_reason() {
    let lab = Lab::new();
    let url = lab.registry.push("auth:latest", &plugin("v1"));
    lab.pulls(&url, &plugin("v1")).await;
    lab.registry
        .tamper("", |_, _, _| error(412, "PROJECTPOLICYVIOLATION", "it has 3 vulnerabilities"));
    let message =
        lab.refuses(&url, plain, Code::AccessDenied, &["412", "policy", "vulnerabilities"]).await;
    assert!(!message.contains("login"), "{message}");
}

#[tokio::test]
async fn a_disk_that_fails_without_being_full_is_a_disk_error() {
    let lab = Lab::new();
    lab.write("cache", "a file in the folder's place");
    let error = lab.fetch(&lab.registry.push("auth:v1", &plugin("v1")), plain).await.unwrap_err();
    assert_eq!(error.code(), Code::DiskError, "{error}");
}

#[tokio::test]
async fn outages_give_the_stale_copy_and_refusals_do_not() {
    let mut lab = Lab::new();
    let url = lab.registry.push("auth:latest", &plugin("v1"));
    lab.pulls(&url, &plugin("v1")).await;
    for (status, code) in
        [(401, Code::AccessDenied), (403, Code::AccessDenied), (404, Code::NotFound)]
    {
        lab.registry.tamper("", move |_, _, _| Response::new(status, ""));
        lab.refuses(&url, plain, code, &[&status.to_string()]).await;
    }

    lab.registry.tamper("", |_, _, _| Response::new(200, LOGIN_PAGE));
    lab.expect(&url, plain, Stale, &plugin("v1")).await;
    lab.registry.stop_tampering();
    while lab.fetch(&url, plain).await.unwrap().outcome != Revalidated {
        tokio::time::sleep(Duration::from_millis(50)).await;
    }

    lab.options.stale_if_error = false;
    lab.restart();
    lab.registry.tamper("", |_, _, _| Response::new(200, LOGIN_PAGE));
    lab.refuses(&url, plain, Code::Unavailable, &["HTML"]).await;
}

#[tokio::test]
async fn a_stalled_download_gives_the_stale_copy_and_then_finishes_unattended() {
    let lab = Lab::with(Registry::start(Auth::None), |options| {
        options.silence_timeout = Duration::from_secs(3600)
    });
    let url = lab.registry.push("auth:latest", &plugin("v1"));
    lab.pulls(&url, &plugin("v1")).await;
    lab.registry.push("auth:latest", &plugin("v2"));
    let gate = lab.registry.hold_downloads();
    lab.requests();
    for _ in 0..20 {
        lab.expect(&url, plain, Stale, &plugin("v1")).await;
    }
    // HEAD, the manifest and the layer.
    assert_eq!(lab.requests(), 3);
    gate.open();
    lab.fetcher.wait_for_downloads().await;
    lab.expect(&url, never, Hit, &plugin("v2")).await;
}

#[tokio::test]
async fn silence_is_retried_and_slowness_is_not() {
    let lab = Lab::with(Registry::start(Auth::None), |options| {
        options.silence_timeout = Duration::from_secs(1)
    });
    let module = padded("v1", 30_000);
    lab.registry.tamper("/blobs/", |seen, _, reply| match seen {
        0 => reply.delivered(Delivery::HeldAfter(1000, Gate::default())),
        _ => reply.delivered(Delivery::Paced(1000, Duration::from_millis(50))),
    });
    lab.pulls(&lab.registry.push("auth:v1", &module), &module).await;
    assert_eq!(ranges(&lab)[0], "bytes=1000-");
}

#[tokio::test]
async fn a_cut_download_resumes_or_starts_over() {
    let module = padded("v1", 100_000);
    let layer = gzip(&tar(&[("plugin.wasm", &module)]));
    for style in ["resumes", "unframed", "ignores the range", "another range", "416"] {
        let (lab, whole) = (Lab::new(), layer.clone());
        lab.registry.push_image("auth:v1", &[lab.registry.blob(TAR, &layer)]);
        lab.registry.tamper("/blobs/", move |seen, _, reply| match (seen, style) {
            (0, "unframed") => reply.delivered(Delivery::UnframedCutAfter(30_000)),
            (0, _) => reply.delivered(Delivery::CutAfter(30_000)),
            (1, "ignores the range") => Response::new(200, whole.clone()),
            (1, "another range") => {
                Response::new(206, &whole[5..]).with("content-range", "bytes 5-9/*")
            }
            (1, "416") => Response::new(416, ""),
            _ => reply,
        });
        lab.pulls(&lab.registry.oci("auth:v1"), &module).await;
        assert_eq!(ranges(&lab), ["bytes=30000-"], "{style}");
    }
}

#[tokio::test]
async fn a_download_that_is_always_cut_early_is_given_up() {
    let lab = Lab::new();
    lab.pulls(&lab.registry.push("auth:v0", &plugin("v0")), &plugin("v0")).await;
    lab.registry.tamper("/blobs/", |_, _, reply| reply.delivered(Delivery::CutAfter(10)));
    lab.refuses(
        &lab.registry.push("auth:v1", &plugin("v1")),
        plain,
        Code::Unavailable,
        &["layer", "broke"],
    )
    .await;
    assert_eq!(ranges(&lab).len(), 4);
}

#[tokio::test]
async fn bytes_that_differ_from_their_digest_are_refused() {
    let lab = Lab::new();
    let url = lab.registry.push("auth:v1", &plugin("v1"));
    for (body, word) in [
        (plugin("v2"), digest(plugin("v2"))),
        (plugin("v1")[..99].to_vec(), "layer".into()),
        (LOGIN_PAGE.into(), "HTML".into()),
    ] {
        lab.registry.tamper("/blobs/", move |_, _, _| Response::new(200, body.clone()));
        lab.refuses(&url, plain, Code::ChecksumMismatch, &[&digest(plugin("v1")), &word]).await;
    }

    // Junk in place of the top layer must not uncover the old module below it.
    let layers = ["old", "new"]
        .map(|label| lab.registry.blob(TAR, &tar(&[("plugin.wasm", &plugin(label))])));
    let manifest = lab.registry.push_image("auth:v2", &layers);
    lab.registry.tamper(
        "/blobs/",
        |seen, _, reply| if seen == 0 { Response::new(200, "junk") } else { reply },
    );
    lab.refuses(&lab.registry.oci("auth:v2"), plain, Code::ChecksumMismatch, &[]).await;

    lab.registry.tamper("/manifests/", |_, _, reply| Response::new(200, reply.text() + " "));
    let by_digest = lab.registry.oci(&format!("auth@{}", manifest["digest"].as_str().unwrap()));
    lab.refuses(&by_digest, plain, Code::ChecksumMismatch, &["manifest"]).await;
}

#[tokio::test]
async fn all_that_a_server_sends_is_bounded() {
    for (step, status, code) in [
        ("/manifests/", 200, Code::TooLarge),
        ("/blobs/", 200, Code::ChecksumMismatch),
        ("/blobs/", 404, Code::NotFound),
    ] {
        let lab = Lab::new();
        lab.registry.tamper(step, move |_, _, reply| {
            Response { status, ..reply }.delivered(Delivery::Overlong)
        });
        lab.refuses(&lab.registry.push("auth:v1", &plugin("v1")), plain, code, &[]).await;
    }
}

#[tokio::test]
async fn sloppy_registries_are_tolerated_where_the_digest_holds() {
    let lab = Lab::new();
    lab.registry.tamper("", |_, request, reply| match request.path.contains("/blobs/") {
        true => Response::new(200, gzip(&reply.body)).with("content-encoding", "gzip"),
        false => {
            reply.with("content-type", "text/plain").with("docker-content-digest", &digest("wrong"))
        }
    });
    for (index, size) in
        [json!(0), json!(-1), json!(null), json!(12), json!(90_000)].into_iter().enumerate()
    {
        let module = plugin(&index.to_string());
        let mut layer = lab.registry.blob(WASM, &module);
        (layer["size"], layer["annotations"]) = (size, json!(null));
        let foreign = json!({"digest": "sha512:00", "mediaType": "text/plain"});
        let manifest = lab.registry.push_manifest(
            &format!("auth:v{index}"),
            &json!({"layers": [foreign, layer], "manifests": null}),
        );
        let answer = lab.pulls(&lab.registry.oci(&format!("auth:v{index}")), &module).await;
        assert_eq!(answer.manifest.unwrap().to_string(), manifest["digest"]);
    }
}

#[tokio::test]
async fn manifests_that_cannot_be_used_say_why() {
    let lab = Lab::new();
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
        lab.registry.push_manifest(&format!("auth:v{index}"), &manifest);
        lab.refuses(&lab.registry.oci(&format!("auth:v{index}")), plain, code, &[words]).await;
    }
    assert_eq!(lab.registry.count("/blobs/"), 0);
}
