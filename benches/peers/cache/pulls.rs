//! Times cold pulls as whole processes, compared with oras and crane.

use std::{process::Command, time::Instant};

use larder_testkit::real::Protection;
use tempfile::TempDir;

use crate::{
    interleaved_medians, module, scratch_dir,
    support::{
        delay_proxy,
        registry::{
            BenchRegistry,
            Packaging::{self, Image, Raw},
        },
        scale,
    },
};

const ROUNDS: usize = 31;

pub(crate) fn run() {
    let (small, large) = (module("EXAMPLE_PLUGIN"), module("LARGE_MODULE"));
    let medium = scale::to_size(&small, 3_600_000);
    let (open, with_tokens) =
        (BenchRegistry::new(Protection::None), BenchRegistry::new(Protection::TokensOverTls));
    println!("| Registry | Module | larder | oras | crane | To the faster |");
    println!("|---|---|---|---|---|---|");
    // The large module is no plugin, so no host's interface is checked.
    for (registry, module, host, packaging) in [
        (&open, &small, "envoy", Raw),
        (&open, &small, "envoy", Image),
        (&open, &medium, "envoy", Image),
        (&open, &large, "none", Image),
        (&open, &large, "none", Raw),
        (&with_tokens, &small, "envoy", Raw),
        (&with_tokens, &large, "none", Raw),
    ] {
        let [ours, oras, crane] =
            compare_tools(registry, packaging, &registry.push(packaging, module), host);
        let [oras_cell, crane_cell] =
            [oras, crane].map(|ms| if ms.is_nan() { String::new() } else { format!("{ms:.1} ms") });
        println!(
            "| {} | {} | {ours:.1} ms | {oras_cell} | {crane_cell} | {:.2} |",
            if registry.plain_http { "open, HTTP" } else { "tokens, TLS" },
            packaging.describe(module),
            ours / oras.min(crane)
        );
    }
    many_pulls_with_latency(&open, &small);
}

/// The milliseconds of larder, oras and crane. A tool that cannot extract the module gets NaN.
fn compare_tools(
    registry: &BenchRegistry,
    packaging: Packaging,
    url: &str,
    host: &str,
) -> [f64; 3] {
    let ours = || {
        time_in_empty_dir(|dir| succeed(registry.larder(dir).args(["warm", "--host", host, url])))
    };
    let oras = || match packaging {
        Raw => time_in_empty_dir(|dir| oras_pull(registry, dir, url)),
        Image => f64::NAN,
    };
    let crane = || match packaging {
        Image => time_in_empty_dir(|dir| {
            succeed(registry.other_tool("crane", dir).args(["export", url, "out.tar"]))
        }),
        // crane refuses a token service on loopback.
        Raw if !registry.plain_http => f64::NAN,
        Raw => time_in_empty_dir(|dir| {
            succeed(registry.other_tool("crane", dir).args(["pull", url, "out.tar"]))
        }),
    };
    interleaved_medians(ROUNDS, [&ours, &oras, &crane])
}

fn many_pulls_with_latency(registry: &BenchRegistry, plugin: &[u8]) {
    let proxy = delay_proxy::start(&registry.server.host);
    let urls: Vec<_> = (0..20)
        .map(|number| registry.push(Raw, &scale::numbered(plugin, number)))
        .map(|url| url.replace(&registry.server.host, &proxy))
        .collect();
    let ours = || {
        time_in_empty_dir(|dir| {
            succeed(registry.larder(dir).args(["warm", "--plain-http", &proxy]).args(&urls))
        })
    };
    let oras =
        || time_in_empty_dir(|dir| urls.iter().for_each(|url| oras_pull(registry, dir, url)));
    let [ours, oras] = interleaved_medians(5, [&ours, &oras]);
    let ratio = ours / oras;
    println!("| 50 ms a request | 20 plugins | {ours:.0} ms | {oras:.0} ms | | {ratio:.2} |");
}

fn oras_pull(registry: &BenchRegistry, dir: &TempDir, url: &str) {
    succeed(registry.other_tool("oras", dir).args([
        "pull",
        &format!("--plain-http={}", registry.plain_http),
        url,
    ]));
}

/// How many milliseconds `work` takes in an empty directory.
fn time_in_empty_dir(work: impl FnOnce(&TempDir)) -> f64 {
    let dir = scratch_dir();
    let started = Instant::now();
    work(&dir);
    started.elapsed().as_secs_f64() * 1e3
}

fn succeed(command: &mut Command) {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{command:?}: {output:?}");
}
