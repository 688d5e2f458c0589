//! Secrets that are mounted as directories.

use std::{fs, time::Duration};

use larder_credentials::{Error, Secrets, Sources};
use larder_testkit::{
    certs::Identity,
    secrets::{Keys, mount, pull_keys, tls_keys},
};
use tempfile::TempDir;

fn mounted(secrets: &[(&str, Keys)]) -> (TempDir, Secrets) {
    let dir = TempDir::new().unwrap();
    secrets.iter().for_each(|(name, keys)| mount(&dir.path().join(name), keys));
    let mut sources = Sources::default();
    sources.dir = Some(dir.path().to_owned());
    let secrets = Secrets::new(sources);
    tokio::spawn(secrets.run());
    (dir, secrets)
}

#[tokio::test]
async fn every_spelling_of_the_keys_is_read_and_a_malformed_secret_affects_no_other() {
    let authority = Identity::authority();
    let client = authority.for_loopback();
    let generic = vec![
        ("cert", client.pem()),
        ("key", client.key.serialize_pem()),
        ("cacert", authority.pem()),
    ];
    let (_dir, secrets) = mounted(&[
        ("broken", vec![(".dockerconfigjson", "hunter2".into()), ("tls.crt", client.pem())]),
        ("with-helper", vec![(".dockerconfigjson", r#"{"credsStore": "any"}"#.into())]),
        ("current", pull_keys("r.example", "hunter2")),
        (
            "legacy",
            vec![(
                ".dockercfg",
                r#"{"r.example": {"username": "ci", "password": "hunter2"}}"#.into(),
            )],
        ),
        ("tls", tls_keys(&client, &authority)),
        ("generic", generic),
        (
            "ca-only",
            vec![
                ("tls.crt", String::new()),
                ("tls.key", String::new()),
                ("ca.crt", authority.pem()),
            ],
        ),
        ("unrelated", vec![("key", "hunter2".into()), ("password", "hunter2".into())]),
    ]);
    let get = async |name| secrets.get(name).await.unwrap();
    for name in ["current", "legacy"] {
        assert_eq!(get(name).await.keyring().unwrap().unwrap().logins("r.example", "a").len(), 1);
    }
    assert_eq!(get("with-helper").await.keyring().unwrap().unwrap().helper("r.example", "a"), None);
    let (tls, generic) = (get("tls").await, get("generic").await);
    assert!(tls.identity().is_some() && tls.authorities().is_some());
    assert_eq!((tls.identity(), tls.authorities()), (generic.identity(), generic.authorities()));
    assert_eq!(get("ca-only").await.tls_problem(), None);

    assert!(get("broken").await.keyring().unwrap_err().contains(".dockerconfigjson is not JSON"));
    assert!(get("broken").await.tls_problem().unwrap().contains("tls.crt has no private key"));
    assert!(get("unrelated").await.tls_problem().unwrap().contains("empty"));
    for name in ["gone", "../tls", "elsewhere/tls"] {
        assert!(matches!(secrets.get(name).await, Err(Error::Missing { .. })), "{name}");
    }
    let shown = format!("{:?}", secrets.defaults());
    assert!(
        !shown.contains("hunter2")
            && !shown.contains(client.key.serialize_pem().lines().nth(1).unwrap())
    );
}

#[tokio::test(start_paused = true)]
async fn a_subscription_wakes_only_when_a_used_key_of_its_secret_changes() {
    let (dir, secrets) = mounted(&[]);
    let (mut pull, mut other_namespace) =
        (secrets.subscribe("", "pull"), secrets.subscribe("elsewhere", "pull"));
    let keys = |subscription: &larder_credentials::Subscription| {
        subscription
            .value()
            .map(|secret| secret.keyring().unwrap().unwrap().keys().collect::<String>())
    };
    for host in ["a.example", "b.example"] {
        mount(&dir.path().join("pull"), &pull_keys(host, "x"));
        pull.changed().await;
        assert_eq!(keys(&pull).as_deref(), Some(host));
    }

    mount(
        &dir.path().join("pull"),
        &[pull_keys("b.example", "x"), vec![("note", "new".into())]].concat(),
    );
    mount(&dir.path().join("other"), &pull_keys("c.example", "x"));
    tokio::select! {
        _ = pull.changed() => panic!("no used key has changed"),
        _ = other_namespace.changed() => panic!("that namespace has no Secrets"),
        () = tokio::time::sleep(Duration::from_secs(2)) => assert_eq!(secrets.defaults().len(), 2),
    }

    fs::rename(dir.path().join("pull"), dir.path().join(".gone")).unwrap();
    assert!(pull.changed().await.is_none());
}

#[tokio::test(start_paused = true)]
async fn an_update_that_breaks_the_pair_keeps_the_last_good_one() {
    let authority = Identity::authority();
    let (old, new) = (authority.for_loopback(), authority.for_loopback());
    let (dir, secrets) = mounted(&[("tls", tls_keys(&old, &authority))]);
    let mut tls = secrets.follow("tls");
    let good = tls.value().unwrap().identity().cloned();
    for broken in [
        vec![("tls.crt", new.pem()), ("tls.key", old.key.serialize_pem())],
        vec![("tls.crt", new.pem()[..200].into()), ("tls.key", new.key.serialize_pem())],
        vec![("tls.crt", String::new()), ("tls.key", String::new())],
        vec![("tls.crt", new.pem())],
    ] {
        mount(&dir.path().join("tls"), &broken);
        assert_eq!(tls.changed().await.unwrap().identity(), good.as_ref());
    }
    mount(&dir.path().join("tls"), &tls_keys(&new, &authority));
    assert_eq!(
        &tls.changed().await.unwrap().identity().unwrap().certified_key().cert[0],
        new.certificate.der()
    );
}

#[tokio::test]
async fn a_panic_while_reading_secrets_reaches_the_caller_of_run() {
    /// A log writer is the only way for a test to cause a panic inside the tasks of `run`.
    struct PanickingLog;
    impl std::io::Write for PanickingLog {
        fn write(&mut self, line: &[u8]) -> std::io::Result<usize> {
            assert!(!String::from_utf8_lossy(line).contains("tripwire"), "the log panics");
            Ok(line.len())
        }

        fn flush(&mut self) -> std::io::Result<()> {
            Ok(())
        }
    }
    tracing_subscriber::fmt().with_writer(|| PanickingLog).init();

    let (dir, mut sources) = (TempDir::new().unwrap(), Sources::default());
    sources.dir = Some(dir.path().to_owned());
    let running = tokio::spawn(Secrets::new(sources).run());
    mount(&dir.path().join("tripwire"), &[(".dockerconfigjson", "malformed".into())]);
    let ended = tokio::time::timeout(Duration::from_secs(60), running).await.unwrap();
    assert_eq!(ended.unwrap_err().into_panic().downcast_ref(), Some(&"the log panics"));
}
