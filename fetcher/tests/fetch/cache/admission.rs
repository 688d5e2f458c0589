//! The admission check, with which a caller refuses modules before they are cached or served.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering},
};

use futures_util::future::join_all;
use larder_testkit::{server::Response, wasm::plugin};

use crate::*;

/// Restarts with an admission check that refuses `plugin("bad")`. The returned function says how
/// often the check has run.
fn refuse_bad(env: &mut TestEnv) -> impl Fn() -> usize + use<> {
    let calls = Arc::new(AtomicUsize::new(0));
    let counter = calls.clone();
    env.options.admission = Some(Arc::new(move |path| {
        counter.fetch_add(1, Ordering::SeqCst);
        Ok((fs::read(path)? == plugin("bad")).then(|| "it is\nbad".to_owned()))
    }));
    env.restart();
    move || calls.load(Ordering::SeqCst)
}

#[tokio::test]
async fn a_refused_release_is_downloaded_once_and_never_replaces_the_cached_one() {
    let mut env = TestEnv::new();
    let calls = refuse_bad(&mut env);
    let url = env.registry.push("auth:v1", &plugin("good"));
    env.assert_pulled(&url, &plugin("good")).await;
    env.registry.push("auth:v1", &plugin("bad"));
    env.take_request_count();

    for _ in 0..3 {
        env.assert_fails(&url, always, Code::IncompatibleModule, &[r"it is\nbad"]).await;
        env.assert_outcome(&url, defaults, Outcome::Hit, &plugin("good")).await;
    }
    assert_eq!((env.registry.count("/blobs/"), calls()), (1, 2));
    let file = format!("file://{}", env.write("bad.wasm", plugin("bad")).display());
    env.assert_fails(&file, defaults, Code::IncompatibleModule, &[]).await;
}

#[tokio::test]
async fn a_module_cached_before_the_check_existed_is_checked_once_and_can_be_replaced() {
    let mut env = TestEnv::new();
    let [good, bad] =
        ["good", "bad"].map(|name| env.registry.push(&format!("{name}:v1"), &plugin(name)));
    env.assert_pulled(&good, &plugin("good")).await;
    let digest = env.assert_pulled(&bad, &plugin("bad")).await.module.digest;

    let calls = refuse_bad(&mut env);
    let good_module = plugin("good");
    join_all((0..16).map(|_| env.assert_outcome(&good, defaults, Outcome::Hit, &good_module)))
        .await;
    for adjust in [defaults, never, always] {
        assert_eq!(env.fetch(&bad, adjust).await.unwrap_err().code(), Code::IncompatibleModule);
    }
    assert_eq!(env.fetcher.module(digest).await.unwrap_err().code(), Code::IncompatibleModule);
    assert_eq!(calls(), 2);

    env.registry.tamper("/", |_, _, _| Response::new(503, ""));
    assert_eq!(env.fetch(&bad, always).await.unwrap_err().code(), Code::IncompatibleModule);
    env.registry.stop_tampering();
    env.restart();
    env.registry.push("bad:v1", &plugin("mended"));
    env.assert_outcome(&bad, always, Outcome::Pulled, &plugin("mended")).await;
}
