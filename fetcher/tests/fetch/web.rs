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
    let (lab, module) = (Lab::new(), plugin("v1"));
    let archive = tar(&[("README", b"hi"), ("dist/auth.wasm", &module)]);
    for (index, body) in
        [module.clone(), gzip(&module), gzip(&archive), archive].into_iter().enumerate()
    {
        let file = format!("file://{}", lab.write(&format!("with space {index}"), &body).display());
        lab.registry.tamper("", move |_, _, _| {
            Response::new(200, body.clone()).with("content-type", "text/html")
        });
        for url in [lab.registry.url(&format!("/{index}")), file] {
            assert_eq!(lab.pulls(&url, &module).await.manifest, None);
        }
    }
}

#[tokio::test]
async fn revalidation_is_one_conditional_request() {
    for (validator, condition, value) in
        [("etag", "if-none-match", "W/\"1\""), ("last-modified", "if-modified-since", DATE)]
    {
        let mut lab = Lab::new();
        let url = lab.registry.url("/a.wasm");
        lab.registry.tamper("", move |_, request, _| match request.header(condition) {
            Some(sent) if sent == value => Response::new(304, ""),
            _ => Response::new(200, plugin("v1")).with(validator, value),
        });
        lab.pulls(&url, &plugin("v1")).await;
        lab.restart();
        lab.expect(&url, plain, Hit, &plugin("v1")).await;
        lab.expect(&url, always, Revalidated, &plugin("v1")).await;
        let requests = lab.registry.take_requests();
        assert_eq!(
            requests.iter().map(|request| request.header(condition)).collect::<Vec<_>>(),
            [None, Some(value)]
        );

        lab.registry.tamper("", |_, _, _| Response::new(200, plugin("v2")));
        lab.expect(&url, always, Pulled, &plugin("v2")).await;
        lab.expect(&url, always, Revalidated, &plugin("v2")).await;
    }
}

#[tokio::test]
async fn a_cut_download_is_joined_only_to_the_same_file() {
    let (old, new) = (padded("old", 50_000), padded("new", 50_000));
    for (etag, changes, resumes) in
        [("\"1\"", false, true), ("\"1\"", true, true), ("W/\"1\"", true, false), ("", true, false)]
    {
        let lab = Lab::new();
        let (first, later) = (old.clone(), if changes { new.clone() } else { old.clone() });
        let expected = later.clone();
        lab.registry.tamper("", move |seen, request, _| match seen {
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
        lab.pulls(&lab.registry.url("/a.wasm"), &expected).await;
        assert_eq!(lab.registry.take_requests()[1].header("if-range"), resumes.then_some(etag));
    }
}

#[tokio::test]
async fn a_password_and_a_query_are_used_but_never_shown_or_stored() {
    let lab = Lab::new();
    lab.registry.tamper("", |_, request, _| {
        match (request.header("authorization"), request.parameter("sig")) {
            (Some(sent), Some("hunter3")) if sent == basic("hunter2@") => {
                Response::new(200, plugin("v1"))
            }
            _ => Response::new(403, ""),
        }
    });
    let url =
        |query: &str| format!("http://ci:hunter2%40@{}/a.wasm?sig={query}", lab.registry.host());
    lab.pulls(&url("hunter3"), &plugin("v1")).await;
    assert!(
        !lab.refuses(&url("hunter4"), plain, Code::AccessDenied, &["403", "signature"])
            .await
            .contains("hunter")
    );
    assert!(
        lab.contents().iter().all(|(_, bytes)| !String::from_utf8_lossy(bytes).contains("hunter"))
    );
    // A new signature for the same file is a hit if a pin vouches for it.
    lab.expect(&url("hunter4"), pinned(digest(plugin("v1")), Policy::Always), Hit, &plugin("v1"))
        .await;
}

#[tokio::test]
async fn what_is_not_a_module_is_named() {
    let lab = Lab::new();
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
        lab.registry.tamper("", move |_, _, _| reply.clone());
        lab.refuses(&lab.registry.url("/a.wasm"), plain, code, &[words]).await;
    }
}

#[tokio::test]
async fn a_file_is_read_again_by_default() {
    let lab = Lab::new();
    let url = format!("file://{}", lab.write("a.wasm", plugin("v1")).display());
    lab.pulls(&url, &plugin("v1")).await;
    lab.expect(&url, plain, Revalidated, &plugin("v1")).await;
    lab.write("a.wasm", plugin("v2"));
    lab.pulls(&url, &plugin("v2")).await;
    lab.refuses(&format!("{url}.gone"), plain, Code::NotFound, &["a.wasm.gone"]).await;
    lab.refuses(
        &format!("file://{}", lab.dir.path().display()),
        plain,
        Code::NotFound,
        &["not a regular file"],
    )
    .await;
}

#[tokio::test]
async fn a_rollback_to_an_older_file_is_not_mistaken_for_no_change() {
    for says_its_date in [true, false] {
        let lab = Lab::new();
        lab.registry.tamper("", move |seen, request, _| {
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
        lab.pulls(&lab.registry.url("/latest"), &plugin("v2")).await;
        lab.expect(&lab.registry.url("/latest"), always, Pulled, &plugin("v1")).await;
    }
}

#[tokio::test]
async fn a_bad_file_that_is_mended_within_the_second_is_noticed() {
    let lab = Lab::new();
    let bodies = std::sync::Mutex::new(vec![plugin("mended"), b"\0asm half".to_vec()]);
    let server = larder_testkit::server::Server::start(move |request| {
        match request.header("if-modified-since") {
            Some(_) => Response::new(304, "").with("last-modified", DATE),
            None => Response::new(200, bodies.lock().unwrap().pop().unwrap())
                .with("last-modified", DATE)
                .with("date", DATE),
        }
    });
    lab.refuses(&server.url("/a.wasm"), plain, Code::InvalidModule, &[]).await;
    lab.pulls(&server.url("/a.wasm"), &plugin("mended")).await;
}
