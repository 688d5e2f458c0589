//! What 10,000 cached modules cost: the sidecar's memory, and the time of a pull.

use std::{cell::Cell, thread, time::Instant};

use larder_testkit::{
    client, items,
    large_cache::fill,
    process::{Sidecar, run as output},
    registry::{Auth, Registry},
    signing::Key,
    wasm::plugin,
};
use tempfile::TempDir;

use crate::{interleaved_medians, larder, megabytes, scratch_dir, support::scale};

const MODULES: u64 = 10_000;
const ROUNDS: usize = 51;

pub(crate) fn run() {
    let registry = Registry::start(Auth::None);
    let dirs = [scratch_dir(), scratch_dir(), scratch_dir()];
    let [_, below_limit, at_limit] = &dirs;
    fill(&below_limit.path().join("cache"), MODULES);
    let limit = fill(&at_limit.path().join("cache"), MODULES);
    std::fs::write(below_limit.path().join("cosign.pub"), Key::ecdsa().pem()).unwrap();
    let rule = "signatures: [{match: 'registry.test/*', keys: [cosign.pub]}]";
    let command = |dir: &TempDir, more: &str| {
        std::fs::write(dir.path().join("larder.yaml"), format!("cacheDir: cache\n{more}")).unwrap();
        let mut command = larder();
        command
            .current_dir(dir)
            .env("LARDER_CONFIG", "larder.yaml")
            .env("LARDER_PLAIN_HTTP", registry.host());
        command
    };

    println!("| 32 requests at once | Peak memory | Under a signature rule |\n|---|---|---|");
    for route in ["/v1/modules", "/", "/metrics"] {
        let peak =
            |more| peak_memory(&Sidecar::start(command(below_limit, more).arg("serve")), route);
        println!("| `{route}` | {:.1} MB | {:.1} MB |", peak(""), peak(rule));
    }

    let limits = [String::new(), String::new(), format!("maxCacheSize: {limit}")];
    let command = |index: usize| command(&dirs[index], &limits[index]);
    let serial = Cell::new(0);
    let time = |pull: &dyn Fn(&str)| {
        let number = serial.replace(serial.get() + 1);
        let url = registry.push(&format!("new:{number}"), &scale::numbered(&plugin("new"), number));
        let started = Instant::now();
        pull(&url);
        started.elapsed().as_secs_f64() * 1e3
    };
    let print = |name: &str, [empty, below_limit, at_limit]: [f64; 3]| {
        let [a, b] = [below_limit, at_limit].map(|it| format!("{it:.1} ms ({:.2}×)", it / empty));
        println!("| {name} | {empty:.1} ms | {a} | {b} |");
    };
    println!("\n| A pull | Empty cache | 10,000 modules | The same, evicting |\n|---|---|---|---|");
    let warm = |index| time(&|url| drop(output(command(index).args(["warm", url]))));
    print("`warm`", interleaved_medians(ROUNDS, [&|| warm(0), &|| warm(1), &|| warm(2)]));
    let sidecars = [0, 1, 2].map(|index| Sidecar::start(command(index).arg("serve")));
    let lookup = |index: usize| {
        time(&|url| assert_eq!(sidecars[index].lookup(url, &[])["outcome"], "pulled"))
    };
    print("a lookup", interleaved_medians(ROUNDS, [&|| lookup(0), &|| lookup(1), &|| lookup(2)]));
    assert!(!sidecars[2].get("/metrics").text().contains("larder_evictions_total 0"));
}

fn peak_memory(sidecar: &Sidecar, route: &str) -> f64 {
    thread::scope(|scope| {
        for _ in 0..32 {
            scope.spawn(|| {
                let answer = client::get(&sidecar.address, route);
                assert_eq!(answer.status, 200);
                assert!(route != "/v1/modules" || items(&answer.json()).len() as u64 == MODULES);
            });
        }
    });
    megabytes(sidecar.process.id(), "VmHWM").unwrap()
}
