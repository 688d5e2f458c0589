use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering},
};

use futures_util::future::join_all;
use larder_testkit::{server::Response, wasm::plugin};

use crate::*;

/// Restarts with a check that refuses `plugin("bad")`, and returns how often it is called.
fn refuse_bad(lab: &mut Lab) -> impl Fn() -> usize + use<> {
    let calls = Arc::new(AtomicUsize::new(0));
    let counter = calls.clone();
    lab.options.admission = Some(Arc::new(move |path| {
        counter.fetch_add(1, Ordering::SeqCst);
        Ok((fs::read(path)? == plugin("bad")).then(|| "it is\nbad".to_owned()))
    }));
    lab.restart();
    move || calls.load(Ordering::SeqCst)
}

#[tokio::test]
async fn a_refused_release_is_downloaded_once_and_never_replaces_the_cached_one() {
    let mut lab = Lab::new();
    let calls = refuse_bad(&mut lab);
    let url = lab.registry.push("auth:v1", &plugin("good"));
    lab.pulls(&url, &plugin("good")).await;
    lab.registry.push("auth:v1", &plugin("bad"));
    lab.requests();

    for _ in 0..3 {
        lab.refuses(&url, always, Code::IncompatibleModule, &[r"it is\nbad"]).await;
        lab.expect(&url, plain, Outcome::Hit, &plugin("good")).await;
    }
    assert_eq!((lab.registry.count("/blobs/"), calls()), (1, 2));
    let file = format!("file://{}", lab.write("bad.wasm", plugin("bad")).display());
    lab.refuses(&file, plain, Code::IncompatibleModule, &[]).await;
}

#[tokio::test]
async fn what_was_cached_under_other_rules_is_checked_once_and_can_be_replaced() {
    let mut lab = Lab::new();
    let [good, bad] =
        ["good", "bad"].map(|name| lab.registry.push(&format!("{name}:v1"), &plugin(name)));
    lab.pulls(&good, &plugin("good")).await;
    let digest = lab.pulls(&bad, &plugin("bad")).await.module.digest;

    let calls = refuse_bad(&mut lab);
    let good_module = plugin("good");
    join_all((0..16).map(|_| lab.expect(&good, plain, Outcome::Hit, &good_module))).await;
    for adjust in [plain, never, always] {
        assert_eq!(lab.fetch(&bad, adjust).await.unwrap_err().code(), Code::IncompatibleModule);
    }
    assert_eq!(lab.fetcher.module(digest).await.unwrap_err().code(), Code::IncompatibleModule);
    assert_eq!(calls(), 2);

    lab.registry.tamper("/", |_, _, _| Response::new(503, ""));
    assert_eq!(lab.fetch(&bad, always).await.unwrap_err().code(), Code::IncompatibleModule);
    lab.registry.stop_tampering();
    lab.restart();
    lab.registry.push("bad:v1", &plugin("mended"));
    lab.expect(&bad, always, Outcome::Pulled, &plugin("mended")).await;
}
