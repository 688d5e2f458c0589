//! The sidecar's resident memory.

use std::{thread, time::Duration};

use larder_testkit::real::Protection;

use crate::{
    megabytes, module, scratch_dir,
    support::{
        registry::{BenchRegistry, Packaging},
        scale,
    },
};

pub(crate) fn run() {
    let (large, registry) = (module("LARGE_MODULE"), BenchRegistry::new(Protection::TokensOverTls));
    println!(
        "| Module | Idle before | Peak while pulling and serving | Idle after | Of that, not from files |"
    );
    println!("|---|---|---|---|---|");
    for module in [&large, &scale::times(&large, 10)] {
        for packaging in [Packaging::Raw, Packaging::Image] {
            let (url, dir) = (registry.push(packaging, module), scratch_dir());
            let sidecar = registry.serve(&dir, &["--host", "none"]);
            let megabytes = |field| megabytes(sidecar.process.id(), field).unwrap();
            sidecar.get("/readyz");
            let before = megabytes("VmRSS");
            assert_eq!(sidecar.get(&format!("/v1/module?url={url}")).status, 200);
            thread::sleep(Duration::from_secs(1));
            let [peak, after, own] = ["VmHWM", "VmRSS", "RssAnon"].map(megabytes);
            let module = packaging.describe(module);
            println!("| {module} | {before:.1} MB | {peak:.1} MB | {after:.1} MB | {own:.1} MB |");
        }
    }
}
