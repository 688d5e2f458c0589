//! Modules at `http://` and `file://` URLs.

use larder_fetcher::Outcome::*;
use larder_testkit::{
    archive::{gzip, tar},
    basic, digest,
    server::{Delivery, Response},
    wasm::{padded, plugin},
};

use crate::*;

const DATE: &str = "Sun, 06 Nov 1994 08:49:37 GMT";

#[tokio::test]
async fn a_module_or_an_archive_is_served_whatever_its_content_type() {
    let (env, module) = (TestEnv::new(), plugin("v1"));
    let archive = tar(&[("README", b"hi"), ("dist/auth.wasm", &module)]);
    for (index, body) in
        [module.clone(), gzip(&module), gzip(&archive), archive].into_iter().enumerate()
    {
        let file = format!("file://{}", env.write(&format!("with space {index}"), &body).display());
        env.registry.tamper("", move |_, _, _| {
            Response::new(200, body.clone()).with("content-type", "text/html")
        });
        for url in [env.registry.url(&format!("/{index}")), file] {
            assert_eq!(env.assert_pulled(&url, &module).await.manifest, None);
        }
    }
}

#[tokio::test]
async fn revalidation_is_one_conditional_request() {
    for (validator, condition, value) in
        [("etag", "if-none-match", "W/\"1\""), ("last-modified", "if-modified-since", DATE)]
    {
        let mut env = TestEnv::new();
        let url = env.registry.url("/a.wasm");
        env.registry.tamper("", move |_, request, _| match request.header(condition) {
            Some(sent) if sent == value => Response::new(304, ""),
            _ => Response::new(200, plugin("v1")).with(validator, value),
        });
        env.assert_pulled(&url, &plugin("v1")).await;
        env.restart();
        env.assert_outcome(&url, defaults, Hit, &plugin("v1")).await;
        env.assert_outcome(&url, always, Revalidated, &plugin("v1")).await;
        let requests = env.registry.take_requests();
        assert_eq!(
            requests.iter().map(|request| request.header(condition)).collect::<Vec<_>>(),
            [None, Some(value)]
        );

        env.registry.tamper("", |_, _, _| Response::new(200, plugin("v2")));
        env.assert_outcome(&url, always, Pulled, &plugin("v2")).await;
        env.assert_outcome(&url, always, Revalidated, &plugin("v2")).await;
    }
}

#[tokio::test]
async fn a_cut_download_resumes_only_if_the_file_is_unchanged() {
    let (old, new) = (padded("old", 50_000), padded("new", 50_000));
    for (etag, changes, resumes) in
        [("\"1\"", false, true), ("\"1\"", true, true), ("W/\"1\"", true, false), ("", true, false)]
    {
        let env = TestEnv::new();
        let (first, later) = (old.clone(), if changes { new.clone() } else { old.clone() });
        let expected = later.clone();
        env.registry.tamper("", move |seen, request, _| match seen {
            0 if etag.is_empty() => {
                Response::new(200, first.clone()).delivered(Delivery::CutAfter(9000))
            }
            0 => Response::new(200, first.clone())
                .with("etag", etag)
                .delivered(Delivery::CutAfter(9000)),
            _ => {
                Response::ranged(request, &later).with("etag", if changes { "\"2\"" } else { etag })
            }
        });
        env.assert_pulled(&env.registry.url("/a.wasm"), &expected).await;
        assert_eq!(env.registry.take_requests()[1].header("if-range"), resumes.then_some(etag));
    }
}

#[tokio::test]
async fn a_password_and_a_query_are_used_but_never_shown_or_stored() {
    let env = TestEnv::new();
    env.registry.tamper("", |_, request, _| {
        match (request.header("authorization"), request.parameter("sig")) {
            (Some(sent), Some("hunter3")) if sent == basic("hunter2@") => {
                Response::new(200, plugin("v1"))
            }
            _ => Response::new(403, ""),
        }
    });
    let url =
        |query: &str| format!("http://ci:hunter2%40@{}/a.wasm?sig={query}", env.registry.host());
    env.assert_pulled(&url("hunter3"), &plugin("v1")).await;
    assert!(
        !env.assert_fails(&url("hunter4"), defaults, Code::AccessDenied, &["403", "signature"])
            .await
            .contains("hunter")
    );
    assert!(
        env.cache_contents()
            .iter()
            .all(|(_, bytes)| !String::from_utf8_lossy(bytes).contains("hunter"))
    );
    // A new signature for the same file is a hit if a pin vouches for it.
    env.assert_outcome(
        &url("hunter4"),
        pinned(digest(plugin("v1")), Policy::Always),
        Hit,
        &plugin("v1"),
    )
    .await;
}

#[tokio::test]
async fn a_response_that_is_no_module_is_described_in_the_error() {
    let env = TestEnv::new();
    for (reply, code, words) in [
        (
            Response::new(200, LOGIN_PAGE).with("content-type", "application/wasm"),
            Code::InvalidModule,
            "HTML",
        ),
        (Response::new(200, gzip(LOGIN_PAGE.as_bytes())), Code::InvalidModule, "HTML"),
        (
            Response::new(200, "version https://git-lfs.example/spec/v1"),
            Code::InvalidModule,
            "Git LFS",
        ),
        (Response::new(200, &plugin("v1")[..99]), Code::InvalidModule, "truncated"),
        (
            Response::new(200, plugin("v1")).delivered(Delivery::Overlong),
            Code::TooLarge,
            "maxModuleSize",
        ),
        (Response::new(200, tar(&[("README", b"")])), Code::NoModule, "README"),
        (Response::new(404, LOGIN_PAGE), Code::NotFound, "404"),
    ] {
        env.registry.tamper("", move |_, _, _| reply.clone());
        env.assert_fails(&env.registry.url("/a.wasm"), defaults, code, &[words]).await;
    }
}

#[tokio::test]
async fn a_file_is_read_again_by_default() {
    let env = TestEnv::new();
    let url = format!("file://{}", env.write("a.wasm", plugin("v1")).display());
    env.assert_pulled(&url, &plugin("v1")).await;
    env.assert_outcome(&url, defaults, Revalidated, &plugin("v1")).await;
    env.write("a.wasm", plugin("v2"));
    env.assert_pulled(&url, &plugin("v2")).await;
    env.assert_fails(&format!("{url}.gone"), defaults, Code::NotFound, &["a.wasm.gone"]).await;
    env.assert_fails(
        &format!("file://{}", env.dir.path().display()),
        defaults,
        Code::NotFound,
        &["not a regular file"],
    )
    .await;
}

#[tokio::test]
async fn a_rollback_to_an_older_file_is_not_mistaken_for_no_change() {
    for says_its_date in [true, false] {
        let env = TestEnv::new();
        env.registry.tamper("", move |seen, request, _| {
            match (request.path.as_str(), request.header("if-modified-since")) {
                ("/latest", _) => Response::redirect(if seen == 0 { "/v2" } else { "/v1" }),
                ("/v2", _) => Response::new(200, plugin("v2")).with("last-modified", DATE),
                (_, Some(_)) if says_its_date => {
                    Response::new(304, "").with("last-modified", &DATE.replace("08:", "07:"))
                }
                (_, Some(_)) => Response::new(304, ""),
                _ => Response::new(200, plugin("v1")),
            }
        });
        env.assert_pulled(&env.registry.url("/latest"), &plugin("v2")).await;
        env.assert_outcome(&env.registry.url("/latest"), always, Pulled, &plugin("v1")).await;
    }
}

#[tokio::test]
async fn a_bad_file_that_is_fixed_without_a_new_last_modified_is_noticed() {
    let env = TestEnv::new();
    let bodies = std::sync::Mutex::new(vec![plugin("mended"), b"\0asm half".to_vec()]);
    let server = larder_testkit::server::Server::start(move |request| {
        match request.header("if-modified-since") {
            Some(_) => Response::new(304, "").with("last-modified", DATE),
            None => Response::new(200, bodies.lock().unwrap().pop().unwrap())
                .with("last-modified", DATE)
                .with("date", DATE),
        }
    });
    env.assert_fails(&server.url("/a.wasm"), defaults, Code::InvalidModule, &[]).await;
    env.assert_pulled(&server.url("/a.wasm"), &plugin("mended")).await;
}
