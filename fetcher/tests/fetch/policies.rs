use larder_fetcher::{Outcome::*, Plan};
use larder_testkit::{damage, digest, registry::WASM, server::Response, wasm::plugin};

use crate::*;

#[tokio::test]
async fn requests_stay_within_their_budget() {
    for (auth, cold) in [(Auth::None, 2), (Auth::Basic, 3), (Auth::Bearer, 4)] {
        let lab = Lab::with(Registry::start(auth), |_| {});
        let [v1, v2] =
            ["v1", "v2"].map(|tag| lab.registry.push(&format!("auth:{tag}"), &plugin(tag)));
        lab.pulls(&v1, &plugin("v1")).await;
        assert_eq!(lab.requests(), cold);
        lab.pulls(&v2, &plugin("v2")).await;
        assert_eq!(lab.requests(), 2);
        lab.expect(&v1, always, Revalidated, &plugin("v1")).await;
        assert_eq!(lab.requests(), 1);
        lab.expect(&v1, plain, Hit, &plugin("v1")).await;
        lab.expect(&v1, never, Hit, &plugin("v1")).await;
        lab.refuses(&lab.registry.oci("auth:v3"), never, Code::NotCached, &["Never"]).await;
        assert_eq!(lab.requests(), 0);
    }
}

#[tokio::test]
async fn latest_follows_its_source_and_other_tags_only_when_told() {
    let lab = Lab::new();
    let [latest, stable] =
        ["auth:latest", "auth:stable"].map(|name| lab.registry.push(name, &plugin("v1")));
    lab.pulls(&latest, &plugin("v1")).await;
    lab.pulls(&stable, &plugin("v1")).await;
    assert_eq!(lab.registry.count("/blobs/"), 1);

    lab.registry.push("auth:latest", &plugin("v2"));
    lab.registry.push("auth:stable", &plugin("v2"));
    lab.expect(&lab.registry.oci("auth"), plain, Pulled, &plugin("v2")).await;
    lab.expect(&latest, plain, Revalidated, &plugin("v2")).await;
    lab.expect(&stable, plain, Hit, &plugin("v1")).await;
    lab.expect(&stable, always, Pulled, &plugin("v2")).await;
}

#[tokio::test]
async fn any_of_three_digests_is_a_pin_and_a_cached_one_is_a_hit_after_the_tag_moves() {
    let mut lab = Lab::new();
    let manifest = lab.registry.push_image("auth:inner", &[lab.registry.blob(WASM, &plugin("v1"))]);
    let index = lab.registry.push_index("auth:v1", std::slice::from_ref(&manifest));
    let digests = [
        index["digest"].as_str().unwrap(),
        manifest["digest"].as_str().unwrap(),
        &digest(plugin("v1")),
    ];
    let url = lab.registry.oci("auth:v1");

    let wrong = || pinned(digest("other"), Policy::IfNotPresent);
    lab.refuses(&url, wrong(), Code::ChecksumMismatch, &digests).await;
    lab.refuses(&url, wrong(), Code::ChecksumMismatch, &digests).await;
    assert_eq!(lab.registry.count("/blobs/"), 1);

    let answer = lab.expect(&url, pinned(digests[0], Policy::Always), Pulled, &plugin("v1")).await;
    assert_eq!(
        [answer.index, answer.manifest].map(|digest| digest.unwrap().to_string()),
        digests[..2]
    );
    lab.registry.push("auth:v1", &plugin("v2"));
    lab.expect(&url, always, Pulled, &plugin("v2")).await;

    lab.restart();
    lab.requests();
    for digest in digests {
        assert_eq!(
            lab.expect(&url, pinned(digest, Policy::Always), Hit, &plugin("v1")).await.index,
            answer.index
        );
    }
    let by_manifest =
        lab.expect(&format!("{url}@{}", digests[1]), always, Hit, &plugin("v1")).await;
    assert_eq!((by_manifest.manifest, by_manifest.index), (answer.manifest, None));
    assert_eq!(lab.requests(), 0);
    lab.refuses(&format!("{url}@{}", digests[2]), plain, Code::NotFound, &[]).await;
}

#[tokio::test]
async fn a_pin_that_the_cached_tag_misses_is_put_to_the_source() {
    let lab = Lab::new();
    let url = lab.registry.push("auth:v1", &plugin("old"));
    lab.pulls(&url, &plugin("old")).await;
    let new = |policy| pinned(digest(plugin("new")), policy);
    lab.refuses(&url, new(Policy::Never), Code::NotCached, &[&digest(plugin("old"))]).await;
    lab.refuses(&url, new(Policy::IfNotPresent), Code::ChecksumMismatch, &["pin"]).await;
    lab.registry.push("auth:v1", &plugin("new"));
    lab.expect(&url, new(Policy::IfNotPresent), Pulled, &plugin("new")).await;
}

#[tokio::test]
async fn a_pin_is_never_met_by_another_repository_or_by_a_stale_copy() {
    let lab = Lab::new();
    let [ours, theirs] =
        ["ours", "theirs"].map(|name| lab.registry.push(&format!("{name}:v1"), &plugin(name)));
    lab.pulls(&ours, &plugin("ours")).await;
    lab.pulls(&theirs, &plugin("theirs")).await;
    let pin = || pinned(digest(plugin("theirs")), Policy::Always);
    lab.refuses(&ours, pin(), Code::ChecksumMismatch, &[]).await;
    lab.registry.tamper("", |_, _, _| Response::new(503, "").with("retry-after", "60"));
    lab.refuses(&ours, pin(), Code::Unavailable, &["503"]).await;
}

#[tokio::test]
async fn a_confirmed_version_spares_the_request_across_restarts() {
    let mut lab = Lab::new();
    let url = lab.registry.push("auth:latest", &plugin("v1"));
    for (version, outcome, requests) in [
        (Some("1"), Pulled, 2),
        (Some("1"), Hit, 0),
        (None, Revalidated, 1),
        (Some("1"), Hit, 0),
        (Some("2"), Revalidated, 1),
        (Some("2"), Hit, 0),
        (Some("1"), Revalidated, 1),
    ] {
        lab.expect(
            &url,
            |request| request.version = version.map(Into::into),
            outcome,
            &plugin("v1"),
        )
        .await;
        assert_eq!(lab.requests(), requests);
        lab.restart();
    }
}

#[tokio::test]
async fn offline_makes_no_request() {
    let mut lab = Lab::new();
    let url = lab.registry.push("auth:latest", &plugin("v1"));
    lab.pulls(&url, &plugin("v1")).await;
    lab.options.offline = true;
    lab.restart();
    lab.requests();
    lab.expect(&url, always, Hit, &plugin("v1")).await;
    lab.refuses(&lab.registry.oci("auth:v2"), always, Code::NotCached, &["offline"]).await;
    assert_eq!(lab.requests(), 0);
}

#[tokio::test]
async fn a_bad_release_leaves_the_good_one_and_is_downloaded_once() {
    let lab = Lab::new();
    let url = lab.registry.push("auth:v1", &plugin("v1"));
    lab.pulls(&url, &plugin("v1")).await;
    lab.registry.push("auth:v1", &plugin("v2")[..100]);
    lab.requests();
    for _ in 0..3 {
        lab.refuses(&url, always, Code::InvalidModule, &["validating", "truncated"]).await;
    }
    assert_eq!(lab.registry.count("/blobs/"), 1);
    lab.expect(&url, plain, Hit, &plugin("v1")).await;
}

#[tokio::test]
async fn a_damaged_module_is_pulled_again_by_url_and_by_digest() {
    let lab = Lab::new();
    let url = lab.registry.push("auth:v1", &plugin("v1"));
    let module = lab.pulls(&url, &plugin("v1")).await.module;
    damage(&module.path);
    lab.pulls(&url, &plugin("v1")).await;
    damage(&module.path);
    assert_eq!(
        fs::read(lab.fetcher.module(module.digest).await.unwrap().path).unwrap(),
        plugin("v1")
    );

    lab.fetcher.store().remove(&module.digest).unwrap();
    assert_eq!(lab.fetcher.module(module.digest).await.unwrap_err().code(), Code::NotFound);
}

#[tokio::test]
async fn a_plan_asks_and_writes_nothing() {
    let lab = Lab::new();
    let url = lab.registry.push("auth:v1", &plugin("v1"));
    let mut request = Request::new(url.parse().unwrap());
    assert_eq!(lab.fetcher.plan(&request).await, Ok(Plan::Pull));
    assert!(lab.requests() == 0 && !lab.dir.path().join("cache").exists());
    lab.pulls(&url, &plugin("v1")).await;
    assert!(matches!(lab.fetcher.plan(&request).await, Ok(Plan::Hit(_))));
    always(&mut request);
    assert_eq!(lab.fetcher.plan(&request).await, Ok(Plan::Revalidate));
}
