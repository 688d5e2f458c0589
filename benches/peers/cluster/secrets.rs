//! Measures the watch on Secrets in a namespace that has thousands, against a real API server.

use std::{fs, time::Instant};

use larder_testkit::{
    PASSWORD,
    certs::Identity,
    eventually,
    process::Sidecar,
    real::{ApiServer, Distribution, Protection},
    secrets::{Keys, mount, pull_keys, tls_keys},
    wasm::plugin,
};

use crate::{larder, megabytes};

const UNRELATED: usize = 5000;
const ROTATIONS: usize = 20;

pub(crate) fn run() {
    let (api, registry) =
        (ApiServer::start(), Distribution::start(Protection::PasswordAndCertificate));
    let (url, authority) = (format!("{}/auth:latest", registry.host), &registry.authority);
    let push =
        format!("oras push --plain-http=false --cert-file tls.crt --key-file tls.key {url} a.wasm");
    registry.client(&push, &[("a.wasm", &plugin("v1"))]);
    (0..UNRELATED).for_each(|index| {
        api.apply(&format!("other-{index}"), &vec![("payload", "x".repeat(20_000))])
    });
    api.grant(&[]);

    // Each Secret with a value that works, and one that does not.
    let secrets = [
        ("pull", [PASSWORD, "wrong"].map(|password| pull_keys(&registry.host, password))),
        (
            "tls",
            [authority.for_loopback(), Identity::authority()]
                .map(|client| tls_keys(&client, authority)),
        ),
    ];
    println!(
        "| Source | Start until watching | Peak memory | Slowest password change | Slowest certificate change |"
    );
    println!("|---|---|---|---|---|");
    for (name, section) in [
        ("namespace", "kubernetes: {}"),
        ("named Secrets", "kubernetes: {secrets: [pull, tls]}"),
        ("`secretsDir`", "secretsDir: secrets"),
    ] {
        let apply = |name: &str, keys: &Keys| match section.starts_with("kubernetes") {
            true => api.apply(name, keys),
            false => mount(&registry.file("secrets").join(name), keys),
        };
        secrets.iter().for_each(|(name, [good, _])| apply(name, good));
        let entry = format!("'{}': {{pullSecret: pull, tlsSecret: tls}}", registry.host);
        let config =
            format!("cacheDir: cache\ncredentials: {{{section}}}\nregistries: {{{entry}}}");
        fs::write(registry.file("larder.yaml"), config).unwrap();

        let mut serve = larder();
        serve
            .env("KUBECONFIG", api.kubeconfig())
            .args(["serve", "--config"])
            .arg(registry.file("larder.yaml"));
        let started = Instant::now();
        let sidecar = Sidecar::start(&mut serve);
        eventually("the watch is up", || {
            sidecar.get("/metrics").text().contains("watch_up 1").then_some(())
        });
        let synced = started.elapsed().as_secs_f64();

        let works = || {
            matches!(sidecar.lookup(&url, &[])["outcome"].as_str(), Some("pulled" | "revalidated"))
        };
        assert!(works());
        let [password, certificate] = secrets.each_ref().map(|(name, [good, bad])| {
            let change = |round: usize| {
                apply(name, if round % 2 == 1 { good } else { bad });
                let applied = Instant::now();
                eventually("the change shows", || (works() == (round % 2 == 1)).then_some(()));
                applied.elapsed().as_millis()
            };
            (0..ROTATIONS).map(change).max().unwrap()
        });
        println!(
            "| {name} | {synced:.2} s | {:.1} MB | {password} ms | {certificate} ms |",
            megabytes(sidecar.process.id(), "VmHWM").unwrap()
        );
    }
}
