//! TLS, redirects and denied networks.

use larder_testkit::{
    certs::{Identity, expired},
    server::{Delivery, Response, Server},
    wasm::plugin,
};

use crate::*;

fn env_with_tls(server: &Identity, trusted: Option<&Identity>) -> (TestEnv, String) {
    let mut env = TestEnv::with(Registry::start_with(Auth::Bearer, Some(server)), |_| {});
    let ca_file = trusted.map(|authority| env.write("ca.crt", authority.pem()));
    env.options.registries.get_mut(&env.registry.host()).unwrap().ca_file = ca_file;
    env.restart();
    let url = env.registry.push("auth:v1", &plugin("v1"));
    (env, url)
}

#[tokio::test]
async fn a_private_authority_or_a_self_signed_certificate_can_be_trusted() {
    let authority = Identity::authority();
    for server in [&authority.for_loopback(), &authority] {
        let (env, url) = env_with_tls(server, Some(&authority));
        env.assert_pulled(&url, &plugin("v1")).await;
    }
}

#[tokio::test]
async fn a_bad_certificate_is_refused_with_its_cause() {
    let (authority, stranger, lapsed) =
        (Identity::authority(), Identity::authority(), Identity::self_signed(expired));
    let misnamed = Identity::self_signed(|params| params.subject_alt_names.clear());
    for (server, trusted, cause) in [
        (&authority.for_loopback(), None, "caFile"),
        (&stranger.for_loopback(), Some(&authority), "issuer"),
        (&stranger, Some(&authority), "issuer"),
        (&authority.issue("other.example", |_| {}), Some(&authority), "another name"),
        (&misnamed, Some(&misnamed), "another name"),
        (&authority.issue("127.0.0.1", expired), Some(&authority), "date"),
        (&lapsed, Some(&lapsed), "date"),
    ] {
        let (env, url) = env_with_tls(server, trusted);
        env.assert_fails(&url, defaults, Code::Unavailable, &["TLS", cause]).await;
        assert_eq!(env.take_request_count(), 0);
    }
}

#[tokio::test]
async fn plain_http_is_never_a_fallback() {
    let env = TestEnv::with(Registry::start(Auth::None), |options| options.registries.clear());
    env.assert_fails(
        &env.registry.push("auth:v1", &plugin("v1")),
        defaults,
        Code::Unavailable,
        &["plainHttp"],
    )
    .await;
    assert_eq!(env.take_request_count(), 0);
}

#[tokio::test]
async fn https_never_leads_to_http() {
    let (authority, cleartext) = (Identity::authority(), Server::start(|_| Response::new(200, "")));
    let target = cleartext.url("/elsewhere");
    let challenge =
        Response::new(401, "").with("www-authenticate", &format!(r#"Bearer realm="{target}""#));
    for reply in [Response::redirect(&target), challenge] {
        let (env, url) = env_with_tls(&authority, Some(&authority));
        env.registry.tamper("", move |_, _, _| reply.clone());
        env.assert_fails(&url, defaults, Code::ForbiddenSource, &["https to http"]).await;
    }
    assert_eq!(cleartext.count(""), 0);
}

#[tokio::test]
async fn credentials_stop_at_the_first_hop_that_leaves_the_origin() {
    let env = TestEnv::with(Registry::start(Auth::Basic), |_| {});
    let back = env.registry.url("/back");
    let storage = Server::start(move |request| {
        Response::redirect(if request.path == "/first" { "/second" } else { &back })
    });
    let away = storage.url("/first?signature=s");
    env.registry.tamper("", move |_, request, reply| match request.path.as_str() {
        "/inside" => Response::redirect(&away),
        "/back" => Response::new(200, plugin("v1")),
        path if path.contains("/blobs/") => Response::redirect("/inside"),
        _ => reply,
    });
    env.assert_pulled(&env.registry.push("auth:v1", &plugin("v1")), &plugin("v1")).await;

    let authorized = |server: &Server| {
        server
            .take_requests()
            .iter()
            .map(|seen| seen.header("authorization").is_some())
            .collect::<Vec<_>>()
    };
    assert_eq!(authorized(&env.registry), [false, true, true, true, false]);
    assert_eq!(authorized(&storage), [false, false]);
}

#[tokio::test]
async fn a_server_behind_a_redirect_gets_no_login_even_if_it_asks() {
    for (auth, works) in
        [(Auth::AnonymousBearer, true), (Auth::Bearer, false), (Auth::Basic, false)]
    {
        let (env, other) =
            (TestEnv::with(Registry::start(Auth::Basic), |_| {}), Registry::start(auth));
        other.push("auth:v1", &plugin("v1"));
        let base = other.url("");
        env.registry.tamper("", move |_, request, reply| match reply.status {
            401 => reply,
            _ => Response::redirect(&format!("{base}{}?signature=hunter2", request.path)),
        });
        let result = env.fetch(&env.registry.oci("auth:v1"), defaults).await;
        assert_eq!(result.is_ok(), works, "{result:?}");
        assert!(!format!("{result:?}").contains("hunter2"));
        assert!(other.take_requests().iter().all(|seen| {
            seen.header("authorization").is_none_or(|sent| sent.starts_with("Bearer"))
        }));
    }
}

#[tokio::test]
async fn a_redirect_loop_ends() {
    let env = TestEnv::new();
    env.registry.tamper("", |_, _, _| Response::redirect("/again"));
    env.assert_fails(&env.registry.oci("auth:v1"), defaults, Code::Unavailable, &["redirects"])
        .await;
    assert_eq!(env.take_request_count(), 11);
}

#[tokio::test]
async fn a_denied_network_is_never_connected_to() {
    let env = TestEnv::with(Registry::start(Auth::None), |options| {
        options.deny_networks = vec!["127.0.0.0/8".parse().unwrap()]
    });
    for url in
        [env.registry.oci("auth:v1"), env.registry.url("/a.wasm").replace("127.0.0.1", "localhost")]
    {
        env.assert_fails(&url, defaults, Code::ForbiddenSource, &["denyNetworks"]).await;
    }
    assert_eq!(env.take_request_count(), 0);
}

#[tokio::test]
async fn the_causes_of_an_error_hold_no_secret_of_the_url() {
    let untrusted = Server::start_with(Some(&Identity::authority().for_loopback()), |_| {
        Response::new(200, plugin("v1"))
    });
    let target = untrusted.url("/a.wasm?signature=hunter2");
    let redirecting = Server::start(move |_| Response::redirect(&target));
    let cut = Server::start(|_| Response::new(200, plugin("v1")).delivered(Delivery::CutAfter(4)));
    for server in [&untrusted, &redirecting, &cut] {
        let url = server.url("/a.wasm?token=hunter2").replace("://", "://hunter2:hunter2@");
        let error = TestEnv::new().fetch(&url, defaults).await.unwrap_err();
        let first: &dyn std::error::Error = &error;
        let chain = std::iter::successors(Some(first), |error| (*error).source());
        let shown: Vec<_> = chain.map(|error| format!("{error} {error:?}")).collect();
        assert!(shown.len() > 2 && !shown.concat().contains("hunter2"), "{shown:#?}");
    }
}
