//! From the start of the process to its first hit, by the size of the cache.

use std::{thread, time::Instant};

use larder_testkit::{
    client,
    large_cache::fill,
    process::{Process, run as output},
    real::{Protection, free_port},
};
use tempfile::TempDir;

use crate::{
    by_turns, module,
    rig::{Packaging, Rig},
    scratch,
};

const ROUNDS: usize = 31;

pub(crate) fn run() {
    let (rig, [bare, full]) = (Rig::new(Protection::None), [scratch(), scratch()]);
    let url = rig.push(Packaging::Raw, &module("EXAMPLE_PLUGIN"));
    for dir in [&bare, &full] {
        output(rig.larder(dir).args(["warm", &url]));
    }
    fill(&full.path().join("cache"), 10_000);
    let [bare, full] =
        by_turns(ROUNDS, [&|| first_hit(&rig, &bare, &url), &|| first_hit(&rig, &full, &url)]);
    println!("| Only that module | 10,000 more | Ratio |\n|---|---|---|");
    println!("| {bare:.1} ms | {full:.1} ms | {:.2} |", full / bare);
}

fn first_hit(rig: &Rig, dir: &TempDir, url: &str) -> f64 {
    let (address, target) = (format!("127.0.0.1:{}", free_port()), format!("/v1/lookup?url={url}"));
    let started = Instant::now();
    let mut sidecar = Process::spawn(rig.larder(dir).args(["serve", "--listen", &address]));
    loop {
        if let Ok(answer) = client::send(&address, "GET", &target, &[]) {
            assert_eq!(answer.json()["outcome"], "hit");
            return started.elapsed().as_secs_f64() * 1e3;
        }
        assert!(!sidecar.has_ended(), "{}", sidecar.log());
        thread::sleep(std::time::Duration::from_micros(100));
    }
}
