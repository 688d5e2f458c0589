//! Times the sidecar from its start to its first hit, with a small and a large cache.

use std::{thread, time::Instant};

use larder_testkit::{
    client,
    large_cache::fill,
    process::{Process, run as output},
    real::{Protection, free_port},
};
use tempfile::TempDir;

use crate::{
    interleaved_medians, module, scratch_dir,
    support::registry::{BenchRegistry, Packaging},
};

const ROUNDS: usize = 31;

pub(crate) fn run() {
    let (registry, [bare, full]) =
        (BenchRegistry::new(Protection::None), [scratch_dir(), scratch_dir()]);
    let url = registry.push(Packaging::Raw, &module("EXAMPLE_PLUGIN"));
    for dir in [&bare, &full] {
        output(registry.larder(dir).args(["warm", &url]));
    }
    fill(&full.path().join("cache"), 10_000);
    let [bare, full] = interleaved_medians(
        ROUNDS,
        [&|| first_hit(&registry, &bare, &url), &|| first_hit(&registry, &full, &url)],
    );
    println!("| Only that module | 10,000 more | Ratio |\n|---|---|---|");
    println!("| {bare:.1} ms | {full:.1} ms | {:.2} |", full / bare);
}

fn first_hit(registry: &BenchRegistry, dir: &TempDir, url: &str) -> f64 {
    let (address, target) = (format!("127.0.0.1:{}", free_port()), format!("/v1/lookup?url={url}"));
    let started = Instant::now();
    let mut sidecar = Process::spawn(registry.larder(dir).args(["serve", "--listen", &address]));
    loop {
        if let Ok(answer) = client::send(&address, "GET", &target, &[]) {
            assert_eq!(answer.json()["outcome"], "hit");
            return started.elapsed().as_secs_f64() * 1e3;
        }
        assert!(!sidecar.has_ended(), "{}", sidecar.log());
        thread::sleep(std::time::Duration::from_micros(100));
    }
}
