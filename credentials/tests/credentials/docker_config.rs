//! Docker configs in the forms that people and tools write.

use larder_credentials::{Credential, DockerConfig, Keyring};

use secrecy::ExposeSecret;
use serde_json::json;

/// The base64 of `ci:hunter:2`.
const AUTH: &str = "Y2k6aHVudGVyOjI=";

fn matching_keys(keys: &[&str], registry: &str, repository: &str) -> Vec<String> {
    let auths: serde_json::Map<_, _> =
        keys.iter().map(|key| (key.to_string(), json!({"auth": AUTH}))).collect();
    let keyring = Keyring::parse(&json!({"auths": auths}).to_string()).unwrap();
    keyring.logins(registry, repository).iter().map(|login| login.key().to_owned()).collect()
}

fn password(config: &str) -> Result<String, String> {
    let logins =
        Keyring::parse(config).map_err(|error| error.to_string())?.logins("r.example", "a");
    match logins.first().ok_or("no login")?.credential()? {
        Credential::Password { username, password } => {
            Ok(format!("{} {}", username.expose_secret(), password.expose_secret()))
        }
        other => Err(format!("{other:?}")),
    }
}

#[test]
fn keys_match_as_in_kubelet() {
    for (key, registry, expected) in [
        ("r.example", "r.example", true),
        (" HTTPS://R.Example/v2/ ", "r.example", true),
        ("http://r.example/v1", "r.example", true),
        ("r.example:5000", "r.example:5000", true),
        ("[::1]:5000", "[::1]:5000", true),
        ("r.example", "r.example:5000", false),
        ("r.example:5000", "r.example", false),
        ("r.example", "r.example.evil", false),
        ("r.example", "evilr.example", false),
        ("*.example", "r.example", true),
        ("*.example", "a.r.example", false),
        ("eu-*-a*z.example", "eu-1-abz.example", true),
        ("ab*ba.example", "aba.example", false),
        ("r.example/team", "r.example", true),
        ("r.example/v2/team/auth/", "r.example", true),
        ("r.example/tea", "r.example", false),
        ("r.example/team/auth/more", "r.example", false),
        ("https://index.docker.io/v1/", "docker.io", true),
        ("docker.io", "registry-1.docker.io", true),
    ] {
        assert_eq!(
            matching_keys(&[key], registry, "team/auth").len() == 1,
            expected,
            "{key} for {registry}"
        );
    }
}

#[test]
fn the_most_specific_key_comes_first() {
    let keys = ["r.example/team/auth", "r.example/team", "r.example", "*.example", "*.*"];
    assert_eq!(matching_keys(&keys, "r.example", "team/auth"), keys);
}

#[test]
fn every_spelling_of_a_login_gives_the_same_password() {
    for config in [
        format!(
            r#"{{"auths": {{"r.example": {{"auth": "{AUTH}", "username": "old", "password": "old"}}}}}}"#
        ),
        "\u{feff}{\r\n\"Auths\": {\"r.example\": {\"Auth\": \" Y2k6aHVu\\ndGVyOjI \"}}\r\n}\r\n"
            .to_owned(),
        format!(r#"{{"r.example": {{"auth": "{AUTH}", "email": "ci@r.example"}}}}"#),
        format!(
            r#"{{"auths": {{"bad.example": 7, "r.example": {{"auth": "{AUTH}", "identitytoken": ""}}}}}}"#
        ),
        r#"{"auths": {"r.example": {"auth": "", "username": "ci", "password": "hunter:2"}}}"#
            .to_owned(),
        r#"{"auths": {"r.example": {"auth": "Y2k6aHVudGVyOjIK"}}}"#.to_owned(),
    ] {
        assert_eq!(password(&config).as_deref(), Ok("ci hunter:2"), "{config}");
    }
}

#[test]
fn configs_without_logins_are_empty() {
    for config in [
        "",
        "\r\n",
        "{}",
        r#"{"auths": null}"#,
        r#"{"credsStore": "desktop", "proxies": {"default": {}}}"#,
    ] {
        assert_eq!(Keyring::parse(config).unwrap().keys().count(), 0, "{config}");
    }
}

#[test]
fn problems_are_named_and_quote_no_secret() {
    for (config, problem) in [
        (r#"{"auths": {"r.example": {"auth": "hunter2!"}}}"#, "not base64"),
        (r#"{"auths": {"r.example": {"auth": "aHVudGVyMg=="}}}"#, "user:password"),
        (r#"{"auths": {"r.example": "hunter2"}}"#, "not a JSON object"),
        (r#"{"auths": {"r.example": {"password": ["hunter2"]}}}"#, "not a string"),
        (r#"{"auths": "hunter2"}"#, "`auths`"),
        (r#"{"auths": {"r.example": {"auth": hunter2}}}"#, "line 1 column"),
    ] {
        let message = password(config).unwrap_err();
        assert!(message.contains(problem) && !message.contains("hunter"), "{message}");
    }
}

#[test]
fn fuzz_no_config_prints_its_password() {
    let configs = [
        r#"{"auths":{"r.example":{"username":"ci","password":"hunter2"},"b":{"identitytoken":"hunter2"}}}"#,
        r#"{"https://*.example/v1/":{"auth":"Y2k6aHVudGVyMg=="},"r.example/a":{"registrytoken":"hunter2"}}"#,
        r#"{"auths":{"r.example":{"auth":"hunter2"}},"credsStore":"a","credHelpers":{"r.example":"b"}}"#,
    ];
    let tokens =
        ["\"", "{", "}", "[", ":", ",", "*", "/", "é", "=", "null", "\\u0000", "\r\n", "\u{feff}"];
    let mut outcomes = [0, 0];
    for mut case in larder_testkit::fuzz::cases(10_000) {
        let config = case.pick(&configs);
        let mutated = case.mutate_text(config, &tokens);
        let parsed = Keyring::parse(&mutated).map_err(|error| error.to_string());
        outcomes[usize::from(parsed.is_ok())] += 1;
        // A mutation can move the password into a key or the name of a helper. Those may be shown.
        let is_name = |after: &str| {
            after.split_once('"').is_some_and(|(_, rest)| rest.trim().starts_with(':'))
        };
        let is_helper =
            mutated.split_once("credsStore").is_some_and(|(_, rest)| rest.contains("hunter2"));
        if parsed.is_ok() && (is_helper || mutated.split("hunter2").skip(1).any(is_name)) {
            continue;
        }
        let logins = parsed.iter().flat_map(|keyring| keyring.logins("r.example", "a"));
        let shown = format!("{parsed:?} {:?}", logins.collect::<Vec<_>>());
        assert!(!shown.contains("hunter2"), "{mutated}: {shown}");
    }
    assert!(outcomes.iter().all(|count| *count > 1000), "{outcomes:?}");
}

#[test]
fn a_named_file_must_exist() {
    let dir = tempfile::tempdir().unwrap();
    let (_, errors) = DockerConfig::file(dir.path().join("gone.json")).load();
    assert!(errors[0].to_string().contains("gone.json"));
}
