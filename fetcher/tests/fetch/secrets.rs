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

fn private_lab() -> (Lab, String, String) {
    let lab = Lab::with(Registry::start(Auth::Bearer), |_| {});
    let (url, host) = (lab.registry.push("auth:v1", &plugin("v1")), lab.registry.host());
    (lab, url, host)
}

/// The registry wants a client certificate, and takes its TLS settings from the Secret `tls`.
fn mutual_lab(auth: Auth, authority: &Identity, tls: Keys) -> (Lab, String) {
    let server = authority.for_loopback().demanding_clients_of(authority);
    let mut lab = Lab::with(Registry::start_with(auth, Some(&server)), |options| {
        options.stale_if_error = false
    });
    lab.mount(&[("tls", tls)]);
    lab.configure(|entry| entry.tls_secret = Some("tls".into()));
    let url = lab.registry.push("auth:v1", &plugin("v1"));
    (lab, url)
}

#[tokio::test]
async fn a_named_secret_is_the_only_one_used() {
    let (mut lab, url, host) = private_lab();
    lab.mount(&[
        ("good", pull_keys(&host, PASSWORD)),
        ("wrong", pull_keys(&host, "hunter2")),
        ("foreign", pull_keys("elsewhere.example", PASSWORD)),
        ("empty", vec![(".dockerconfigjson", "{}".into())]),
        ("broken", vec![(".dockercfg", "{".into())]),
    ]);
    lab.expect(&url, using("good"), Pulled, &plugin("v1")).await;
    for (secret, words) in [
        ("wrong", format!("with `{host}` of the Secret \"wrong\"")),
        ("foreign", "(it has elsewhere.example)".into()),
        ("empty", "\"empty\" is empty".into()),
        ("broken", "its .dockercfg is not JSON".into()),
        ("gone", "\"gone\" is missing".into()),
    ] {
        lab.refuses(&url, using(secret), Code::AccessDenied, &[&words]).await;
    }
    lab.expect(&url, |request| request.secret = Some("gone".into()), Hit, &plugin("v1")).await;

    lab.configure(|entry| entry.pull_secret = Some("wrong".into()));
    lab.refuses(&url, always, Code::AccessDenied, &["\"wrong\""]).await;
    lab.expect(&url, using("good"), Revalidated, &plugin("v1")).await;
}

#[tokio::test]
async fn with_none_named_the_secrets_come_first_and_no_login_last() {
    let (mut lab, url, host) = private_lab();
    lab.write("config.json", docker_config(&host, "third"));
    lab.mount(&[
        ("a", pull_keys(&host, "first")),
        ("b", pull_keys(&host, "second")),
        ("c", pull_keys("elsewhere.example", "never")),
    ]);
    lab.refuses(
        &url,
        plain,
        Code::AccessDenied,
        &["\"a\"", "\"b\"", "of the docker config", "with no login", "elsewhere.example"],
    )
    .await;
    let requests = lab.registry.take_requests();
    let sent: Vec<_> = requests[1..]
        .iter()
        .map(|request| request.header("authorization").map(str::to_owned))
        .collect();
    assert_eq!(sent, [Some(basic("first")), Some(basic("second")), Some(basic("third")), None]);
}

#[tokio::test]
async fn a_changed_secret_drops_the_token_that_was_made_with_it() {
    let (mut lab, url, host) = private_lab();
    lab.mount(&[("pull", pull_keys(&host, PASSWORD))]);
    lab.expect(&url, using("pull"), Pulled, &plugin("v1")).await;
    lab.rotate("pull", pull_keys(&host, "hunter2")).await;
    lab.refuses(&url, using("pull"), Code::AccessDenied, &[]).await;
    lab.rotate("pull", pull_keys(&host, PASSWORD)).await;
    lab.requests();
    lab.expect(&url, using("pull"), Revalidated, &plugin("v1")).await;
    assert_eq!(lab.registry.count("/token"), 1);
}

#[tokio::test]
async fn a_changed_certificate_drops_its_connections_and_a_refusal_names_it() {
    let authority = Identity::authority();
    let (lab, url) =
        mutual_lab(Auth::Bearer, &authority, tls_keys(&authority.for_loopback(), &authority));
    lab.pulls(&url, &plugin("v1")).await;
    assert!(lab.registry.open_connections() > 0);

    for (keys, words) in [
        (
            tls_keys(&Identity::authority().for_loopback(), &authority),
            "refuses our client certificate",
        ),
        (tls_keys(&authority.issue("old", expired), &authority), "expired on Mon, 01 Jan 2001"),
        (vec![("ca.crt", authority.pem())], "wants a client certificate"),
    ] {
        lab.rotate("tls", keys).await;
        while lab.registry.open_connections() > 0 {
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
        lab.refuses(&url, always, Code::Unavailable, &[words]).await;
    }
    lab.rotate("tls", vec![("ca.crt", String::new())]).await;
    lab.refuses(&url, always, Code::AccessDenied, &["tlsSecret \"tls\"", "empty"]).await;
    lab.rotate("tls", tls_keys(&authority.for_loopback(), &authority)).await;
    lab.expect(&url, always, Revalidated, &plugin("v1")).await;
}

#[tokio::test]
async fn certificate_files_are_read_again_without_a_restart() {
    let authority = Identity::authority();
    let (mut lab, url) = mutual_lab(Auth::None, &authority, Vec::new());
    let write = |lab: &Lab, client: Identity| {
        tls_keys(&client, &authority)
            .into_iter()
            .map(|(name, text)| lab.write(name, text))
            .collect::<Vec<_>>()
    };
    let mut paths = write(&lab, authority.issue("old", expired));
    lab.configure(|entry| {
        (entry.tls_secret, entry.ca_file, entry.key_file, entry.cert_file) =
            (None, paths.pop(), paths.pop(), paths.pop())
    });
    lab.refuses(&url, plain, Code::Unavailable, &["client certificate"]).await;
    write(&lab, authority.for_loopback());
    lab.pulls(&url, &plugin("v1")).await;
}

#[tokio::test]
async fn a_client_certificate_goes_to_the_token_service_and_not_past_a_redirect() {
    let authority = Identity::authority();
    let (lab, url) =
        mutual_lab(Auth::Bearer, &authority, tls_keys(&authority.for_loopback(), &authority));
    let demanding = Registry::start_with(
        Auth::Bearer,
        Some(&authority.for_loopback().demanding_clients_of(&authority)),
    );
    let challenge = format!(r#"Bearer realm="{}""#, demanding.url("/token"));
    let back = lab.registry.url("/back");
    let lenient =
        Server::start_with(Some(&authority.for_loopback()), move |_| Response::redirect(&back));

    for target in [demanding.url("/blob"), lenient.url("/blob")] {
        let challenge = challenge.clone();
        lab.registry.tamper("", move |_, request, reply| match request.path.contains("/blobs/") {
            true => Response::redirect(&target),
            false => reply.with("www-authenticate", &challenge),
        });
        lab.refuses(&url, plain, Code::Unavailable, &["layer", "wants a client certificate"]).await;
    }
    assert_eq!(
        [
            demanding.count("/token"),
            demanding.count("/blob"),
            lenient.count("/blob"),
            lab.registry.count("/back")
        ],
        [1, 0, 1, 0]
    );
}

#[tokio::test]
async fn skipping_verification_covers_one_registry() {
    let stranger = Identity::authority().issue("other.example", expired);
    let mut lab = Lab::with(Registry::start_with(Auth::Bearer, Some(&stranger)), |_| {});
    lab.configure(|entry| entry.insecure_skip_verify = true);
    lab.pulls(&lab.registry.push("auth:v1", &plugin("v1")), &plugin("v1")).await;

    let other = Server::start_with(Some(&stranger), |_| Response::new(200, plugin("v2")));
    let target = other.url("/blob");
    lab.registry.tamper("/blobs/", move |_, _, _| Response::redirect(&target));
    for url in [lab.registry.push("auth:v2", &plugin("v2")), other.url("/a.wasm")] {
        lab.refuses(&url, plain, Code::Unavailable, &["TLS"]).await;
    }
}

#[tokio::test]
async fn a_web_server_gets_only_a_secret_that_was_named_and_only_over_tls() {
    let authority = Identity::authority();
    let (mut lab, _) =
        mutual_lab(Auth::None, &authority, tls_keys(&authority.for_loopback(), &authority));
    let answer = |request: &larder_testkit::server::Request| match request.header("authorization") {
        Some(sent) if sent == basic(PASSWORD) => Response::new(200, plugin("v1")),
        _ => Response::new(401, ""),
    };
    let cleartext = Server::start(answer);
    lab.registry.tamper("", move |_, request, _| answer(request));
    lab.mount(&[
        ("web", pull_keys(&lab.registry.host(), PASSWORD)),
        ("clear", pull_keys(&cleartext.host(), PASSWORD)),
    ]);
    lab.refuses(&lab.registry.url("/a.wasm"), plain, Code::AccessDenied, &["401"]).await;
    lab.refuses(&cleartext.url("/a.wasm"), using("clear"), Code::AccessDenied, &["plain HTTP"])
        .await;
    lab.refuses(
        &lab.registry.url("/a.wasm"),
        using("clear"),
        Code::AccessDenied,
        &["\"clear\" has no login", &cleartext.host()],
    )
    .await;
    lab.expect(&lab.registry.url("/a.wasm"), using("web"), Pulled, &plugin("v1")).await;
}
