//! What `larder check` costs.

use std::{
    env, fs,
    path::PathBuf,
    process::Stdio,
    time::{Duration, Instant},
};

use tempfile::TempDir;

use crate::{larder, megabytes, size};

const ROUNDS: usize = 7;

/// The example plugin, and then those of `MORE_PLUGINS`.
pub(crate) fn plugins() -> Vec<PathBuf> {
    let lists =
        ["EXAMPLE_PLUGIN", "MORE_PLUGINS"].map(|name| env::var_os(name).unwrap_or_default());
    lists.iter().flat_map(env::split_paths).filter(|it| it.is_file()).collect()
}

pub(crate) fn run() {
    println!(
        "| Plugin | Size | Trial | Stored verdict | Least `trialLimits.memory` | Parent's peak |"
    );
    println!("|---|---|---|---|---|---|");
    for plugin in &plugins() {
        let cache = TempDir::new().unwrap();
        let check = |flags: &str| {
            let mut command = larder();
            command.args(["check", "--strict"]).arg(plugin).args(flags.split_whitespace());
            command.env("LARDER_CACHE_DIR", cache.path()).stdout(Stdio::null());
            command
        };
        let median = |flags| {
            let mut times = [(); ROUNDS].map(|()| {
                let started = Instant::now();
                assert!(check(flags).status().unwrap().success(), "{plugin:?} does not pass");
                started.elapsed()
            });
            times.sort();
            times[ROUNDS / 2].as_secs_f64()
        };
        let limits: Vec<u32> = (1..=512).collect();
        let least = 1 + limits.partition_point(|limit| {
            !check(&format!("--fresh --trial-memory {limit}Mi")).status().unwrap().success()
        });
        let (mut parent, mut peak) = (check("--fresh").spawn().unwrap(), 0.0);
        while parent.try_wait().unwrap().is_none() {
            peak = megabytes(parent.id(), "VmHWM").unwrap_or(peak);
            std::thread::sleep(Duration::from_millis(1));
        }
        println!(
            "| {} | {} | {:.2} s | {:.2} s | {least} MiB | {peak:.1} MB |",
            plugin.file_stem().unwrap().display(),
            size(&fs::read(plugin).unwrap()),
            median("--fresh"),
            median(""),
        );
    }
}
