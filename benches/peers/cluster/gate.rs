//! A thousand clients that pull from the gate, beside one nginx worker with the same bytes.

use std::{fs, path::Path};

use larder_testkit::{
    PASSWORD, USER, basic, client, digest, eventually, process::Sidecar, real::Protection,
    secrets::mount,
};

use crate::{
    cache::throughput::wrk_figure,
    interleaved_medians, megabytes, module, scratch_dir, size,
    support::{
        nginx,
        registry::{BenchRegistry, Packaging},
    },
};

const ROUNDS: usize = 5;

pub(crate) fn run() {
    println!("| Module | Pulls a second | nginx | Ratio | Peak memory |\n|---|---|---|---|---|");
    for module in [
        module("EXAMPLE_PLUGIN"),
        larder_testkit::wasm::padded("go", 3_600_000),
        module("LARGE_MODULE"),
    ] {
        let (registry, dir) = (BenchRegistry::new(Protection::None), scratch_dir());
        let gate =
            start_gate(&registry.server.host, dir.path(), &registry.push(Packaging::Raw, &module));
        let paths =
            ["/v2/auth/manifests/current".into(), format!("/v2/auth/blobs/{}", digest(&module))];
        for path in &paths {
            let file = dir.path().join(format!("files{path}"));
            let response =
                client::send(gate.gate(), "GET", path, &[("authorization", &basic(PASSWORD))])
                    .unwrap();
            assert_eq!(response.status, 200);
            fs::create_dir_all(file.parent().unwrap()).unwrap();
            fs::write(file, response.body).unwrap();
        }
        let (nginx, _process) = nginx::start(dir.path());
        let rate =
            |address: &str, prefix: &str| bytes_a_second(dir.path(), address, prefix, &paths);
        let [ours, read, sent] = interleaved_medians(
            ROUNDS,
            [&|| rate(gate.gate(), ""), &|| rate(&nginx, "/read"), &|| rate(&nginx, "/sendfile")],
        );
        let [ours, theirs] = [ours, read.max(sent)].map(|bytes| bytes / module.len() as f64);
        let peak = megabytes(gate.process.id(), "VmHWM").unwrap();
        println!(
            "| {} | {ours:.0} | {theirs:.0} | {:.2} | {peak:.0} MB |",
            size(&module),
            ours / theirs
        );
    }
}

/// Starts a gate that serves `url` of the registry `host` as `auth`, to clients with the login.
pub(crate) fn start_gate(host: &str, dir: &Path, url: &str) -> Sidecar {
    mount(&dir.join("secrets/login"), &[("username", USER.into()), ("password", PASSWORD.into())]);
    let config = dir.join("gate.yaml");
    let text = format!(
        "host: none\ncredentials: {{secretsDir: secrets}}\nplugins: [{{name: auth, url: '{url}'}}]\n\
         gate: {{listen: '127.0.0.1:0', loginSecret: login}}"
    );
    fs::write(&config, text).unwrap();
    let flags = ["serve", "--plain-http", host, "--cache-dir", "cache", "-c"];
    let gate = Sidecar::start(crate::larder().args(flags).arg(config).current_dir(dir));
    eventually("the gate is ready", || (gate.get("/readyz").status == 200).then_some(()));
    gate
}

/// Bytes, unlike requests, also count the downloads that are still under way.
fn bytes_a_second(dir: &Path, address: &str, prefix: &str, [manifest, blob]: &[String; 2]) -> f64 {
    let script = dir.join("pull.lua");
    let text = format!(
        r#"local paths, count = {{"{prefix}{manifest}", "{prefix}{blob}"}}, 0
        request = function() count = count + 1; return wrk.format(nil, paths[count % 2 + 1]) end
        done = function(all) print("Bytes/sec:", all.bytes / all.duration * 1e6) end"#
    );
    fs::write(&script, text).unwrap();
    let (login, url) = (format!("authorization: {}", basic(PASSWORD)), format!("http://{address}"));
    let arguments = [
        "-t1",
        "-c1000",
        "-d5s",
        "--timeout=30s",
        "-H",
        &login,
        "-s",
        script.to_str().unwrap(),
        &url,
    ];
    wrk_figure(&arguments, "Bytes/sec:")
}
