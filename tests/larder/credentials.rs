//! Tests credential helpers, mounted Secrets and how their failures are reported.

use larder_testkit::{
    PASSWORD, basic,
    certs::{Identity, expired},
    eventually, files,
    registry::IDENTITY_TOKEN,
    secrets::{calls, mount, pull_keys, script, tls_keys},
    wasm::plugin,
};
use serde_json::json;

use crate::*;

/// Puts `docker-credential-test` on the command's `PATH`.
fn with_helper(home: &Home, command: &mut Command, body: &str) -> PathBuf {
    script(&home.path("bin/docker-credential-test"), body);
    command
        .env("PATH", format!("{}:{}", home.path("bin").display(), std::env::var("PATH").unwrap()));
    home.path("bin/docker-credential-test")
}

fn helper_answer(username: &str, secret: &str) -> String {
    format!("echo '{}'", json!({"ServerURL": "", "Username": username, "Secret": secret}))
}

#[test]
fn a_local_docker_config_may_name_a_helper() {
    for (by_host, body, problem) in [
        (true, helper_answer("ci", PASSWORD), None),
        (false, helper_answer("<token>", IDENTITY_TOKEN), None),
        (
            false,
            "echo credentials not found in native keychain; exit 1".into(),
            Some("has no login"),
        ),
        (true, "exit 1".into(), Some("failed with exit status: 1")),
    ] {
        let (home, registry) = Home::with_registry(Auth::Bearer);
        let config = match by_host {
            true => json!({"credsStore": "other", "credHelpers": {registry.host(): "test"}}),
            false => json!({"auths": {registry.host(): {}}, "credsStore": "test"}),
        };
        home.write(".docker/config.json", config.to_string());
        let mut warm = home.larder(&format!("warm {}", registry.push("a:v1", &plugin("a"))));
        let helper = with_helper(&home, &mut warm, &body);
        let ran = CommandOutput::from(warm.output().unwrap()).exits(problem.is_some().into());
        problem.map(|problem| ran.stderr_contains(&[&format!("docker-credential-test {problem}")]));
        assert_eq!(calls(&helper), [format!("get {}", registry.host())]);
    }
}

#[test]
fn a_helper_that_failed_is_asked_again_by_the_next_pull() {
    let (home, registry) = Home::with_registry(Auth::AnonymousBearer);
    let url = registry.push("a:latest", &plugin("a"));
    home.write(".docker/config.json", r#"{"credsStore": "test"}"#);
    let mut serve = home.larder("serve");
    let helper = with_helper(&home, &mut serve, "exit 1");
    let sidecar = Sidecar::start(&mut serve);
    assert_eq!(sidecar.lookup(&url, &[])["outcome"], "pulled");

    script(&helper, &helper_answer("ci", PASSWORD));
    for _ in 0..2 {
        assert_eq!(sidecar.lookup(&url, &[])["outcome"], "revalidated");
    }
    let requests = registry.take_requests();
    assert!(requests.iter().any(|it| it.header("authorization") == Some(&basic(PASSWORD))));
    assert_eq!(calls(&helper).len(), 2);
}

#[test]
fn a_helper_that_a_secret_names_is_never_run() {
    let (home, registry) = Home::with_registry(Auth::Bearer);
    let config = json!({"auths": {registry.host(): {}}, "credsStore": "test", "credHelpers": {registry.host(): "test"}});
    mount(&home.path("secrets/pull"), &[(".dockerconfigjson", config.to_string())]);
    for flags in ["", "--secret pull"] {
        let mut warm = home.larder(&format!(
            "warm --secrets-dir secrets {flags} {}",
            registry.push("a:v1", &plugin("a"))
        ));
        let helper = with_helper(&home, &mut warm, &helper_answer("ci", PASSWORD));
        CommandOutput::from(warm.output().unwrap())
            .exits(1)
            .stderr_contains(&["access_denied", "\"pull\""]);
        assert!(calls(&helper).is_empty());
    }
}

#[test]
fn failures_are_reported_by_name_and_key_and_leak_nothing_at_trace_level() {
    let (home, authority) = (Home::new(""), Identity::authority());
    let registry = Registry::start_with(
        Auth::Bearer,
        Some(&authority.for_loopback().demanding_clients_of(&authority)),
    );
    let (host, url) = (registry.host(), registry.push("a:latest", &plugin("a")));
    let clients =
        [authority.for_loopback(), authority.issue("old", expired), authority.for_loopback()];
    let secret = |name: &str, keys: Vec<_>| mount(&home.path("secrets").join(name), &keys);
    secret("tls", tls_keys(&clients[0], &authority));
    secret("wrong", pull_keys(&host, "hunter2"));
    secret("broken", vec![(".dockerconfigjson", r#"{"auths": "hunter2"#.into())]);
    home.write(".docker/config.json", r#"{"credsStore": "test"}"#);
    script(&home.path("bin/cloud"), "echo $TOKEN; echo $TOKEN >&2");
    let provider = json!({
        "name": "cloud", "apiVersion": "credentialprovider.kubelet.k8s.io/v1", "matchImages": [host],
        "defaultCacheDuration": "1h", "env": [{"name": "TOKEN", "value": "hunter2"}],
    });
    home.write("providers.json", json!({"providers": [provider]}).to_string());
    let config = json!({
        "credentials": {"secretsDir": "secrets", "providerConfig": "providers.json", "providerBinDir": "bin"},
        "registries": {&host: {"tlsSecret": "tls"}, "lax.example": {"insecureSkipVerify": true}},
    });
    home.write("larder.json", config.to_string());
    let mut serve = home.larder("serve --config larder.json --log-level trace");
    with_helper(&home, &mut serve, "echo hunter2; echo hunter2 >&2; exit 1");
    let mut sidecar = Sidecar::start(&mut serve);

    let mut seen = String::new();
    let mut until = |sidecar: &Sidecar, words: &str| {
        eventually(words, || {
            let answer = sidecar.lookup(&url, &[]).to_string();
            seen += &answer;
            answer.contains(words).then_some(answer)
        })
    };
    let refusal = until(&sidecar, "access_denied");
    for part in
        ["Secret \\\"wrong", "Secret \\\"broken", "docker-credential-test", "provider cloud"]
    {
        assert!(refusal.contains(part), "{refusal}");
    }
    secret("pull", pull_keys(&host, PASSWORD));
    until(&sidecar, "pulled");
    secret(
        "tls",
        vec![
            ("tls.crt", clients[2].pem()),
            ("tls.key", clients[1].key.serialize_pem()),
            ("ca.crt", authority.pem()),
        ],
    );
    assert!(
        sidecar.process.await_line("last good value").contains(r#""secret":"tls","key":"tls.key""#)
    );
    assert_eq!(sidecar.lookup(&url, &[])["outcome"], "revalidated");
    secret("tls", tls_keys(&clients[1], &authority));
    assert!(until(&sidecar, "stale").contains("refuses our client certificate"));

    let (metrics, log) = (sidecar.get("/metrics").text(), sidecar.process.log());
    assert!(metrics.contains(&format!(r#"larder_certificate_expiry_timestamp_seconds{{registry="{host}",kind="client"}} 978307200"#)), "{metrics}");
    assert!(
        log.contains(r#""secret":"broken","key":".dockerconfigjson""#)
            && log.contains("insecureSkipVerify"),
        "{log}"
    );
    seen += &(metrics + &log + &sidecar.get("/v1/modules").text());
    seen.extend(
        files(&home.cache())
            .iter()
            .map(|path| String::from_utf8_lossy(&fs::read(path).unwrap()).into_owned()),
    );
    let keys = clients.map(|client| client.key.serialize_pem().lines().nth(2).unwrap().to_owned());
    let others = ["hunter2", "horse", "token-0-", &basic("hunter2")[6..], &basic(PASSWORD)[6..]]
        .map(String::from);
    for secret in keys.iter().chain(&others) {
        assert!(!seen.contains(secret), "{secret} is in {seen}");
    }
}
