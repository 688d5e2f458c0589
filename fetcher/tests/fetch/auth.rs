use larder_testkit::{
    basic,
    registry::{IDENTITY_TOKEN, error},
    server::{Response, Server},
    unbase64,
    wasm::plugin,
};
use serde_json::json;

use crate::*;

fn lab(auth: Auth) -> (Lab, String) {
    let lab = Lab::with(Registry::start(auth), |_| {});
    let url = lab.registry.push("team/auth:v1", &plugin("v1"));
    (lab, url)
}

#[tokio::test]
async fn no_credential_is_sent_unasked() {
    let (lab, url) = lab(Auth::None);
    lab.pulls(&url, &plugin("v1")).await;
    assert!(
        lab.registry
            .take_requests()
            .iter()
            .all(|request| request.header("authorization").is_none())
    );
}

#[tokio::test]
async fn a_public_repository_needs_no_login_and_survives_a_wrong_one() {
    for config in ["{}", "not JSON", "wrong"] {
        let (lab, url) = lab(Auth::AnonymousBearer);
        lab.write(
            "config.json",
            if config == "wrong" {
                docker_config(&lab.registry.host(), "wrong")
            } else {
                config.into()
            },
        );
        lab.pulls(&url, &plugin("v1")).await;
    }
}

#[tokio::test]
async fn each_matching_login_is_tried_in_turn() {
    for auth in [Auth::Basic, Auth::Bearer] {
        let (lab, url) = lab(auth);
        let host = lab.registry.host();
        let login = |password| json!({"username": "ci", "password": password});
        lab.write(
            "config.json",
            json!({"auths": {format!("{host}/team"): login("old"), host: login(PASSWORD)}})
                .to_string(),
        );
        lab.pulls(&url, &plugin("v1")).await;
    }
}

#[tokio::test]
async fn a_refusal_says_what_was_tried_and_a_new_password_needs_no_restart() {
    for auth in [Auth::Basic, Auth::Bearer] {
        let (lab, url) = lab(auth);
        let host = lab.registry.host();
        lab.pulls(&url, &plugin("v1")).await;

        lab.write("config.json", docker_config("elsewhere.example", PASSWORD));
        lab.refuses(
            &url,
            always,
            Code::AccessDenied,
            &["401", "no login for", "elsewhere.example"],
        )
        .await;
        lab.write("config.json", "{");
        let uncached = lab.registry.oci("team/auth:v2");
        lab.refuses(&uncached, always, Code::AccessDenied, &["config.json is not JSON"]).await;
        lab.write("config.json", docker_config(&host, "hunter2"));
        let message = lab
            .refuses(
                &url,
                always,
                Code::AccessDenied,
                &[&format!("with `{host}` of the docker config")],
            )
            .await;
        assert!(!message.contains("hunter2"));

        lab.write("config.json", docker_config(&host, PASSWORD));
        lab.expect(&url, always, Outcome::Revalidated, &plugin("v1")).await;
    }
}

#[tokio::test]
async fn a_secret_that_the_registry_echoes_is_not_repeated() {
    let (lab, url) = lab(Auth::Basic);
    lab.registry.tamper("/manifests/", |_, request, response| {
        match request.header("authorization") {
            Some(sent) => error(403, "DENIED", &format!("you sent {sent}")),
            None => response,
        }
    });
    assert!(
        !lab.refuses(&url, plain, Code::AccessDenied, &["403"])
            .await
            .contains(&basic(PASSWORD)[6..])
    );
}

#[tokio::test]
async fn an_identity_token_is_traded_by_post() {
    let (lab, url) = lab(Auth::Bearer);
    lab.write(
        "config.json",
        json!({"auths": {lab.registry.host(): {"identitytoken": IDENTITY_TOKEN}}}).to_string(),
    );
    lab.pulls(&url, &plugin("v1")).await;
    let trade = &lab.registry.take_requests()[1];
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
        let (lab, url) = lab(Auth::Bearer);
        lab.registry.tamper("/token", move |_, _, reply| {
            Response::new(200, shape.replace("TOKEN", &reply.json()["token"].to_string()))
        });
        lab.pulls(&url, &plugin("v1")).await;
        assert_eq!(lab.requests(), 4, "{shape}");
        lab.expect(&url, always, Outcome::Revalidated, &plugin("v1")).await;
        // An expired token is renewed without a new challenge.
        assert_eq!(lab.requests(), if shape.contains("0.000001") { 2 } else { 1 }, "{shape}");
    }
}

#[tokio::test]
async fn useless_token_replies_are_errors() {
    for (body, code, words) in [
        (r#"{"token": "a\nb"}"#.to_owned(), Code::AccessDenied, "a header cannot"),
        (LOGIN_PAGE.to_owned(), Code::Unavailable, "without a token"),
        (" ".repeat(300 << 10), Code::TooLarge, "getting a token"),
    ] {
        let (lab, url) = lab(Auth::Bearer);
        lab.registry.tamper("/token", move |_, _, _| Response::new(200, body.clone()));
        lab.refuses(&url, plain, code, &[words]).await;
    }
}

#[tokio::test]
async fn a_revoked_token_is_replaced() {
    let (lab, url) = lab(Auth::Bearer);
    lab.pulls(&url, &plugin("v1")).await;
    lab.registry.revoke_tokens();
    lab.expect(&url, always, Outcome::Revalidated, &plugin("v1")).await;
}

#[tokio::test]
async fn a_registry_that_challenges_only_at_its_root_is_asked_there() {
    for status in [401, 403, 404] {
        let (lab, url) = lab(Auth::Bearer);
        lab.registry.tamper("/team/", move |_, _, reply| {
            if reply.status == 401 { Response::new(status, "") } else { reply }
        });
        lab.pulls(&url, &plugin("v1")).await;
    }
}

#[tokio::test]
async fn basic_is_tried_when_the_token_service_refuses() {
    let (lab, url) = lab(Auth::Basic);
    let tokens = Server::start(|_| Response::new(401, ""));
    let both = format!(r#"Basic realm="r", Bearer realm="{}""#, tokens.url("/token"));
    lab.registry.tamper("", move |_, _, reply| reply.with("www-authenticate", &both));
    lab.pulls(&url, &plugin("v1")).await;
    assert_eq!(tokens.count("/token"), 1);
}

#[tokio::test]
async fn a_cached_token_that_is_refused_with_400_is_replaced() {
    for step in ["/manifests/", "/blobs/"] {
        let (lab, url) = lab(Auth::Bearer);
        lab.pulls(&url, &plugin("v1")).await;
        let url = lab.registry.push("team/auth:v2", &plugin("v2"));
        lab.registry.tamper(step, |seen, _, reply| match seen {
            0 => error(400, "DENIED", "Your Authorization Token is invalid."),
            _ => reply,
        });
        lab.requests();
        lab.pulls(&url, &plugin("v2")).await;
        assert_eq!(lab.registry.count("/token"), 1, "{step}");
    }
}

#[tokio::test]
async fn the_repositorys_own_scope_is_asked_for_beside_a_placeholder() {
    let (own, placeholder) = ("repository:team/auth:pull", "repository:user/image:pull");
    for (only_at_root, scopes) in [(false, [placeholder, own]), (true, [own, placeholder])] {
        let (lab, url) = lab(Auth::Bearer);
        let challenge = format!(r#"Bearer realm="/token",scope="{placeholder}""#);
        lab.registry.tamper("", move |_, request, reply| match (reply.status, &*request.path) {
            (_, "/token") if request.parameters.iter().any(|(_, value)| value == own) => {
                Response::new(200, json!({"token": format!("token-0-{own}")}).to_string())
            }
            (401, path) if only_at_root && path != "/v2/" => Response::new(401, ""),
            (401, _) => reply.with("www-authenticate", &challenge),
            _ => reply,
        });
        lab.pulls(&url, &plugin("v1")).await;
        let requests = lab.registry.take_requests();
        let asked = &requests.iter().find(|request| request.path == "/token").unwrap().parameters;
        assert_eq!(asked.iter().map(|(_, scope)| scope).collect::<Vec<_>>(), scopes);
    }
}

#[tokio::test]
async fn an_identity_token_is_sent_by_get_to_a_service_that_has_no_post() {
    for status in [404, 405] {
        let (lab, url) = lab(Auth::Bearer);
        let config = json!({"auths": {lab.registry.host(): {"identitytoken": IDENTITY_TOKEN}}});
        lab.write("config.json", config.to_string());
        lab.registry.tamper("/token", move |_, request, refusal| {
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
        lab.pulls(&url, &plugin("v1")).await;
    }
}
