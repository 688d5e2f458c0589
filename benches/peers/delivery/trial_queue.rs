//! What many trials, and slow ones, cost a sidecar.

use std::{
    env, fs,
    path::Path,
    thread,
    time::{Duration, Instant, SystemTime},
};

use larder_testkit::{
    cases::{complete, on},
    files,
    process::Sidecar,
    wasm,
};
use serde_json::json;
use tempfile::TempDir;

use crate::{larder, megabytes, scratch_dir};

/// The first file in `MORE_PLUGINS`, if that is set, is used as the Go plugin.
pub(crate) fn run() {
    println!("| Plugins | Until the healthy ones are ready | Trials stored | Sidecar's peak |");
    println!("|---|---|---|---|");
    let small = wasm::plugin("small");
    let spinning = complete(&on("configure", "(loop $again (br $again))"));
    for count in [0, 1, 8] {
        // Plugins start in the order of their names, so these come first.
        let dir = declare(&[("endless", &spinning, count), (HEALTHY, &small, 1)]);
        measure(&format!("1, behind {count} that spin"), dir.path(), 1);
    }
    let more = env::var_os("MORE_PLUGINS").unwrap_or_default();
    if let Some(path) = env::split_paths(&more).find(|path| path.is_file()) {
        let dir = declare(&[(HEALTHY, &fs::read(path).unwrap(), 80)]);
        measure("80 in Go", dir.path(), 80);
    }
    let dir = declare(&[(HEALTHY, &small, 1000)]);
    measure("1,000 small ones", dir.path(), 1000);
    measure("the same, after a restart", dir.path(), 1000);
}

/// Each group is a name, a module, and how many plugins run it.
fn declare(groups: &[(&str, &[u8], usize)]) -> TempDir {
    let (dir, mut plugins) = (scratch_dir(), Vec::new());
    for &(name, module, count) in groups {
        let path = dir.path().join(name);
        fs::write(&path, module).unwrap();
        let url = format!("file://{}", path.display());
        plugins
            .extend((0..count).map(|index| json!({"name": format!("{name}{index}"), "url": url})));
    }
    let config = json!({"plugins": plugins, "envoy": {"dir": "envoy"}});
    fs::write(dir.path().join("larder.yaml"), config.to_string()).unwrap();
    dir
}

fn measure(label: &str, dir: &Path, healthy: usize) {
    let mut serve = larder();
    serve.args(["serve", "--config", "larder.yaml"]).current_dir(dir);
    serve.env("LARDER_CACHE_DIR", dir.join("cache"));
    let (began, began_at) = (Instant::now(), SystemTime::now());
    let sidecar = Sidecar::start(&mut serve);
    for index in 0..healthy {
        while sidecar.get(&format!("/v1/plugins/{HEALTHY}{index}")).json()["state"] != "ready" {
            assert!(began.elapsed() < READY_TIMEOUT, "{label}: plugin {index} is not ready");
            thread::sleep(Duration::from_millis(20));
        }
    }
    let (took, peak) = (began.elapsed(), megabytes(sidecar.process.id(), "VmHWM").unwrap());
    // After a restart, plugins are ready before they look for their verdicts.
    thread::sleep(Duration::from_secs(5));
    let verdicts = files(&dir.join("cache/state/v1/trials"));
    let times = verdicts.iter().flat_map(|path| fs::metadata(path)?.modified());
    let stored = times.filter(|time| *time > began_at).count();
    println!("| {label} | {:.1} s | {stored} | {peak:.1} MB |", took.as_secs_f64());
}

const HEALTHY: &str = "healthy";
const READY_TIMEOUT: Duration = Duration::from_secs(900);
