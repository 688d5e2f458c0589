//! Pull policies, pinned digests and offline mode.

use larder_fetcher::{Outcome::*, Plan};
use larder_testkit::{damage, digest, registry::WASM, server::Response, wasm::plugin};

use crate::*;

#[tokio::test]
async fn each_kind_of_fetch_makes_a_fixed_number_of_requests() {
    for (auth, cold) in [(Auth::None, 2), (Auth::Basic, 3), (Auth::Bearer, 4)] {
        let env = TestEnv::with(Registry::start(auth), |_| {});
        let [v1, v2] =
            ["v1", "v2"].map(|tag| env.registry.push(&format!("auth:{tag}"), &plugin(tag)));
        env.assert_pulled(&v1, &plugin("v1")).await;
        assert_eq!(env.take_request_count(), cold);
        env.assert_pulled(&v2, &plugin("v2")).await;
        assert_eq!(env.take_request_count(), 2);
        env.assert_outcome(&v1, always, Revalidated, &plugin("v1")).await;
        assert_eq!(env.take_request_count(), 1);
        env.assert_outcome(&v1, defaults, Hit, &plugin("v1")).await;
        env.assert_outcome(&v1, never, Hit, &plugin("v1")).await;
        env.assert_fails(&env.registry.oci("auth:v3"), never, Code::NotCached, &["Never"]).await;
        assert_eq!(env.take_request_count(), 0);
    }
}

#[tokio::test]
async fn latest_is_revalidated_by_default_and_other_tags_only_under_always() {
    let env = TestEnv::new();
    let [latest, stable] =
        ["auth:latest", "auth:stable"].map(|name| env.registry.push(name, &plugin("v1")));
    env.assert_pulled(&latest, &plugin("v1")).await;
    env.assert_pulled(&stable, &plugin("v1")).await;
    assert_eq!(env.registry.count("/blobs/"), 1);

    env.registry.push("auth:latest", &plugin("v2"));
    env.registry.push("auth:stable", &plugin("v2"));
    env.assert_outcome(&env.registry.oci("auth"), defaults, Pulled, &plugin("v2")).await;
    env.assert_outcome(&latest, defaults, Revalidated, &plugin("v2")).await;
    env.assert_outcome(&stable, defaults, Hit, &plugin("v1")).await;
    env.assert_outcome(&stable, always, Pulled, &plugin("v2")).await;
}

#[tokio::test]
async fn any_of_three_digests_is_a_pin_and_a_cached_one_is_a_hit_after_the_tag_moves() {
    let mut env = TestEnv::new();
    let manifest = env.registry.push_image("auth:inner", &[env.registry.blob(WASM, &plugin("v1"))]);
    let index = env.registry.push_index("auth:v1", std::slice::from_ref(&manifest));
    let digests = [
        index["digest"].as_str().unwrap(),
        manifest["digest"].as_str().unwrap(),
        &digest(plugin("v1")),
    ];
    let url = env.registry.oci("auth:v1");

    let wrong = || pinned(digest("other"), Policy::IfNotPresent);
    env.assert_fails(&url, wrong(), Code::ChecksumMismatch, &digests).await;
    env.assert_fails(&url, wrong(), Code::ChecksumMismatch, &digests).await;
    assert_eq!(env.registry.count("/blobs/"), 1);

    let answer =
        env.assert_outcome(&url, pinned(digests[0], Policy::Always), Pulled, &plugin("v1")).await;
    assert_eq!(
        [answer.index, answer.manifest].map(|digest| digest.unwrap().to_string()),
        digests[..2]
    );
    env.registry.push("auth:v1", &plugin("v2"));
    env.assert_outcome(&url, always, Pulled, &plugin("v2")).await;

    env.restart();
    env.take_request_count();
    for digest in digests {
        assert_eq!(
            env.assert_outcome(&url, pinned(digest, Policy::Always), Hit, &plugin("v1"))
                .await
                .index,
            answer.index
        );
    }
    let by_manifest =
        env.assert_outcome(&format!("{url}@{}", digests[1]), always, Hit, &plugin("v1")).await;
    assert_eq!((by_manifest.manifest, by_manifest.index), (answer.manifest, None));
    assert_eq!(env.take_request_count(), 0);
    env.assert_fails(&format!("{url}@{}", digests[2]), defaults, Code::NotFound, &[]).await;
}

#[tokio::test]
async fn the_source_is_asked_if_the_cached_tag_does_not_match_the_pin() {
    let env = TestEnv::new();
    let url = env.registry.push("auth:v1", &plugin("old"));
    env.assert_pulled(&url, &plugin("old")).await;
    let new = |policy| pinned(digest(plugin("new")), policy);
    env.assert_fails(&url, new(Policy::Never), Code::NotCached, &[&digest(plugin("old"))]).await;
    env.assert_fails(&url, new(Policy::IfNotPresent), Code::ChecksumMismatch, &["pin"]).await;
    env.registry.push("auth:v1", &plugin("new"));
    env.assert_outcome(&url, new(Policy::IfNotPresent), Pulled, &plugin("new")).await;
}

#[tokio::test]
async fn a_pin_is_never_met_by_another_repository_or_by_a_stale_copy() {
    let env = TestEnv::new();
    let [ours, theirs] =
        ["ours", "theirs"].map(|name| env.registry.push(&format!("{name}:v1"), &plugin(name)));
    env.assert_pulled(&ours, &plugin("ours")).await;
    env.assert_pulled(&theirs, &plugin("theirs")).await;
    let pin = || pinned(digest(plugin("theirs")), Policy::Always);
    env.assert_fails(&ours, pin(), Code::ChecksumMismatch, &[]).await;
    env.registry.tamper("", |_, _, _| Response::new(503, "").with("retry-after", "60"));
    env.assert_fails(&ours, pin(), Code::Unavailable, &["503"]).await;
}

#[tokio::test]
async fn an_unchanged_request_version_skips_revalidation_even_after_a_restart() {
    let mut env = TestEnv::new();
    let url = env.registry.push("auth:latest", &plugin("v1"));
    for (version, outcome, requests) in [
        (Some("1"), Pulled, 2),
        (Some("1"), Hit, 0),
        (None, Revalidated, 1),
        (Some("1"), Hit, 0),
        (Some("2"), Revalidated, 1),
        (Some("2"), Hit, 0),
        (Some("1"), Revalidated, 1),
    ] {
        env.assert_outcome(
            &url,
            |request| request.version = version.map(Into::into),
            outcome,
            &plugin("v1"),
        )
        .await;
        assert_eq!(env.take_request_count(), requests);
        env.restart();
    }
}

#[tokio::test]
async fn offline_makes_no_request() {
    let mut env = TestEnv::new();
    let url = env.registry.push("auth:latest", &plugin("v1"));
    env.assert_pulled(&url, &plugin("v1")).await;
    env.options.offline = true;
    env.restart();
    env.take_request_count();
    env.assert_outcome(&url, always, Hit, &plugin("v1")).await;
    env.assert_fails(&env.registry.oci("auth:v2"), always, Code::NotCached, &["offline"]).await;
    assert_eq!(env.take_request_count(), 0);
}

#[tokio::test]
async fn a_bad_release_leaves_the_good_one_and_is_downloaded_once() {
    let env = TestEnv::new();
    let url = env.registry.push("auth:v1", &plugin("v1"));
    env.assert_pulled(&url, &plugin("v1")).await;
    env.registry.push("auth:v1", &plugin("v2")[..100]);
    env.take_request_count();
    for _ in 0..3 {
        env.assert_fails(&url, always, Code::InvalidModule, &["validating", "truncated"]).await;
    }
    assert_eq!(env.registry.count("/blobs/"), 1);
    env.assert_outcome(&url, defaults, Hit, &plugin("v1")).await;
}

#[tokio::test]
async fn a_damaged_module_is_pulled_again_by_url_and_by_digest() {
    let env = TestEnv::new();
    let url = env.registry.push("auth:v1", &plugin("v1"));
    let module = env.assert_pulled(&url, &plugin("v1")).await.module;
    damage(&module.path);
    env.assert_pulled(&url, &plugin("v1")).await;
    damage(&module.path);
    assert_eq!(
        fs::read(env.fetcher.module(module.digest).await.unwrap().path).unwrap(),
        plugin("v1")
    );

    env.fetcher.store().remove(&module.digest).unwrap();
    assert_eq!(env.fetcher.module(module.digest).await.unwrap_err().code(), Code::NotFound);
}

#[tokio::test]
async fn a_plan_makes_no_request_and_writes_nothing() {
    let env = TestEnv::new();
    let url = env.registry.push("auth:v1", &plugin("v1"));
    let mut request = Request::new(url.parse().unwrap());
    assert_eq!(env.fetcher.plan(&request).await, Ok(Plan::Pull));
    assert!(env.take_request_count() == 0 && !env.dir.path().join("cache").exists());
    env.assert_pulled(&url, &plugin("v1")).await;
    assert!(matches!(env.fetcher.plan(&request).await, Ok(Plan::Hit(_))));
    always(&mut request);
    assert_eq!(env.fetcher.plan(&request).await, Ok(Plan::Revalidate));
}
