//! How long a new release and a new secret take to reach Envoy, with all their checks.

use std::{
    fs,
    path::Path,
    thread,
    time::{Duration, Instant},
};

use larder_testkit::{
    client, files,
    process::{Sidecar, run as output},
    real::Envoy,
    registry::{Auth, Registry},
    secrets::mount,
    sha256, wasm,
};
use serde_json::{Value, json};

use crate::{delivery::trials::plugins, larder, percentile, scratch_dir};

const ROUNDS: usize = 9;

pub(crate) fn run() {
    println!(
        "| Plugin | Tests | Until published | Until Envoy accepts it | Trials for each | Trials after a restart |"
    );
    println!("|---|---|---|---|---|---|");
    for (index, path) in plugins().iter().enumerate() {
        let tests = match index {
            0 => {
                serde_saphyr::from_str(include_str!("../../../examples/plugin/tests.yaml")).unwrap()
            }
            _ => json!([]),
        };
        measure_releases(path, tests);
    }
    measure_rotations();
}

fn measure_releases(path: &Path, tests: Value) {
    let (dir, registry, module) =
        (scratch_dir(), Registry::start(Auth::None), fs::read(path).unwrap());
    let release = |number: usize| {
        [&module[..], &wasm::section(0, format!("\x01v{number}").as_bytes())].concat()
    };
    let count = tests.as_array().unwrap().len();
    let url = registry.push("plugin:latest", &release(0));
    let (sidecar, _envoy) =
        start(dir.path(), &registry, json!({"name": "plugin", "url": url, "tests": tests}));
    // A verdict is written again if its trial runs again.
    let verdicts = || -> Vec<_> {
        let paths = files(&dir.path().join("cache/state/v1/trials"));
        paths.into_iter().map(|path| (path.metadata().unwrap().modified().unwrap(), path)).collect()
    };
    let (mut published, mut accepted) = (Vec::new(), Vec::new());
    for number in 1..=ROUNDS {
        registry.push("plugin:latest", &release(number));
        // Envoy goes on optimising the last release for a while, which would slow the trial down.
        thread::sleep(Duration::from_secs(3));
        let (digest, began) = (sha256(release(number)), Instant::now());
        thread::scope(|scope| {
            scope.spawn(|| refresh(&sidecar));
            for (field, times) in [("sha256", &mut published), ("accepted", &mut accepted)] {
                wait_until(|| sidecar.get("/v1/plugins/plugin").json()[field] == digest);
                times.push(began.elapsed().as_secs_f64());
            }
        });
    }
    let before = verdicts();
    sidecar.stop();
    assert_eq!(refresh(&serve(dir.path()))["state"], "ready");
    println!(
        "| {} | {count} | {:.2} s | {:.2} s | {} | {} |",
        path.file_stem().unwrap().display(),
        percentile(&mut published, 50),
        percentile(&mut accepted, 50),
        (before.len() - 1) as f64 / ROUNDS as f64,
        verdicts().iter().filter(|verdict| !before.contains(verdict)).count(),
    );
}

fn measure_rotations() {
    let (dir, registry) = (scratch_dir(), Registry::start(Auth::None));
    let set_key = |key: &str| mount(&dir.path().join("secrets/keys"), &[("key", key.into())]);
    set_key("secret-0");
    let url = registry.push("plugin:v1", &wasm::echoing('v'));
    let from = json!([{"secret": "keys", "key": "key"}]);
    let (_sidecar, envoy) = start(
        dir.path(),
        &registry,
        json!({"name": "plugin", "url": url, "pluginConfigFrom": from}),
    );
    let mut times = Vec::new();
    for key in (1..=ROUNDS).map(|number| format!("secret-{number}")) {
        set_key(&key);
        let began = Instant::now();
        wait_until(|| envoy.get("/").header("x-plugin") == Some(&format!("v{key}")));
        times.push(began.elapsed().as_secs_f64());
    }
    let slowest = times.into_iter().fold(0.0, f64::max);
    println!(
        "\nThe slowest of {ROUNDS} changes of a mounted Secret was in use after {slowest:.2} s."
    );
}

fn start(dir: &Path, registry: &Registry, plugin: Value) -> (Sidecar, Envoy) {
    let config = json!({
        "cacheDir": "cache", "envoy": {"xdsListen": "unix:xds.sock"},
        "credentials": {"secretsDir": "secrets"}, "plugins": [plugin],
        "registries": {registry.host(): {"plainHttp": true}},
    });
    fs::create_dir_all(dir.join("secrets")).unwrap();
    fs::write(dir.join("larder.yaml"), config.to_string()).unwrap();
    let sidecar = serve(dir);
    let pasted =
        output(larder().args(["envoy-config", "--json", "-c"]).arg(dir.join("larder.yaml")));
    (sidecar, Envoy::start(&Envoy::around(&pasted.parse().unwrap())))
}

fn serve(dir: &Path) -> Sidecar {
    Sidecar::start(larder().args(["serve", "--config"]).arg(dir.join("larder.yaml")))
}

fn refresh(sidecar: &Sidecar) -> Value {
    client::send(&sidecar.address, "POST", "/v1/plugins/plugin/refresh", &[]).unwrap().json()
}

fn wait_until(is_done: impl Fn() -> bool) {
    let began = Instant::now();
    while !is_done() {
        assert!(began.elapsed() < Duration::from_secs(60), "Envoy did not get the change");
        thread::sleep(Duration::from_millis(10));
    }
}
