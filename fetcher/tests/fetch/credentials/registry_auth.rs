//! Basic and Bearer authentication with logins from a docker config.

use futures_util::StreamExt;
use larder_testkit::{
    basic, fuzz,
    registry::{IDENTITY_TOKEN, error},
    server::{Response, Server},
    unbase64,
    wasm::plugin,
};
use serde_json::json;

use crate::*;

fn env_with_module(auth: Auth) -> (TestEnv, String) {
    let env = TestEnv::with(Registry::start(auth), |_| {});
    let url = env.registry.push("team/auth:v1", &plugin("v1"));
    (env, url)
}

#[tokio::test]
async fn no_credential_is_sent_without_a_challenge() {
    let (env, url) = env_with_module(Auth::None);
    env.assert_pulled(&url, &plugin("v1")).await;
    assert!(
        env.registry
            .take_requests()
            .iter()
            .all(|request| request.header("authorization").is_none())
    );
}

#[tokio::test]
async fn a_public_repository_needs_no_login_and_survives_a_wrong_one() {
    for config in ["{}", "not JSON", "wrong"] {
        let (env, url) = env_with_module(Auth::AnonymousBearer);
        env.write(
            "config.json",
            if config == "wrong" {
                docker_config(&env.registry.host(), "wrong")
            } else {
                config.into()
            },
        );
        env.assert_pulled(&url, &plugin("v1")).await;
    }
}

#[tokio::test]
async fn each_matching_login_is_tried_in_turn() {
    for auth in [Auth::Basic, Auth::Bearer] {
        let (env, url) = env_with_module(auth);
        let host = env.registry.host();
        let login = |password| json!({"username": "ci", "password": password});
        env.write(
            "config.json",
            json!({"auths": {format!("{host}/team"): login("old"), host: login(PASSWORD)}})
                .to_string(),
        );
        env.assert_pulled(&url, &plugin("v1")).await;
    }
}

#[tokio::test]
async fn a_refusal_says_what_was_tried_and_a_new_password_needs_no_restart() {
    for auth in [Auth::Basic, Auth::Bearer] {
        let (env, url) = env_with_module(auth);
        let host = env.registry.host();
        env.assert_pulled(&url, &plugin("v1")).await;

        env.write("config.json", docker_config("elsewhere.example", PASSWORD));
        env.assert_fails(
            &url,
            always,
            Code::AccessDenied,
            &["401", "no login for", "elsewhere.example"],
        )
        .await;
        env.write("config.json", "{");
        let uncached = env.registry.oci("team/auth:v2");
        env.assert_fails(&uncached, always, Code::AccessDenied, &["config.json is not JSON"]).await;
        env.write("config.json", docker_config(&host, "hunter2"));
        let message = env
            .assert_fails(
                &url,
                always,
                Code::AccessDenied,
                &[&format!("with `{host}` of the docker config")],
            )
            .await;
        assert!(!message.contains("hunter2"));

        env.write("config.json", docker_config(&host, PASSWORD));
        env.assert_outcome(&url, always, Outcome::Revalidated, &plugin("v1")).await;
    }
}

#[tokio::test]
async fn a_secret_that_the_registry_echoes_is_not_repeated() {
    let (env, url) = env_with_module(Auth::Basic);
    env.registry.tamper("/manifests/", |_, request, response| {
        match request.header("authorization") {
            Some(sent) => error(403, "DENIED", &format!("you sent {sent}")),
            None => response,
        }
    });
    assert!(
        !env.assert_fails(&url, defaults, Code::AccessDenied, &["403"])
            .await
            .contains(&basic(PASSWORD)[6..])
    );
}

#[tokio::test]
async fn an_identity_token_is_exchanged_by_post() {
    let (env, url) = env_with_module(Auth::Bearer);
    env.write(
        "config.json",
        json!({"auths": {env.registry.host(): {"identitytoken": IDENTITY_TOKEN}}}).to_string(),
    );
    env.assert_pulled(&url, &plugin("v1")).await;
    let trade = &env.registry.take_requests()[1];
    assert_eq!(
        (trade.method.as_str(), trade.parameter("grant_type")),
        ("POST", Some("refresh_token"))
    );
}

#[tokio::test]
async fn token_replies_may_take_any_usual_shape() {
    for shape in [
        r#"{"access_token": TOKEN}"#,
        r#"{"token": TOKEN, "access_token": "", "expires_in": "300"}"#,
        r#"{"token": null, "access_token": TOKEN, "expires_in": 0, "issued_at": "never"}"#,
        r#"{"token": TOKEN, "expires_in": 0.000001}"#,
        r#"{"token": TOKEN, "expires_in": 1e300}"#,
    ] {
        let (env, url) = env_with_module(Auth::Bearer);
        env.registry.tamper("/token", move |_, _, reply| {
            Response::new(200, shape.replace("TOKEN", &reply.json()["token"].to_string()))
        });
        env.assert_pulled(&url, &plugin("v1")).await;
        assert_eq!(env.take_request_count(), 4, "{shape}");
        env.assert_outcome(&url, always, Outcome::Revalidated, &plugin("v1")).await;
        // An expired token is renewed without a new challenge.
        assert_eq!(
            env.take_request_count(),
            if shape.contains("0.000001") { 2 } else { 1 },
            "{shape}"
        );
    }
}

#[tokio::test]
async fn useless_token_replies_are_errors() {
    for (body, code, words) in [
        (r#"{"token": "a\nb"}"#.to_owned(), Code::AccessDenied, "a header cannot"),
        (LOGIN_PAGE.to_owned(), Code::Unavailable, "without a token"),
        (" ".repeat(300 << 10), Code::TooLarge, "getting a token"),
    ] {
        let (env, url) = env_with_module(Auth::Bearer);
        env.registry.tamper("/token", move |_, _, _| Response::new(200, body.clone()));
        env.assert_fails(&url, defaults, code, &[words]).await;
    }
}

#[tokio::test]
async fn fuzz_a_damaged_token_reply_gives_the_module_or_an_error_without_the_token() {
    const SECRET: &str = "zq7zq7";
    let words = ["-", "1e999", "99999999999999999999", "null", "\\u0000", "\"access_token\":"];
    let pulls = fuzz::cases(60).map(async |mut case| {
        let (env, url) = env_with_module(Auth::Bearer);
        let shape = json!({"token": "@", "expires_in": 300, "refresh_token": SECRET});
        let shape = case.mutate_text(&shape.to_string(), &words);
        let (issue, issued) = std::sync::mpsc::channel();
        env.registry.tamper("/token", move |_, _, reply| {
            let token = reply.json()["token"].as_str().unwrap().to_owned();
            let body = shape.replace('@', &token);
            let _ = issue.send(token);
            Response::new(200, body)
        });
        match env.fetch(&url, defaults).await {
            Ok(_) => {
                drop(env.assert_outcome(&url, always, Outcome::Revalidated, &plugin("v1")).await)
            }
            Err(error) => {
                let (shown, mut secrets) =
                    (format!("{error} {error:?}"), issued.try_iter().chain([SECRET.into()]));
                assert!(secrets.all(|secret| !shown.contains(&secret)), "{shown}");
            }
        }
    });
    futures_util::stream::iter(pulls).for_each_concurrent(20, |pull| pull).await;
}

#[tokio::test]
async fn a_revoked_token_is_replaced() {
    let (env, url) = env_with_module(Auth::Bearer);
    env.assert_pulled(&url, &plugin("v1")).await;
    env.registry.revoke_tokens();
    env.assert_outcome(&url, always, Outcome::Revalidated, &plugin("v1")).await;
}

#[tokio::test]
async fn a_challenge_is_fetched_from_the_api_root_if_a_repository_sends_none() {
    for status in [401, 403, 404] {
        let (env, url) = env_with_module(Auth::Bearer);
        env.registry.tamper("/team/", move |_, _, reply| {
            if reply.status == 401 { Response::new(status, "") } else { reply }
        });
        env.assert_pulled(&url, &plugin("v1")).await;
    }
}

#[tokio::test]
async fn basic_is_tried_when_the_token_service_refuses() {
    let (env, url) = env_with_module(Auth::Basic);
    let tokens = Server::start(|_| Response::new(401, ""));
    let both = format!(r#"Basic realm="r", Bearer realm="{}""#, tokens.url("/token"));
    env.registry.tamper("", move |_, _, reply| reply.with("www-authenticate", &both));
    env.assert_pulled(&url, &plugin("v1")).await;
    assert_eq!(tokens.count("/token"), 1);
}

#[tokio::test]
async fn a_cached_token_that_is_refused_with_400_is_replaced() {
    for step in ["/manifests/", "/blobs/"] {
        let (env, url) = env_with_module(Auth::Bearer);
        env.assert_pulled(&url, &plugin("v1")).await;
        let url = env.registry.push("team/auth:v2", &plugin("v2"));
        env.registry.tamper(step, |seen, _, reply| match seen {
            0 => error(400, "DENIED", "Your Authorization Token is invalid."),
            _ => reply,
        });
        env.take_request_count();
        env.assert_pulled(&url, &plugin("v2")).await;
        assert_eq!(env.registry.count("/token"), 1, "{step}");
    }
}

#[tokio::test]
async fn the_repositorys_own_scope_is_asked_for_beside_a_placeholder() {
    let (own, placeholder) = ("repository:team/auth:pull", "repository:user/image:pull");
    for (only_at_root, scopes) in [(false, [placeholder, own]), (true, [own, placeholder])] {
        let (env, url) = env_with_module(Auth::Bearer);
        let challenge = format!(r#"Bearer realm="/token",scope="{placeholder}""#);
        env.registry.tamper("", move |_, request, reply| match (reply.status, &*request.path) {
            (_, "/token") if request.parameters.iter().any(|(_, value)| value == own) => {
                Response::new(200, json!({"token": format!("token-0-{own}")}).to_string())
            }
            (401, path) if only_at_root && path != "/v2/" => Response::new(401, ""),
            (401, _) => reply.with("www-authenticate", &challenge),
            _ => reply,
        });
        env.assert_pulled(&url, &plugin("v1")).await;
        let requests = env.registry.take_requests();
        let asked = &requests.iter().find(|request| request.path == "/token").unwrap().parameters;
        assert_eq!(asked.iter().map(|(_, scope)| scope).collect::<Vec<_>>(), scopes);
    }
}

#[tokio::test]
async fn an_identity_token_is_sent_by_get_to_a_service_that_has_no_post() {
    for status in [404, 405] {
        let (env, url) = env_with_module(Auth::Bearer);
        let config = json!({"auths": {env.registry.host(): {"identitytoken": IDENTITY_TOKEN}}});
        env.write("config.json", config.to_string());
        env.registry.tamper("/token", move |_, request, refusal| {
            let login = request.header("authorization").map(|sent| unbase64(&sent[6..]));
            match &*request.method {
                "POST" => Response::new(status, ""),
                _ if login == Some(format!("<token>:{IDENTITY_TOKEN}").into()) => {
                    assert_eq!(request.parameter("refresh_token"), None);
                    let token = format!("token-0-{}", request.parameter("scope").unwrap());
                    Response::new(200, json!({"token": token}).to_string())
                }
                _ => refusal,
            }
        });
        env.assert_pulled(&url, &plugin("v1")).await;
    }
}
