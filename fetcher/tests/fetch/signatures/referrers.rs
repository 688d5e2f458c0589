//! Finding a signature in a long list of referrers.

use larder_testkit::{
    digest,
    server::Response,
    signing::{Key, SignatureFormat},
    wasm::plugin,
};
use serde_json::json;

use crate::*;

/// An environment that trusts the key with which `team/auth:v1` is signed, and that image's URL.
fn env_with_signed_image(format: SignatureFormat) -> (TestEnv, String) {
    let (mut env, key) = (TestEnv::new(), Key::ecdsa());
    env.trust(&[&key]);
    let url = env.registry.push("team/auth:v1", &plugin("one"));
    key.sign(&env.registry, "team/auth:v1", format);
    (env, url)
}

#[tokio::test]
async fn referrers_are_followed_across_pages_and_only_likely_ones_are_read() {
    let (env, url) = env_with_signed_image(SignatureFormat::BundleByApi);
    env.registry.tamper("/referrers/", |_, request, last| {
        let report =
            |n: u32| json!({"digest": digest(n.to_string()), "artifactType": "text/plain"});
        match request.parameter("page") {
            Some("2") => last,
            _ => Response::new(
                200,
                json!({"manifests": (0..500).map(report).collect::<Vec<_>>()}).to_string(),
            )
            .with("link", "<https://elsewhere.invalid/v2/x?page=2>; rel=\"next\""),
        }
    });
    env.assert_pulled(&url, &plugin("one")).await;
    assert_eq!(env.take_request_count(), 7);
}

/// A signed image whose list of referrers has `pages` pages. All but the last are empty, and `last`
/// may change the last one.
fn env_with_paged_referrers(
    pages: usize,
    last: impl Fn(Response) -> Response + Send + 'static,
) -> (TestEnv, String) {
    let (env, url) = env_with_signed_image(SignatureFormat::BundleByApi);
    env.registry.tamper("/referrers/", move |_, request, listing| {
        match request.parameter("page").map_or(1, |page| page.parse().unwrap()) {
            page if page == pages => last(listing),
            page => Response::new(200, r#"{"manifests": []}"#)
                .with("link", &format!("<?page=1>; rel=first, <?page={}>; rel=next", page + 1)),
        }
    });
    (env, url)
}

#[tokio::test]
async fn a_signature_on_the_last_page_is_found_and_one_page_more_is_an_error() {
    let (env, url) = env_with_paged_referrers(1000, |listing| listing);
    env.assert_pulled(&url, &plugin("one")).await;
    let (env, url) = env_with_paged_referrers(1001, |listing| listing);
    env.assert_fails(&url, defaults, Code::TooLarge, &["referrers", "limit of 1000 pages"]).await;
    // Later pages do not matter once a valid signature has been found.
    let (env, url) =
        env_with_paged_referrers(2, |listing| listing.with("link", "<?page=3>; rel=next"));
    env.assert_pulled(&url, &plugin("one")).await;
}

#[tokio::test]
async fn a_list_of_referrers_that_breaks_off_is_not_taken_for_a_missing_signature() {
    let linking = |link| Response::new(200, "{}").with("link", link);
    for (page, answer, code, words) in [
        (3, Response::new(403, ""), Code::AccessDenied, "page 3 of the referrers"),
        (3, Response::new(404, ""), Code::NotFound, "page 3 of the referrers"),
        (3, Response::new(200, LOGIN_PAGE), Code::Unavailable, "login page"),
        (3, linking("<?page=2>; rel=next"), Code::Unavailable, "an earlier page"),
        (1, linking("</v2/team/auth/more>; rel=next"), Code::Unavailable, "has no query"),
        (1, Response::new(200, vec![b' '; 5 << 20]), Code::TooLarge, "page 1 of the referrers"),
    ] {
        let (env, url) = env_with_paged_referrers(page, move |_| answer.clone());
        env.assert_fails(&url, defaults, code, &[words]).await;
    }
}

#[tokio::test]
async fn a_signature_is_found_among_hundreds_of_other_referrers() {
    let (env, url) = env_with_signed_image(SignatureFormat::BundleByTag);
    for day in 0..200 {
        env.registry.add_referrer(
            "team/auth:v1",
            SignatureFormat::BundleByTag,
            "application/sarif+json",
            &[day],
        );
    }
    env.assert_pulled(&url, &plugin("one")).await;
}
