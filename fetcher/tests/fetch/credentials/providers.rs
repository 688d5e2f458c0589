//! Logins from the kubelet's credential provider programs.

use std::{
    path::Path,
    time::{Duration, Instant},
};

use futures_util::future::join_all;
use larder_credentials::Provider;
use larder_testkit::{
    secrets::{calls, script},
    wasm::plugin,
};
use serde_json::{Value, json};

use crate::*;

const API_VERSION: &str = "credentialprovider.kubelet.k8s.io/v1";
/// A busy machine must not make a provider time out, so only [`time_out`] lets this pass.
const TIMEOUT_SECONDS: u64 = 100;
/// A provider's shell script that never ends, and leaves the id of its child.
const HANG: &str = r#"{ sleep 600 & echo $! >"$0.id"; mv "$0.id" "$0.child"; wait; }"#;

/// An environment with an empty docker config, and one credential provider for the repositories
/// under `team`. `body` turns the registry's host into the provider's shell script. Also returns
/// the script's path.
fn env_with_provider(body: impl FnOnce(&str) -> String) -> (TestEnv, PathBuf) {
    env_with_auth_and_provider(Auth::Basic, body)
}

fn env_with_auth_and_provider(auth: Auth, body: impl FnOnce(&str) -> String) -> (TestEnv, PathBuf) {
    let mut env = TestEnv::with(Registry::start(auth), |options| {
        options.silence_timeout = Duration::from_secs(TIMEOUT_SECONDS)
    });
    let (host, program) = (env.registry.host(), env.dir.path().join("bin/cloud"));
    env.write("config.json", "{}");
    script(&program, &body(&host));
    let config = format!(
        "kind: CredentialProviderConfig\nproviders:\n  - name: cloud\n    apiVersion: {API_VERSION}\n    \
         matchImages: ['{}/team']\n    defaultCacheDuration: 12h\n    args: [get]\n    env: [{{name: SECRET, value: '{PASSWORD}'}}]\n",
        host.replace("127", "*"),
    );
    env.options.providers =
        Provider::load_all(&env.write("providers.yaml", config), program.parent().unwrap())
            .unwrap();
    env.restart();
    (env, program)
}

/// A provider's shell script that prints a login for `host`, with this cache key type and cache
/// duration.
fn login_script(host: &str, scope: &str, duration: Option<&str>) -> String {
    let auth = json!({host: {"username": "ci", "password": "$SECRET"}});
    let reply = json!({"apiVersion": API_VERSION, "kind": "CredentialProviderResponse", "cacheKeyType": scope, "cacheDuration": duration, "auth": auth});
    format!("cat <<END\n{reply}\nEND")
}

#[tokio::test]
async fn a_providers_login_is_cached_as_its_response_says() {
    for (scope, duration, runs) in [
        ("Global", None, 1),
        ("Registry", Some("1h0m0s"), 1),
        ("Image", None, 3),
        ("Registry", Some("0s"), 6),
    ] {
        let (env, program) = env_with_provider(|host| login_script(host, scope, duration));
        let urls = ["a", "b", "c"]
            .map(|name| env.registry.push(&format!("team/{name}:latest"), &plugin("v1")));
        for _ in 0..2 {
            join_all(urls.iter().map(|url| env.fetch(url, defaults)))
                .await
                .into_iter()
                .for_each(|result| drop(result.unwrap()));
        }
        env.assert_fails(&env.registry.oci("other/a:v1"), defaults, Code::AccessDenied, &[]).await;

        let calls = calls(&program);
        assert_eq!(calls.len(), runs, "{scope} {duration:?}");
        let request: Value = serde_json::from_str(calls[0].strip_prefix("get ").unwrap()).unwrap();
        assert_eq!(
            (&request["kind"], &request["apiVersion"]),
            (&json!("CredentialProviderRequest"), &json!(API_VERSION))
        );
        assert!(urls.contains(&format!("oci://{}:latest", request["image"].as_str().unwrap())));
    }
}

#[tokio::test]
async fn a_provider_runs_only_when_earlier_logins_fail() {
    let (env, program) = env_with_provider(|host| login_script(host, "Image", None));
    env.write("config.json", docker_config(&env.registry.host(), PASSWORD));
    env.assert_pulled(&env.registry.push("team/a:v1", &plugin("v1")), &plugin("v1")).await;
    assert!(calls(&program).is_empty());
}

#[tokio::test]
async fn an_error_names_the_failing_provider_and_never_quotes_its_output() {
    for (body, words) in [
        ("echo $SECRET; echo $SECRET >&2; exit 3".to_owned(), "exit status: 3"),
        ("echo \"\\\"$SECRET\\\"\"".into(), "did not print the JSON"),
        ("exec yes $SECRET".into(), "more than 1 MiB"),
        (HANG.into(), "timed out"),
        (login_script("elsewhere.example", "Image", None), "has no login"),
        (
            login_script("elsewhere.example", "Image", None).replace("/v1", "/v2"),
            "CredentialProviderResponse",
        ),
    ] {
        let (env, program) = env_with_provider(|_| body);
        let (url, words) = (env.registry.oci("team/a:v1"), ["the provider cloud", words]);
        let pull = env.assert_fails(&url, defaults, Code::AccessDenied, &words);
        let message = time_out(&program, pull).await;
        assert!(!message.contains("horse"), "{message}");
    }
}

#[test]
fn a_mistake_in_the_configuration_is_named() {
    let dir = TempDir::new().unwrap();
    let good = format!(
        "providers: [{{name: gone, apiVersion: {API_VERSION}, matchImages: [a.example], defaultCacheDuration: 0}}]"
    );
    for (config, words) in [
        (String::new(), "no `providers`"),
        (good.replace("matchImages", "matchImage"), "matchImages"),
        (good.replace(": 0", ": soon"), "12h"),
        (good.replace("gone", "../sh"), "a path"),
        (good.replace("gone", "' '"), "an empty name"),
        (good.replace("gone", r#""a\nb""#), "a control character"),
        (good.replace("gone", "' gone '"), "/gone: No such file"),
        (good.replace("/v1", "/v9"), "apiVersion"),
        (good.clone(), "gone: No such file"),
    ] {
        fs::write(dir.path().join("config"), config).unwrap();
        let message =
            Provider::load_all(&dir.path().join("config"), dir.path()).err().unwrap().to_string();
        assert!(message.contains(words), "{message}");
    }
}

#[tokio::test]
async fn a_provider_that_hangs_on_one_image_fails_no_other_and_is_killed_with_its_children() {
    let hang = format!(r#"tail -n 1 "$0.calls" | grep -q slow && {HANG}"#);
    let (env, program) =
        env_with_provider(|host| format!("{hang}\n{}", login_script(host, "Image", None)));
    let [slow, quick] =
        ["slow", "quick"].map(|name| env.registry.push(&format!("team/{name}:v1"), &plugin(name)));
    let second = async {
        await_hang(&program).await;
        env.assert_pulled(&quick, &plugin("quick")).await;
        advance_clock(TIMEOUT_SECONDS).await;
    };
    let (first, ()) = tokio::join!(env.fetch(&slow, defaults), second);
    assert!(first.unwrap_err().to_string().contains("timed out"));

    let child = fs::read_to_string(program.with_extension("child")).unwrap();
    let is_gone =
        || fs::read(format!("/proc/{}/cmdline", child.trim())).unwrap_or_default().is_empty();
    larder_testkit::eventually("the child is gone", || is_gone().then_some(()));
}

#[tokio::test]
async fn a_failing_provider_gives_the_stale_copy() {
    let (env, program) = env_with_provider(|host| login_script(host, "Image", Some("0s")));
    let url = env.registry.push("team/a:latest", &plugin("v1"));
    env.assert_pulled(&url, &plugin("v1")).await;
    script(&program, "exit 1");
    env.assert_outcome(&url, defaults, Outcome::Stale, &plugin("v1")).await;
}

/// Pulls, and says whether that sent the password, to get a token.
async fn logs_in(env: &TestEnv, url: &str) -> bool {
    env.take_request_count();
    assert!(env.fetch(url, always).await.unwrap().failure.is_none());
    let password = larder_testkit::basic(PASSWORD);
    env.registry.take_requests().iter().any(|it| it.header("authorization") == Some(&password))
}

async fn await_hang(program: &Path) {
    while !program.with_extension("child").exists() {
        tokio::time::sleep(Duration::from_millis(5)).await;
    }
}

/// Runs `pull`. If its provider hangs, that provider's time runs out at once.
async fn time_out<T>(program: &Path, pull: impl Future<Output = T>) -> T {
    let mut pull = std::pin::pin!(pull);
    tokio::select! {
        result = &mut pull => return result,
        () = await_hang(program) => advance_clock(TIMEOUT_SECONDS).await,
    }
    pull.await
}

async fn advance_clock(seconds: u64) {
    tokio::time::pause();
    tokio::time::advance(Duration::from_secs(seconds)).await;
    tokio::time::resume();
}

#[tokio::test]
async fn an_anonymous_token_is_replaced_once_the_provider_works_again() {
    let good = |host: &str| login_script(host, "Registry", None);
    type Case<'a> = (&'a dyn Fn(&str) -> String, u64);
    let cases: [Case<'_>; 4] = [
        (&|_| "exit 1".into(), 1),
        (&|_| HANG.into(), 301),
        (&|_| good("elsewhere.example"), 301),
        (&|host| good(host).replace("$SECRET", "expired"), 301),
    ];
    for (trouble, seconds) in cases {
        let (env, program) = env_with_auth_and_provider(Auth::AnonymousBearer, trouble);
        let url = env.registry.push("team/a:v1", &plugin("v1"));
        let began = Instant::now();
        assert!(!time_out(&program, logs_in(&env, &url)).await);
        if seconds > 1 {
            assert!(!logs_in(&env, &url).await);
            assert_eq!(calls(&program).len(), 1);
        }
        script(&program, &good(&env.registry.host()));
        // On a busy machine even `exit 1` may be a slow failure, which is retried later.
        advance_clock(if began.elapsed() < Duration::from_secs(2) { seconds } else { 301 }).await;
        assert!(logs_in(&env, &url).await, "{}", trouble("host"));
    }
}

#[tokio::test]
async fn a_login_that_the_registry_refused_once_is_tried_again() {
    let env = TestEnv::with(Registry::start(Auth::AnonymousBearer), |_| {});
    let url = env.registry.push("team/a:v1", &plugin("v1"));
    env.registry.set_password("not yet");
    env.assert_pulled(&url, &plugin("v1")).await;
    env.registry.set_password(PASSWORD);
    assert!(!logs_in(&env, &url).await);
    advance_clock(301).await;
    assert!(logs_in(&env, &url).await);
}

#[tokio::test]
async fn an_unreadable_docker_config_counts_as_an_outage_until_it_is_fixed() {
    for auth in [Auth::AnonymousBearer, Auth::Bearer] {
        let env = TestEnv::with(Registry::start(auth), |_| {});
        let url = env.registry.push("team/a:latest", &plugin("v1"));
        assert!(logs_in(&env, &url).await);
        let config = docker_config(&env.registry.host(), PASSWORD);
        env.write("config.json", &config[..20]);
        let outcome = if auth == Auth::Bearer { Outcome::Stale } else { Outcome::Revalidated };
        let failure = env.assert_outcome(&url, defaults, outcome, &plugin("v1")).await.failure;
        assert!(failure.is_none_or(|it| it.to_string().contains("config.json is not JSON")));
        env.write("config.json", config);
        assert!(logs_in(&env, &url).await);
    }
}
