//! Releases that do not fit in the cache.

use larder_testkit::{
    server::{Response, Server},
    wasm::padded,
};

use crate::*;

/// Its cache has room for one module of [`SIZE`].
fn small_lab() -> Lab {
    let (mut lab, mut limits) = (Lab::new(), Limits::default());
    limits.max_cache_size = SIZE as u64 * 3 / 2;
    let store = Store::open(lab.dir.path().join("cache"), limits).unwrap();
    lab.fetcher = Fetcher::new(store, lab.options.clone());
    lab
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
        let lab = small_lab();
        let old = lab.registry.push("auth:old", &padded("old", SIZE));
        let old = lab.fetch(&old, |request| request.takes_lease = false).await.unwrap().module;
        lab.fetcher.store().pin(&old).unwrap();
        let url = match is_image {
            true => lab.registry.push_for_istio("auth:new", &new),
            false => web.url("/a.wasm"),
        };
        lab.requests();
        for _ in 0..3 {
            assert_eq!(lab.fetch(&url, plain).await.unwrap_err().code(), Code::CacheFull);
        }
        let whole =
            web.take_requests().into_iter().filter(|it| it.header("if-none-match").is_none());
        assert_eq!(lab.registry.count("/blobs/") + whole.count(), 1, "{url}");
        // It could not give way if its fetch had taken a lease.
        lab.fetcher.store().unpin(&old.digest).unwrap();
        lab.pulls(&url, &new).await;
    }
}

const SIZE: usize = 200_000;
