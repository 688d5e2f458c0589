//! Cold pulls, as whole processes, beside oras and crane.

use std::{process::Command, time::Instant};

use larder_testkit::real::Protection;
use tempfile::TempDir;

use crate::{
    by_turns, delay, module,
    rig::{
        Packaging::{self, Image, Raw},
        Rig,
    },
    scale, scratch,
};

const ROUNDS: usize = 31;

pub(crate) fn run() {
    let (small, large) = (module("EXAMPLE_PLUGIN"), module("LARGE_MODULE"));
    let medium = scale::to_size(&small, 3_600_000);
    let (open, guarded) = (Rig::new(Protection::None), Rig::new(Protection::TokensOverTls));
    println!("| Registry | Module | larder | oras | crane | To the faster |");
    println!("|---|---|---|---|---|---|");
    // The large module is no plugin, so no host's interface is checked.
    for (rig, module, host, packaging) in [
        (&open, &small, "envoy", Raw),
        (&open, &small, "envoy", Image),
        (&open, &medium, "envoy", Image),
        (&open, &large, "none", Image),
        (&open, &large, "none", Raw),
        (&guarded, &small, "envoy", Raw),
        (&guarded, &large, "none", Raw),
    ] {
        let [ours, oras, crane] = race(rig, packaging, &rig.push(packaging, module), host);
        let [oras_cell, crane_cell] =
            [oras, crane].map(|ms| if ms.is_nan() { String::new() } else { format!("{ms:.1} ms") });
        println!(
            "| {} | {} | {ours:.1} ms | {oras_cell} | {crane_cell} | {:.2} |",
            if rig.plain_http { "open, HTTP" } else { "tokens, TLS" },
            packaging.describe(module),
            ours / oras.min(crane)
        );
    }
    many_from_afar(&open, &small);
}

/// A peer that cannot get the module out has no time.
fn race(rig: &Rig, packaging: Packaging, url: &str, host: &str) -> [f64; 3] {
    let ours = || cold(|dir| succeed(rig.larder(dir).args(["warm", "--host", host, url])));
    let oras = || match packaging {
        Raw => cold(|dir| oras_pull(rig, dir, url)),
        Image => f64::NAN,
    };
    let crane = || match packaging {
        Image => cold(|dir| succeed(rig.peer("crane", dir).args(["export", url, "out.tar"]))),
        // It refuses a token service on loopback.
        Raw if !rig.plain_http => f64::NAN,
        Raw => cold(|dir| succeed(rig.peer("crane", dir).args(["pull", url, "out.tar"]))),
    };
    by_turns(ROUNDS, [&ours, &oras, &crane])
}

fn many_from_afar(rig: &Rig, plugin: &[u8]) {
    let proxy = delay::start(&rig.registry.host);
    let urls: Vec<_> = (0..20)
        .map(|number| rig.push(Raw, &scale::numbered(plugin, number)))
        .map(|url| url.replace(&rig.registry.host, &proxy))
        .collect();
    let ours =
        || cold(|dir| succeed(rig.larder(dir).args(["warm", "--plain-http", &proxy]).args(&urls)));
    let oras = || cold(|dir| urls.iter().for_each(|url| oras_pull(rig, dir, url)));
    let [ours, oras] = by_turns(5, [&ours, &oras]);
    let ratio = ours / oras;
    println!("| 50 ms a request | 20 plugins | {ours:.0} ms | {oras:.0} ms | | {ratio:.2} |");
}

fn oras_pull(rig: &Rig, dir: &TempDir, url: &str) {
    succeed(rig.peer("oras", dir).args(["pull", &format!("--plain-http={}", rig.plain_http), url]));
}

/// How many milliseconds `work` takes in an empty directory.
fn cold(work: impl FnOnce(&TempDir)) -> f64 {
    let dir = scratch();
    let started = Instant::now();
    work(&dir);
    started.elapsed().as_secs_f64() * 1e3
}

fn succeed(command: &mut Command) {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{command:?}: {output:?}");
}
