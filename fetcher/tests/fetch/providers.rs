use std::time::Duration;

use futures_util::future::join_all;
use larder_credentials::Provider;
use larder_testkit::{
    secrets::{calls, script},
    wasm::plugin,
};
use serde_json::{Value, json};

use crate::*;

const API_VERSION: &str = "credentialprovider.kubelet.k8s.io/v1";

/// No docker config, and one plugin for the repositories under `team`.
fn lab_with(body: impl FnOnce(&str) -> String) -> (Lab, PathBuf) {
    lab_behind(Auth::Basic, body)
}

fn lab_behind(auth: Auth, body: impl FnOnce(&str) -> String) -> (Lab, PathBuf) {
    let mut lab = Lab::with(Registry::start(auth), |options| {
        options.silence_timeout = Duration::from_secs(2)
    });
    let (host, program) = (lab.registry.host(), lab.dir.path().join("bin/cloud"));
    lab.write("config.json", "{}");
    script(&program, &body(&host));
    let config = format!(
        "kind: CredentialProviderConfig\nproviders:\n  - name: cloud\n    apiVersion: {API_VERSION}\n    \
         matchImages: ['{}/team']\n    defaultCacheDuration: 12h\n    args: [get]\n    env: [{{name: SECRET, value: '{PASSWORD}'}}]\n",
        host.replace("127", "*"),
    );
    lab.options.providers =
        Provider::load_all(&lab.write("providers.yaml", config), program.parent().unwrap())
            .unwrap();
    lab.restart();
    (lab, program)
}

fn answer(host: &str, scope: &str, duration: Option<&str>) -> String {
    let auth = json!({host: {"username": "ci", "password": "$SECRET"}});
    let reply = json!({"apiVersion": API_VERSION, "kind": "CredentialProviderResponse", "cacheKeyType": scope, "cacheDuration": duration, "auth": auth});
    format!("cat <<END\n{reply}\nEND")
}

#[tokio::test]
async fn a_plugin_runs_as_often_as_its_answer_says() {
    for (scope, duration, runs) in [
        ("Global", None, 1),
        ("Registry", Some("1h0m0s"), 1),
        ("Image", None, 3),
        ("Registry", Some("0s"), 6),
    ] {
        let (lab, program) = lab_with(|host| answer(host, scope, duration));
        let urls = ["a", "b", "c"]
            .map(|name| lab.registry.push(&format!("team/{name}:latest"), &plugin("v1")));
        for _ in 0..2 {
            join_all(urls.iter().map(|url| lab.fetch(url, plain)))
                .await
                .into_iter()
                .for_each(|result| drop(result.unwrap()));
        }
        lab.refuses(&lab.registry.oci("other/a:v1"), plain, Code::AccessDenied, &[]).await;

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
async fn a_plugin_runs_only_when_earlier_logins_fail() {
    let (lab, program) = lab_with(|host| answer(host, "Image", None));
    lab.write("config.json", docker_config(&lab.registry.host(), PASSWORD));
    lab.pulls(&lab.registry.push("team/a:v1", &plugin("v1")), &plugin("v1")).await;
    assert!(calls(&program).is_empty());
}

#[tokio::test]
async fn a_failing_plugin_is_named_and_never_quoted() {
    for (body, words) in [
        ("echo $SECRET; echo $SECRET >&2; exit 3".to_owned(), "exit status: 3"),
        ("echo \"\\\"$SECRET\\\"\"".into(), "did not print the JSON"),
        ("exec yes $SECRET".into(), "more than 1 MiB"),
        ("exec sleep 600".into(), "timed out"),
        (answer("elsewhere.example", "Image", None), "has no login"),
        (
            answer("elsewhere.example", "Image", None).replace("/v1", "/v2"),
            "CredentialProviderResponse",
        ),
    ] {
        let (lab, _) = lab_with(|_| body);
        let message = lab
            .refuses(
                &lab.registry.oci("team/a:v1"),
                plain,
                Code::AccessDenied,
                &["the provider cloud", words],
            )
            .await;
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
async fn a_plugin_that_hangs_on_one_image_fails_no_other_and_is_ended_with_its_children() {
    let hang =
        r#"tail -n 1 "$0.calls" | grep -q slow && { sleep 600 & echo $! >"$0.child"; wait; }"#;
    let (lab, program) = lab_with(|host| format!("{hang}\n{}", answer(host, "Image", None)));
    let [slow, quick] =
        ["slow", "quick"].map(|name| lab.registry.push(&format!("team/{name}:v1"), &plugin(name)));
    let second = async {
        while !program.with_extension("child").exists() {
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
        lab.pulls(&quick, &plugin("quick")).await
    };
    assert!(
        tokio::join!(lab.fetch(&slow, plain), second)
            .0
            .unwrap_err()
            .to_string()
            .contains("timed out")
    );

    let child = fs::read_to_string(program.with_extension("child")).unwrap();
    let is_gone =
        || fs::read(format!("/proc/{}/cmdline", child.trim())).unwrap_or_default().is_empty();
    larder_testkit::eventually("the child is gone", || is_gone().then_some(()));
}

#[tokio::test]
async fn an_outage_of_the_plugin_gives_the_stale_copy() {
    let (lab, program) = lab_with(|host| answer(host, "Image", Some("0s")));
    let url = lab.registry.push("team/a:latest", &plugin("v1"));
    lab.pulls(&url, &plugin("v1")).await;
    script(&program, "exit 1");
    lab.expect(&url, plain, Outcome::Stale, &plugin("v1")).await;
}

/// Pulls, and says whether that sent the password, to get a token.
async fn logs_in(lab: &Lab, url: &str) -> bool {
    lab.requests();
    assert!(lab.fetch(url, always).await.unwrap().failure.is_none());
    let password = larder_testkit::basic(PASSWORD);
    lab.registry.take_requests().iter().any(|it| it.header("authorization") == Some(&password))
}

async fn skip(seconds: u64) {
    tokio::time::pause();
    tokio::time::advance(Duration::from_secs(seconds)).await;
    tokio::time::resume();
}

#[tokio::test]
async fn an_anonymous_token_does_not_outlast_the_trouble_of_a_plugin() {
    let good = |host: &str| answer(host, "Registry", None);
    type Case<'a> = (&'a dyn Fn(&str) -> String, u64);
    let cases: [Case<'_>; 4] = [
        (&|_| "exit 1".into(), 1),
        (&|_| "exec sleep 600".into(), 301),
        (&|_| good("elsewhere.example"), 301),
        (&|host| good(host).replace("$SECRET", "expired"), 301),
    ];
    for (trouble, seconds) in cases {
        let (lab, program) = lab_behind(Auth::AnonymousBearer, trouble);
        let url = lab.registry.push("team/a:v1", &plugin("v1"));
        assert!(!logs_in(&lab, &url).await);
        if seconds > 1 {
            assert!(!logs_in(&lab, &url).await);
            assert_eq!(calls(&program).len(), 1);
        }
        script(&program, &good(&lab.registry.host()));
        skip(seconds).await;
        assert!(logs_in(&lab, &url).await, "{}", trouble("host"));
    }
}

#[tokio::test]
async fn a_login_that_the_registry_refused_once_is_tried_again() {
    let lab = Lab::with(Registry::start(Auth::AnonymousBearer), |_| {});
    let url = lab.registry.push("team/a:v1", &plugin("v1"));
    lab.registry.set_password("not yet");
    lab.pulls(&url, &plugin("v1")).await;
    lab.registry.set_password(PASSWORD);
    assert!(!logs_in(&lab, &url).await);
    skip(301).await;
    assert!(logs_in(&lab, &url).await);
}

#[tokio::test]
async fn an_unreadable_docker_config_is_an_outage_that_ends_when_it_is_mended() {
    for auth in [Auth::AnonymousBearer, Auth::Bearer] {
        let lab = Lab::with(Registry::start(auth), |_| {});
        let url = lab.registry.push("team/a:latest", &plugin("v1"));
        assert!(logs_in(&lab, &url).await);
        let config = docker_config(&lab.registry.host(), PASSWORD);
        lab.write("config.json", &config[..20]);
        let outcome = if auth == Auth::Bearer { Outcome::Stale } else { Outcome::Revalidated };
        let failure = lab.expect(&url, plain, outcome, &plugin("v1")).await.failure;
        assert!(failure.is_none_or(|it| it.to_string().contains("config.json is not JSON")));
        lab.write("config.json", config);
        assert!(logs_in(&lab, &url).await);
    }
}
