//! Tests `larder push` against a server that records what it is sent.

use larder_testkit::{
    PASSWORD, basic, docker_config,
    server::{Response, Server},
    wasm::plugin,
};

use crate::{plugins::broken, *};

/// A registry that wants the password, and takes uploads at `location`.
fn registry(location: String) -> (Home, Server, String) {
    let server = Server::start(move |request| match &*request.method {
        _ if request.header("authorization") != Some(&basic(PASSWORD)) => {
            Response::new(401, "").with("www-authenticate", "Basic realm=test")
        }
        "HEAD" => Response::new(404, ""),
        "POST" => Response::new(202, "").with("location", &location),
        _ => Response::new(201, ""),
    });
    let home = Home::new(&server.host());
    home.write(".docker/config.json", docker_config(&server.host(), PASSWORD));
    home.write("good.wasm", plugin("one"));
    let url = format!("oci://{}/team/auth:v1", server.host());
    (home, server, url)
}

#[test]
fn a_module_that_fails_its_check_or_its_tests_causes_no_request() {
    let (home, server, url) = registry("/upload".into());
    home.write("bad.wasm", broken());
    home.write("tests.yaml", "[{name: no token is refused, expect: {status: 401}}]");
    home.run(&format!("push bad.wasm {url}")).exits(1).stderr_contains(&["nothing was pushed"]);
    let refused = home.run(&format!("push --tests tests.yaml good.wasm {url}")).exits(1);
    assert_eq!(refused.stderr_contains(&["FAIL  no token is refused"]).stdout, "");
    let line = &home.run(&format!("push --json bad.wasm {url}")).exits(1).objects()[0];
    assert_eq!((&line["manifestDigest"], text(&line["check"], "verdict")), (&Value::Null, "fail"));
    plugins::declare(&home, &[plugins::auth(&url, "testsFile: tests.yaml")], "");
    home.run(&format!("push -c larder.yaml good.wasm {url}"))
        .exits(1)
        .stderr_contains(&["FAIL  no token"]);
    home.run(&format!("push --offline good.wasm {url}")).exits(1).stderr_contains(&["offline"]);
    assert_eq!(server.count(""), 0);
}

#[test]
fn the_manifest_goes_last_and_the_login_does_not_follow_an_upload_to_another_server() {
    let storage = Server::start(|_| Response::new(201, ""));
    let (home, server, url) = registry(storage.url("/upload?state=1"));
    home.run(&format!("push good.wasm {url}")).exits(0);
    let uploads = storage.take_requests();
    assert_eq!(uploads[1].parameter("digest"), Some(&*larder_testkit::digest(plugin("one"))));
    assert!(uploads.iter().all(|it| it.header("authorization").is_none()));
    assert_eq!(uploads[0].parameter("state"), Some("1"));
    assert_eq!(server.take_requests().pop().unwrap().path, "/v2/team/auth/manifests/v1");
}

#[test]
fn a_server_that_answers_200_to_everything_is_no_success() {
    let server = Server::start(|_| Response::new(200, "<html>Log in</html>"));
    let home = Home::new(&server.host());
    home.write("good.wasm", plugin("one"));
    let pushed = home.run(&format!("push good.wasm {}/auth:v1", server.host()));
    pushed.exits(1).stderr_contains(&["not 201 Created"]);
}

#[test]
fn wrong_arguments_are_named() {
    let (home, _server, url) = registry("/upload".into());
    let by_digest = format!("{url}@{}", larder_testkit::digest(""));
    for target in ["auth:v1", "team/auth", "https://plugins.example/auth.wasm", &by_digest] {
        home.run(&format!("push good.wasm {target}"))
            .exits(2)
            .stderr_contains(&["needs a registry"]);
    }
    home.run(&format!("push {url} good.wasm")).exits(2).stderr_contains(&["module comes first"]);
    home.run(&format!("push missing.wasm {url}")).exits(1).stderr_contains(&["missing.wasm"]);
}
