use larder_fetcher::Outcome::*;
use larder_testkit::{basic, digest, secrets::pull_keys, server::Response, wasm::plugin};

use crate::*;

/// An origin that wants a password, behind an open mirror with a prefix and one that wants a password.
fn mirrored() -> (Lab, [Registry; 2], String) {
    let mirrors = [Auth::None, Auth::Basic].map(Registry::start);
    let mut lab = Lab::with(Registry::start(Auth::Basic), |options| {
        mirrors.iter().for_each(|mirror| {
            options.registries.entry(mirror.host()).or_default().plain_http = true
        });
    });
    let names = [format!("{}/proxy/hub/", mirrors[0].host()), mirrors[1].host()];
    lab.configure(|entry| entry.mirrors = names.iter().map(|name| name.parse().unwrap()).collect());
    let url = lab.registry.push("team/auth:v1", &plugin("origin"));
    (lab, mirrors, url)
}

#[tokio::test]
async fn a_mirror_is_asked_under_its_prefix_and_the_module_is_filed_under_the_origin() {
    let (mut lab, [mirror, _], url) = mirrored();
    lab.options.allow_sources = vec![format!("{}/team/*", lab.registry.host()).parse().unwrap()];
    lab.restart();
    let direct = mirror.push("proxy/hub/team/auth:v1", &plugin("mirror"));
    lab.pulls(&url, &plugin("mirror")).await;
    assert!(
        mirror
            .take_requests()
            .iter()
            .all(|request| request.parameter("ns") == Some(&lab.registry.host()))
    );
    assert_eq!(
        (lab.requests(), &lab.fetcher.store().list().unwrap()[0].entries[0].label),
        (0, &url)
    );
    lab.refuses(&direct, plain, Code::ForbiddenSource, &["allowSources"]).await;
}

#[tokio::test]
async fn a_mirror_that_lacks_fails_lies_or_lags_is_passed_over() {
    for fault in ["lacks", "fails", "lies", "lags"] {
        let (lab, [mirror, _second], url) = mirrored();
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
        lab.expect(
            &url,
            pinned(digest(plugin("origin")), Policy::Always),
            Pulled,
            &plugin("origin"),
        )
        .await;
        assert!(
            (1..=2).contains(&mirror.count("")) && lab.registry.count("/blobs/") == 1,
            "{fault}"
        );
    }
}

#[tokio::test]
async fn a_mirror_gets_its_own_login_and_never_the_origins() {
    let (mut lab, [_first, mirror], url) = mirrored();
    mirror.push("team/auth:v1", &plugin("mirror"));
    lab.mount(&[("origin", pull_keys(&lab.registry.host(), PASSWORD))]);
    lab.configure(|entry| entry.pull_secret = Some("origin".into()));
    lab.pulls(&url, &plugin("origin")).await;
    lab.expect(&url, using("origin"), Revalidated, &plugin("origin")).await;
    let requests = mirror.take_requests();
    assert!(
        !requests.is_empty()
            && requests.iter().all(|request| request.header("authorization").is_none())
    );

    lab.options.registries.get_mut(&mirror.host()).unwrap().pull_secret = Some("own".into());
    lab.mount(&[("own", pull_keys(&mirror.host(), PASSWORD))]);
    lab.expect(&url, using("origin"), Pulled, &plugin("mirror")).await;
    assert_eq!(mirror.take_requests()[1].header("authorization"), Some(basic(PASSWORD).as_str()));
}

#[tokio::test]
async fn mirrors_only_spares_the_origin_and_an_outage_of_one_mirror_gives_the_stale_copy() {
    let (mut lab, [mirror, second], url) = mirrored();
    lab.configure(|entry| entry.mirrors_only = true);
    lab.refuses(
        &url,
        plain,
        Code::NotFound,
        &[&format!("mirror {}", mirror.host()), &second.host(), "401"],
    )
    .await;
    mirror.push("proxy/hub/team/auth:v1", &plugin("mirror"));
    lab.pulls(&url, &plugin("mirror")).await;
    mirror.tamper("", |_, _, _| Response::new(503, ""));
    lab.expect(&url, always, Stale, &plugin("mirror")).await;
    assert_eq!(lab.requests(), 0);
}

#[tokio::test]
async fn a_mirror_that_has_wasted_time_is_asked_last() {
    let (mut lab, [mirror, _second], url) = mirrored();
    lab.options.silence_timeout = std::time::Duration::from_secs(1);
    lab.restart();
    let silent = larder_testkit::server::Delivery::HeldAfter(0, Default::default());
    mirror.tamper("", move |_, _, _| Response::new(200, "{}").delivered(silent.clone()));
    lab.pulls(&url, &plugin("origin")).await;
    // The registry keeps all its attempts, though a mirror now comes after it.
    let is_down = |seen, _: &_, answer| if seen < 2 { Response::new(503, "") } else { answer };
    lab.registry.tamper("/manifests/", is_down);
    lab.expect(&url, always, Revalidated, &plugin("origin")).await;
    assert_eq!(mirror.count(""), 2);
}
