//! Logins and TLS certificates from Kubernetes Secrets.

use std::time::Duration;

use larder_fetcher::Outcome::*;
use larder_testkit::{
    basic,
    certs::{Identity, expired},
    secrets::{pull_keys, tls_keys},
    server::{Response, Server},
    wasm::plugin,
};

use crate::*;

fn env_with_private_registry() -> (TestEnv, String, String) {
    let env = TestEnv::with(Registry::start(Auth::Bearer), |_| {});
    let (url, host) = (env.registry.push("auth:v1", &plugin("v1")), env.registry.host());
    (env, url, host)
}

/// The registry wants a client certificate, and takes its TLS settings from the Secret `tls`.
fn env_with_mutual_tls(auth: Auth, authority: &Identity, tls: Keys) -> (TestEnv, String) {
    let server = authority.for_loopback().demanding_clients_of(authority);
    let mut env = TestEnv::with(Registry::start_with(auth, Some(&server)), |options| {
        options.stale_if_error = false
    });
    env.mount(&[("tls", tls)]);
    env.configure_registry(|entry| entry.tls_secret = Some("tls".into()));
    let url = env.registry.push("auth:v1", &plugin("v1"));
    (env, url)
}

#[tokio::test]
async fn a_named_secret_is_the_only_one_used() {
    let (mut env, url, host) = env_with_private_registry();
    env.mount(&[
        ("good", pull_keys(&host, PASSWORD)),
        ("wrong", pull_keys(&host, "hunter2")),
        ("foreign", pull_keys("elsewhere.example", PASSWORD)),
        ("empty", vec![(".dockerconfigjson", "{}".into())]),
        ("broken", vec![(".dockercfg", "{".into())]),
    ]);
    env.assert_outcome(&url, with_secret("good"), Pulled, &plugin("v1")).await;
    for (secret, words) in [
        ("wrong", format!("with `{host}` of the Secret \"wrong\"")),
        ("foreign", "(it has elsewhere.example)".into()),
        ("empty", "\"empty\" is empty".into()),
        ("broken", "its .dockercfg is not JSON".into()),
        ("gone", "\"gone\" is missing".into()),
    ] {
        env.assert_fails(&url, with_secret(secret), Code::AccessDenied, &[&words]).await;
    }
    env.assert_outcome(&url, |request| request.secret = Some("gone".into()), Hit, &plugin("v1"))
        .await;

    env.configure_registry(|entry| entry.pull_secret = Some("wrong".into()));
    env.assert_fails(&url, always, Code::AccessDenied, &["\"wrong\""]).await;
    env.assert_outcome(&url, with_secret("good"), Revalidated, &plugin("v1")).await;
}

#[tokio::test]
async fn without_a_named_secret_the_order_is_secrets_then_docker_config_then_anonymous() {
    let (mut env, url, host) = env_with_private_registry();
    env.write("config.json", docker_config(&host, "third"));
    env.mount(&[
        ("a", pull_keys(&host, "first")),
        ("b", pull_keys(&host, "second")),
        ("c", pull_keys("elsewhere.example", "never")),
    ]);
    env.assert_fails(
        &url,
        defaults,
        Code::AccessDenied,
        &["\"a\"", "\"b\"", "of the docker config", "with no login", "elsewhere.example"],
    )
    .await;
    let requests = env.registry.take_requests();
    let sent: Vec<_> = requests[1..]
        .iter()
        .map(|request| request.header("authorization").map(str::to_owned))
        .collect();
    assert_eq!(sent, [Some(basic("first")), Some(basic("second")), Some(basic("third")), None]);
}

#[tokio::test]
async fn a_changed_secret_drops_the_token_that_was_made_with_it() {
    let (mut env, url, host) = env_with_private_registry();
    env.mount(&[("pull", pull_keys(&host, PASSWORD))]);
    env.assert_outcome(&url, with_secret("pull"), Pulled, &plugin("v1")).await;
    env.update_secret("pull", pull_keys(&host, "hunter2")).await;
    env.assert_fails(&url, with_secret("pull"), Code::AccessDenied, &[]).await;
    env.update_secret("pull", pull_keys(&host, PASSWORD)).await;
    env.take_request_count();
    env.assert_outcome(&url, with_secret("pull"), Revalidated, &plugin("v1")).await;
    assert_eq!(env.registry.count("/token"), 1);
}

#[tokio::test]
async fn a_changed_certificate_drops_its_connections_and_a_refusal_names_it() {
    let authority = Identity::authority();
    let (env, url) = env_with_mutual_tls(
        Auth::Bearer,
        &authority,
        tls_keys(&authority.for_loopback(), &authority),
    );
    env.assert_pulled(&url, &plugin("v1")).await;
    assert!(env.registry.open_connections() > 0);

    for (keys, words) in [
        (
            tls_keys(&Identity::authority().for_loopback(), &authority),
            "refuses our client certificate",
        ),
        (tls_keys(&authority.issue("old", expired), &authority), "expired on Mon, 01 Jan 2001"),
        (vec![("ca.crt", authority.pem())], "wants a client certificate"),
    ] {
        env.update_secret("tls", keys).await;
        while env.registry.open_connections() > 0 {
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
        env.assert_fails(&url, always, Code::Unavailable, &[words]).await;
    }
    env.update_secret("tls", vec![("ca.crt", String::new())]).await;
    env.assert_fails(&url, always, Code::AccessDenied, &["tlsSecret \"tls\"", "empty"]).await;
    env.update_secret("tls", tls_keys(&authority.for_loopback(), &authority)).await;
    env.assert_outcome(&url, always, Revalidated, &plugin("v1")).await;
}

#[tokio::test]
async fn certificate_files_are_read_again_without_a_restart() {
    let authority = Identity::authority();
    let (mut env, url) = env_with_mutual_tls(Auth::None, &authority, Vec::new());
    let write = |env: &TestEnv, client: Identity| {
        tls_keys(&client, &authority)
            .into_iter()
            .map(|(name, text)| env.write(name, text))
            .collect::<Vec<_>>()
    };
    let mut paths = write(&env, authority.issue("old", expired));
    env.configure_registry(|entry| {
        (entry.tls_secret, entry.ca_file, entry.key_file, entry.cert_file) =
            (None, paths.pop(), paths.pop(), paths.pop())
    });
    env.assert_fails(&url, defaults, Code::Unavailable, &["client certificate"]).await;
    write(&env, authority.for_loopback());
    env.assert_pulled(&url, &plugin("v1")).await;
}

#[tokio::test]
async fn a_client_certificate_goes_to_the_token_service_and_not_past_a_redirect() {
    let authority = Identity::authority();
    let (env, url) = env_with_mutual_tls(
        Auth::Bearer,
        &authority,
        tls_keys(&authority.for_loopback(), &authority),
    );
    let demanding = Registry::start_with(
        Auth::Bearer,
        Some(&authority.for_loopback().demanding_clients_of(&authority)),
    );
    let challenge = format!(r#"Bearer realm="{}""#, demanding.url("/token"));
    let back = env.registry.url("/back");
    let lenient =
        Server::start_with(Some(&authority.for_loopback()), move |_| Response::redirect(&back));

    for target in [demanding.url("/blob"), lenient.url("/blob")] {
        let challenge = challenge.clone();
        env.registry.tamper("", move |_, request, reply| match request.path.contains("/blobs/") {
            true => Response::redirect(&target),
            false => reply.with("www-authenticate", &challenge),
        });
        env.assert_fails(
            &url,
            defaults,
            Code::Unavailable,
            &["layer", "wants a client certificate"],
        )
        .await;
    }
    assert_eq!(
        [
            demanding.count("/token"),
            demanding.count("/blob"),
            lenient.count("/blob"),
            env.registry.count("/back")
        ],
        [1, 0, 1, 0]
    );
}

#[tokio::test]
async fn skipping_verification_covers_one_registry() {
    let stranger = Identity::authority().issue("other.example", expired);
    let mut env = TestEnv::with(Registry::start_with(Auth::Bearer, Some(&stranger)), |_| {});
    env.configure_registry(|entry| entry.insecure_skip_verify = true);
    env.assert_pulled(&env.registry.push("auth:v1", &plugin("v1")), &plugin("v1")).await;

    let other = Server::start_with(Some(&stranger), |_| Response::new(200, plugin("v2")));
    let target = other.url("/blob");
    env.registry.tamper("/blobs/", move |_, _, _| Response::redirect(&target));
    for url in [env.registry.push("auth:v2", &plugin("v2")), other.url("/a.wasm")] {
        env.assert_fails(&url, defaults, Code::Unavailable, &["TLS"]).await;
    }
}

#[tokio::test]
async fn a_web_server_gets_only_a_secret_that_was_named_and_only_over_tls() {
    let authority = Identity::authority();
    let (mut env, _) = env_with_mutual_tls(
        Auth::None,
        &authority,
        tls_keys(&authority.for_loopback(), &authority),
    );
    let answer = |request: &larder_testkit::server::Request| match request.header("authorization") {
        Some(sent) if sent == basic(PASSWORD) => Response::new(200, plugin("v1")),
        _ => Response::new(401, ""),
    };
    let cleartext = Server::start(answer);
    env.registry.tamper("", move |_, request, _| answer(request));
    env.mount(&[
        ("web", pull_keys(&env.registry.host(), PASSWORD)),
        ("clear", pull_keys(&cleartext.host(), PASSWORD)),
    ]);
    env.assert_fails(&env.registry.url("/a.wasm"), defaults, Code::AccessDenied, &["401"]).await;
    env.assert_fails(
        &cleartext.url("/a.wasm"),
        with_secret("clear"),
        Code::AccessDenied,
        &["plain HTTP"],
    )
    .await;
    env.assert_fails(
        &env.registry.url("/a.wasm"),
        with_secret("clear"),
        Code::AccessDenied,
        &["\"clear\" has no login", &cleartext.host()],
    )
    .await;
    env.assert_outcome(&env.registry.url("/a.wasm"), with_secret("web"), Pulled, &plugin("v1"))
        .await;
}
