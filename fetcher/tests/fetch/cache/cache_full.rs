//! Releases that do not fit in the cache.

use larder_testkit::{
    age,
    server::{Response, Server},
    wasm::padded,
};

use crate::*;

/// An environment whose cache has room for only one module of [`SIZE`].
fn env_with_small_cache() -> TestEnv {
    let (mut env, mut limits) = (TestEnv::new(), Limits::default());
    limits.max_cache_size = SIZE as u64 * 3 / 2;
    let store = Store::open(env.dir.path().join("cache"), limits).unwrap();
    env.fetcher = Fetcher::new(store, env.options.clone());
    env
}

#[tokio::test]
async fn a_release_is_downloaded_again_only_once_it_fits() {
    let new = padded("new", SIZE);
    let served = new.clone();
    let web = Server::start(move |request| match request.header("if-none-match") {
        Some(_) => Response::new(304, ""),
        None => Response::new(200, served.clone()).with("etag", "\"a\""),
    });
    for is_image in [true, false] {
        let env = env_with_small_cache();
        let old = env.registry.push("auth:old", &padded("old", SIZE));
        let old = env.fetch(&old, defaults).await.unwrap().module;
        env.fetcher.store().pin(&old).unwrap();
        let url = match is_image {
            true => env.registry.push_for_istio("auth:new", &new),
            false => web.url("/a.wasm"),
        };
        env.take_request_count();
        for _ in 0..3 {
            assert_eq!(env.fetch(&url, defaults).await.unwrap_err().code(), Code::CacheFull);
        }
        let whole =
            web.take_requests().into_iter().filter(|it| it.header("if-none-match").is_none());
        assert_eq!(env.registry.count("/blobs/") + whole.count(), 1, "{url}");
        env.fetcher.store().unpin(&old.digest).unwrap();
        age(&env.dir.path().join("cache"), &old.digest.hex(), 120);
        // This fetch takes no lease, so the old module can still be evicted.
        let old_url = env.registry.oci("auth:old");
        env.fetch(&old_url, |request| request.takes_lease = false).await.unwrap();
        env.assert_pulled(&url, &new).await;
    }
}

const SIZE: usize = 200_000;
