//! Pulling through a registry's mirrors.

use larder_fetcher::Outcome::*;
use larder_testkit::{basic, digest, secrets::pull_keys, server::Response, wasm::plugin};

use crate::*;

/// A registry that needs a password, with two mirrors: an open one with a path prefix, and one that
/// needs a password. Also returns the URL of a module in the registry.
fn env_with_mirrors() -> (TestEnv, [Registry; 2], String) {
    let mirrors = [Auth::None, Auth::Basic].map(Registry::start);
    let mut env = TestEnv::with(Registry::start(Auth::Basic), |options| {
        mirrors.iter().for_each(|mirror| {
            options.registries.entry(mirror.host()).or_default().plain_http = true
        });
    });
    let names = [format!("{}/proxy/hub/", mirrors[0].host()), mirrors[1].host()];
    env.configure_registry(|entry| {
        entry.mirrors = names.iter().map(|name| name.parse().unwrap()).collect()
    });
    let url = env.registry.push("team/auth:v1", &plugin("origin"));
    (env, mirrors, url)
}

#[tokio::test]
async fn a_mirror_is_asked_under_its_prefix_and_the_module_is_cached_under_the_origins_url() {
    let (mut env, [mirror, _], url) = env_with_mirrors();
    env.options.allow_sources = vec![format!("{}/team/*", env.registry.host()).parse().unwrap()];
    env.restart();
    let direct = mirror.push("proxy/hub/team/auth:v1", &plugin("mirror"));
    env.assert_pulled(&url, &plugin("mirror")).await;
    assert!(
        mirror
            .take_requests()
            .iter()
            .all(|request| request.parameter("ns") == Some(&env.registry.host()))
    );
    assert_eq!(
        (env.take_request_count(), &env.fetcher.store().list().unwrap()[0].entries[0].label),
        (0, &url)
    );
    env.assert_fails(&direct, defaults, Code::ForbiddenSource, &["allowSources"]).await;
}

#[tokio::test]
async fn a_mirror_is_skipped_if_it_fails_or_its_module_is_missing_wrong_or_old() {
    for fault in ["lacks", "fails", "lies", "lags"] {
        let (env, [mirror, _second], url) = env_with_mirrors();
        mirror.push(
            "proxy/hub/team/auth:v1",
            &plugin(if fault == "lags" { "older" } else { "origin" }),
        );
        mirror.tamper("", move |_, request, reply| match fault {
            "lacks" => Response::new(404, ""),
            "fails" => Response::new(503, ""),
            "lies" if request.path.contains("/blobs/") => Response::new(200, plugin("other")),
            _ => reply,
        });
        env.assert_outcome(
            &url,
            pinned(digest(plugin("origin")), Policy::Always),
            Pulled,
            &plugin("origin"),
        )
        .await;
        assert!(
            (1..=2).contains(&mirror.count("")) && env.registry.count("/blobs/") == 1,
            "{fault}"
        );
    }
}

#[tokio::test]
async fn a_mirror_gets_its_own_login_and_never_the_origins() {
    let (mut env, [_first, mirror], url) = env_with_mirrors();
    mirror.push("team/auth:v1", &plugin("mirror"));
    env.mount(&[("origin", pull_keys(&env.registry.host(), PASSWORD))]);
    env.configure_registry(|entry| entry.pull_secret = Some("origin".into()));
    env.assert_pulled(&url, &plugin("origin")).await;
    env.assert_outcome(&url, with_secret("origin"), Revalidated, &plugin("origin")).await;
    let requests = mirror.take_requests();
    assert!(
        !requests.is_empty()
            && requests.iter().all(|request| request.header("authorization").is_none())
    );

    env.options.registries.get_mut(&mirror.host()).unwrap().pull_secret = Some("own".into());
    env.mount(&[("own", pull_keys(&mirror.host(), PASSWORD))]);
    env.assert_outcome(&url, with_secret("origin"), Pulled, &plugin("mirror")).await;
    assert_eq!(mirror.take_requests()[1].header("authorization"), Some(basic(PASSWORD).as_str()));
}

#[tokio::test]
async fn mirrors_only_never_asks_the_origin_and_a_mirrors_outage_gives_the_stale_copy() {
    let (mut env, [mirror, second], url) = env_with_mirrors();
    env.configure_registry(|entry| entry.mirrors_only = true);
    env.assert_fails(
        &url,
        defaults,
        Code::NotFound,
        &[&format!("mirror {}", mirror.host()), &second.host(), "401"],
    )
    .await;
    mirror.push("proxy/hub/team/auth:v1", &plugin("mirror"));
    env.assert_pulled(&url, &plugin("mirror")).await;
    mirror.tamper("", |_, _, _| Response::new(503, ""));
    env.assert_outcome(&url, always, Stale, &plugin("mirror")).await;
    assert_eq!(env.take_request_count(), 0);
}

#[tokio::test]
async fn a_mirror_that_has_timed_out_is_asked_last() {
    let (mut env, [mirror, _second], url) = env_with_mirrors();
    env.options.silence_timeout = Duration::from_secs(3);
    env.restart();
    let silent = larder_testkit::server::Delivery::HeldAfter(0, Default::default());
    mirror.tamper("", move |_, _, _| Response::new(200, "{}").delivered(silent.clone()));
    env.assert_pulled(&url, &plugin("origin")).await;
    // The registry keeps all its attempts, though a mirror now comes after it.
    let is_down = |seen, _: &_, answer| if seen < 2 { Response::new(503, "") } else { answer };
    env.registry.tamper("/manifests/", is_down);
    env.assert_outcome(&url, always, Revalidated, &plugin("origin")).await;
    assert_eq!(mirror.count(""), 2);
}
