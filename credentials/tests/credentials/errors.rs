//! The causes that errors expose through `source()`.

use std::{error::Error as _, fs, io, time::Duration};

use larder_credentials::{DockerConfig, Error, Keyring, Provider, TlsFiles};
use larder_testkit::secrets::script;

const PROVIDER_CONFIG: &str = "providers:
  - name: plugin
    apiVersion: credentialprovider.kubelet.k8s.io/v1
    matchImages: [r.example]
    defaultCacheDuration: 12h
    env: [{name: TOKEN, value: hunter2}]
";

/// Returns the message of the cause, after checking that no error in the chain shows the secret.
#[track_caller]
fn cause_of(error: &Error) -> Option<String> {
    for link in
        std::iter::successors(Some(error as &dyn std::error::Error), |link| (*link).source())
    {
        let shown = format!("{link} {link:#} {link:?}");
        assert!(!shown.contains("hunter2"), "{shown}");
    }
    let cause = error.source()?.to_string();
    assert_eq!(error.to_string().matches(&cause).count(), 1, "{error}");
    Some(cause)
}

#[test]
fn a_missing_file_has_the_system_error_as_its_cause() {
    let dir = tempfile::tempdir().unwrap();
    let path = dir.path().join("missing");
    let (_, errors) = DockerConfig::file(&path).load();
    let cause = errors[0].source().unwrap().downcast_ref::<io::Error>().unwrap();
    assert_eq!(cause.kind(), io::ErrorKind::NotFound);
    let error = TlsFiles::new(Some(path), None, None).reload().err().unwrap();
    assert_eq!(cause_of(&error), Some(cause.to_string()));
}

#[test]
fn the_cause_of_a_syntax_error_gives_the_place_and_quotes_no_secret() {
    let error = Keyring::parse(r#"{"auths": {"r.example": {"password": hunter2}}}"#).unwrap_err();
    assert!(cause_of(&error).unwrap().contains("line 1"));

    let dir = tempfile::tempdir().unwrap();
    let path = dir.path().join("config.yaml");
    for last_line in ["    args: [hunter2", "    args: hunter2", "    args: [{token: hunter2}]"] {
        fs::write(&path, format!("{PROVIDER_CONFIG}{last_line}\n")).unwrap();
        let error = Provider::load_all(&path, dir.path()).err().unwrap();
        assert!(cause_of(&error).unwrap().contains("line"), "{error}");
    }
}

#[tokio::test]
async fn a_failed_plugin_has_a_cause_only_if_that_cannot_quote_its_output() {
    let dir = tempfile::tempdir().unwrap();
    let (config, plugin) = (dir.path().join("config.yaml"), dir.path().join("plugin"));
    fs::write(&config, PROVIDER_CONFIG).unwrap();
    let run = async || {
        let providers = Provider::load_all(&config, dir.path()).unwrap();
        providers[0].logins("r.example", "team", Duration::from_secs(60)).await.unwrap_err()
    };
    fs::write(&plugin, "not executable").unwrap();
    assert!(cause_of(&run().await).unwrap().contains("Permission denied"));
    // serde's error for this output would quote the string.
    script(&plugin, r#"echo "\"$TOKEN\"""#);
    assert_eq!(cause_of(&run().await), None);
}
