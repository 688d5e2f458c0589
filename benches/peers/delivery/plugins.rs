//! Declared plugins at the limits: very many of them, and very large settings.

use std::{
    fs, thread,
    time::{Duration, Instant},
};

use larder_testkit::{items, process::Sidecar, real::Protection, wasm::plugin};
use tempfile::TempDir;

use crate::{
    megabytes, scratch_dir,
    support::registry::{BenchRegistry, Packaging},
};

pub(crate) fn run() {
    let registry = BenchRegistry::new(Protection::None);
    println!("| Work | Until all are ready | Failed attempts | Peak memory | Written |");
    println!("|---|---|---|---|---|");
    let urls: Vec<_> =
        (0..1000).map(|it| registry.push(Packaging::Raw, &plugin(&it.to_string()))).collect();
    let many: String = urls
        .iter()
        .enumerate()
        .map(|(it, url)| format!("- {{name: p{it}, url: '{url}'}}\n"))
        .collect();
    let dir = scratch_dir();
    for work in ["1,000 plugins, cold cache", "1,000 plugins, restart"] {
        let (started, sidecar) = (Instant::now(), serve(&registry, &dir, &many));
        await_all(&sidecar, 1000);
        report(work, started, &sidecar);
    }

    let large = |edit: usize| {
        let rules: String = (0..62_000)
            .map(|rule| format!("      - /tenants/{edit}/{rule:06}/{}\n", "x".repeat(38)))
            .collect();
        format!("- name: large\n  url: '{}'\n  pluginConfig:\n    rules:\n{rules}", urls[0])
    };
    let (dir, started) = (scratch_dir(), Instant::now());
    let sidecar = serve(&registry, &dir, &large(0));
    await_all(&sidecar, 1);
    report("a 4 MB `pluginConfig`", started, &sidecar);
    let started = Instant::now();
    for edit in 1..=5 {
        let published = || sidecar.get("/v1/plugins/large/history").json()[0]["configHash"].clone();
        let before = published();
        declare(&registry, &dir, &large(edit));
        while published() == before {
            thread::sleep(POLL);
        }
    }
    report("the same, and then five edits of it", started, &sidecar);
}

fn declare(registry: &BenchRegistry, dir: &TempDir, plugins: &str) {
    let registries = fs::read_to_string(registry.server.file("larder.yaml")).unwrap();
    let text = format!("{registries}\nenvoy: {{dir: envoy}}\nplugins:\n{plugins}");
    fs::write(dir.path().join("draft"), text).unwrap();
    fs::rename(dir.path().join("draft"), dir.path().join("larder.yaml")).unwrap();
}

fn serve(registry: &BenchRegistry, dir: &TempDir, plugins: &str) -> Sidecar {
    declare(registry, dir, plugins);
    registry.serve(dir, &["--config", "larder.yaml"])
}

fn await_all(sidecar: &Sidecar, count: usize) {
    while sidecar.get("/readyz").status != 200 {
        thread::sleep(POLL);
    }
    // After a restart, plugins are ready before their first attempts have ended.
    while items(&sidecar.get("/v1/plugins").json())
        .iter()
        .filter(|it| it["lastCheck"].is_string())
        .count()
        < count
    {
        thread::sleep(POLL);
    }
}

fn report(work: &str, started: Instant, sidecar: &Sidecar) {
    let (seconds, process) = (started.elapsed().as_secs_f64(), sidecar.process.id());
    let failures = sidecar.process.log().matches("has a problem").count();
    let io = fs::read_to_string(format!("/proc/{process}/io")).unwrap();
    let written = io.lines().find_map(|line| line.strip_prefix("write_bytes: ")).unwrap();
    let (peak, written) =
        (megabytes(process, "VmHWM").unwrap(), written.parse::<f64>().unwrap() / 1e6);
    println!("| {work} | {seconds:.1} s | {failures} | {peak:.1} MB | {written:.1} MB |");
}

const POLL: Duration = Duration::from_millis(100);
