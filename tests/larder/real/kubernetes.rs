//! The watch on Secrets, against a real kube-apiserver.

use larder_testkit::{
    PASSWORD,
    certs::Identity,
    eventually,
    real::{ApiServer, NEXT_PASSWORD},
    secrets::{pull_keys, tls_keys},
    wasm::plugin,
};

use super::*;

/// A sidecar with a service account's token, and a registry that wants a password and a certificate.
struct Cluster {
    sidecar: Sidecar,
    api: ApiServer,
    registry: Distribution,
    url: String,
    home: Home,
}

impl Cluster {
    fn start(section: &str, prepare: impl FnOnce(&ApiServer)) -> Self {
        let (home, api, registry) = (
            Home::new(""),
            ApiServer::start(),
            Distribution::start(Protection::PasswordAndCertificate),
        );
        let url = format!("{}/team/auth:v1", registry.host);
        let push = format!(
            "oras push --plain-http=false --cert-file tls.crt --key-file tls.key {url} a.wasm"
        );
        registry.client(&push, &[("a.wasm", &plugin("v1"))]);
        api.apply("pull", &pull_keys(&registry.host, PASSWORD));
        api.apply("tls", &tls_keys(&registry.authority.for_loopback(), &registry.authority));
        prepare(&api);

        home.write(".kube/config", fs::read(api.kubeconfig()).unwrap());
        let entry = format!("'{}': {{tlsSecret: tls, pullSecret: pull}}", registry.host);
        home.write(
            "larder.yaml",
            format!("credentials: {{kubernetes: {{{section}}}}}\nregistries: {{{entry}}}"),
        );
        Self {
            sidecar: home.serve("--config larder.yaml --log-level trace"),
            api,
            registry,
            url,
            home,
        }
    }

    /// Repeats a lookup with the policy `Always` until the response contains `expected`. Then
    /// checks that the cached module is still served.
    #[track_caller]
    fn await_lookup(&self, expected: &str) {
        eventually(expected, || {
            self.sidecar
                .lookup(&self.url, &[("policy", "Always")])
                .to_string()
                .contains(expected)
                .then_some(())
        });
        assert_eq!(self.sidecar.lookup(&self.url, &[])["outcome"], "hit");
    }

    /// Waits until the metric `larder_secret_watch_up` has this value.
    #[track_caller]
    fn await_watch_up(&self, value: u8) {
        let line = format!("larder_secret_watch_up {value}");
        eventually(&line, || self.sidecar.get("/metrics").text().contains(&line).then_some(()));
    }
}

#[test]
#[ignore = "needs kube-apiserver, etcd, Distribution and oras: run scripts/test"]
fn named_secrets_rotate_under_a_role_limited_to_them() {
    let mut cluster = Cluster::start("namespace: team, secrets: [pull, tls]", |_| {});
    let problem = cluster.sidecar.lookup(&cluster.url, &[]);
    let rule = "resources: [secrets], verbs: [list, watch], resourceNames: [pull, tls]";
    assert!(text(&problem, "detail").contains(rule), "{problem}");
    assert!(cluster.sidecar.process.await_line("cannot watch Secrets").contains(rule));

    let Cluster { api, registry, .. } = &cluster;
    api.grant(&["pull", "tls"]);
    cluster.await_watch_up(1);
    cluster.await_lookup("pulled");
    assert_eq!(cluster.sidecar.process.log().matches("cannot watch Secrets").count(), 1);

    registry.rotate_password();
    cluster.await_lookup("access_denied");
    api.apply("pull", &pull_keys(&registry.host, NEXT_PASSWORD));
    cluster.await_lookup("revalidated");

    api.apply("tls", &tls_keys(&Identity::authority().for_loopback(), &registry.authority));
    cluster.await_lookup("refuses our client certificate");
    api.apply("tls", &tls_keys(&registry.authority.for_loopback(), &registry.authority));
    cluster.await_lookup("revalidated");

    api.apply(
        "tls",
        &vec![
            ("tls.crt", "junk".into()),
            ("tls.key", "junk".into()),
            ("ca.crt", registry.authority.pem()),
        ],
    );
    cluster.sidecar.process.await_line("last good value");
    assert_eq!(
        cluster.sidecar.lookup(&cluster.url, &[("policy", "Always")])["outcome"],
        "revalidated"
    );
    cluster.api.delete("pull");
    cluster.await_lookup("is missing");

    let (log, config) = (
        cluster.sidecar.process.log(),
        fs::read_to_string(cluster.home.path(".kube/config")).unwrap(),
    );
    let token = serde_json::from_str::<Value>(&config).unwrap()["users"][0]["user"]["token"]
        .as_str()
        .unwrap()
        .to_owned();
    assert!(
        [PASSWORD, NEXT_PASSWORD, &token, "PRIVATE KEY"].iter().all(|secret| !log.contains(secret)),
        "{log}"
    );
}

#[test]
#[ignore = "needs kube-apiserver, etcd, Distribution and oras: run scripts/test"]
fn a_namespace_is_followed_through_a_restart_of_the_api_server() {
    let mut cluster = Cluster::start("", |api| {
        (0..60).for_each(|index| {
            api.apply(&format!("other-{index}"), &vec![("payload", "x".repeat(20_000))])
        });
        api.grant(&[]);
    });
    cluster.await_watch_up(1);
    let warm = format!("warm --config larder.yaml --cache-dir other {}", cluster.url);
    cluster.home.run(&warm).exits(0);

    cluster.api.stop();
    cluster.await_watch_up(0);
    assert_eq!(cluster.sidecar.lookup(&cluster.url, &[])["outcome"], "pulled");
    let next = pull_keys(&cluster.registry.host, NEXT_PASSWORD);
    cluster.api.while_unreachable(|api| {
        api.delete("pull");
        api.apply("next", &next);
    });
    cluster.await_lookup("revalidated");

    cluster.api.resume();
    cluster.await_watch_up(1);
    cluster.await_lookup("is missing");
    cluster.registry.rotate_password();
    assert_eq!(
        cluster.sidecar.lookup(&cluster.url, &[("policy", "Always"), ("secret", "next")])["outcome"],
        "revalidated"
    );
}
