//! Hits a second, beside one nginx worker that serves the same bytes from files.

use std::{fs, process::Command};

use larder_testkit::{client, process::run as output, real::Protection};

use crate::{
    interleaved_medians, module, scratch_dir, size,
    support::{
        nginx,
        registry::{BenchRegistry, Packaging},
    },
};

const ROUNDS: usize = 5;

pub(crate) fn run() {
    let (registry, dir, plugin) =
        (BenchRegistry::new(Protection::None), scratch_dir(), module("EXAMPLE_PLUGIN"));
    let (url, sidecar) = (registry.push(Packaging::Raw, &plugin), registry.serve(&dir, &[]));
    let href = sidecar.lookup(&url, &[])["href"].as_str().unwrap().to_owned();
    let (nginx, _process) = nginx::start(dir.path());
    println!("| Requests a second | larder | nginx | Ratio |\n|---|---|---|---|");
    for (name, target, connections) in [
        ("lookup".to_owned(), format!("/v1/lookup?url={url}"), 16),
        ("lookup, on one connection".to_owned(), format!("/v1/lookup?url={url}"), 1),
        (format!("{} by digest", size(&plugin)), href, 16),
        (format!("{} by URL", size(&plugin)), format!("/v1/module?url={url}"), 16),
    ] {
        let body = sidecar.get(&target).body;
        fs::write(dir.path().join("body"), &body).unwrap();
        assert_eq!(client::get(&nginx, "/read").body, body);
        let rate = |address, target| rate(address, target, connections);
        let [ours, read, sent] = interleaved_medians(
            ROUNDS,
            [&|| rate(&sidecar.address, &target), &|| rate(&nginx, "/read"), &|| {
                rate(&nginx, "/sendfile")
            }],
        );
        let theirs = read.max(sent);
        println!("| {name} | {ours:.0} | {theirs:.0} | {:.2} |", ours / theirs);
    }
}

fn rate(address: &str, target: &str, connections: u32) -> f64 {
    wrk(&["-t1", &format!("-c{connections}"), "-d3s", &format!("http://{address}{target}")])
}

/// Returns the requests a second, all of which must succeed.
pub(crate) fn wrk(arguments: &[&str]) -> f64 {
    wrk_figure(arguments, "Requests/sec:")
}

/// Returns the number that follows `label` in the report.
pub(crate) fn wrk_figure(arguments: &[&str], label: &str) -> f64 {
    let report = output(Command::new("wrk").args(arguments));
    assert!(!report.contains("Non-2xx") && !report.contains("errors"), "{report}");
    let rate = report.lines().find_map(|line| line.strip_prefix(label));
    rate.unwrap().trim().parse().unwrap()
}
