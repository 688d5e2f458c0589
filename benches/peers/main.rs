//! The benchmarks behind the manual's performance figures. Run them with `scripts/bench`.

mod cache;
mod cluster;
mod delivery;
mod support;

use std::{env, fs, process::Command};

use tempfile::TempDir;

fn main() {
    let chosen: Vec<_> = env::args().skip(1).filter(|word| !word.starts_with('-')).collect();
    let parts: [(_, fn()); _] = [
        ("pulls", cache::pulls::run),
        ("queues", cache::queues::run),
        ("outages", cache::queues::run_outages),
        ("throughput", cache::throughput::run),
        ("latency", cache::latency::run),
        ("start", cache::start::run),
        ("large-cache", cache::large_cache::run),
        ("memory", cache::memory::run),
        ("plugins", delivery::plugins::run),
        ("trials", delivery::trials::run),
        ("releases", delivery::releases::run),
        ("rollouts", delivery::rollouts::run),
        ("trial-queue", delivery::trial_queue::run),
        ("relay", delivery::relay::run),
        ("streams", delivery::streams::run),
        ("envoys", delivery::envoys::run),
        ("secrets", cluster::secrets::run),
        ("gate", cluster::gate::run),
        ("controller", cluster::controller::run),
        ("fleet", cluster::fleet::run),
    ];
    let names = parts.map(|(name, _)| name);
    assert!(chosen.iter().all(|word| names.contains(&&**word)), "choose among {names:?}");
    for (name, run) in parts {
        if chosen.is_empty() || chosen.iter().any(|word| word == name) {
            println!("\n{name}\n");
            run();
        }
    }
}

fn larder() -> Command {
    Command::new(env::var_os("MEASURED_BINARY").unwrap_or(env!("CARGO_BIN_EXE_larder").into()))
}

/// Reads the module whose path is in this environment variable.
fn module(variable: &str) -> Vec<u8> {
    fs::read(env::var_os(variable).expect("run scripts/bench")).unwrap()
}

/// A temporary folder on the project's disk, since the system's own may make fsync free.
fn scratch_dir() -> TempDir {
    TempDir::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap()
}

/// A field of the process's status, such as `VmRSS`, in megabytes.
fn megabytes(process: u32, field: &str) -> Option<f64> {
    larder_testkit::process::memory(process, field).map(|bytes| bytes as f64 / 1e6)
}

/// The processor time that a process has used, in seconds.
fn processor_time(process: u32) -> f64 {
    let stat = fs::read_to_string(format!("/proc/{process}/stat")).unwrap();
    stat.split(' ').skip(13).take(2).map(|ticks| ticks.parse::<f64>().unwrap()).sum::<f64>() / 100.0
}

fn size(module: &[u8]) -> String {
    bytesize::ByteSize(module.len() as u64).display().si().to_string()
}

fn percentile(samples: &mut [f64], percent: usize) -> f64 {
    *samples.select_nth_unstable_by(samples.len() * percent / 100, f64::total_cmp).1
}

/// Returns the median result of each candidate. The candidates run in turn, so that changes in the
/// machine's load affect them alike.
fn interleaved_medians<const N: usize>(
    rounds: usize,
    candidates: [&dyn Fn() -> f64; N],
) -> [f64; N] {
    let results: Vec<_> = (0..rounds).map(|_| candidates.map(|candidate| candidate())).collect();
    std::array::from_fn(|index| {
        percentile(&mut results.iter().map(|round| round[index]).collect::<Vec<_>>(), 50)
    })
}
