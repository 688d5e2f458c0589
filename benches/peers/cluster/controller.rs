//! A thousand resources in fifty namespaces, against a real API server.

use std::{
    collections::BTreeMap,
    fs,
    path::Path,
    thread,
    time::{Duration, Instant},
};

use larder_testkit::{
    items,
    process::Sidecar,
    real::{ApiServer, ISTIO, Protection},
    sha256,
    wasm::plugin,
};
use serde_json::{Value, json};

use crate::{
    larder, megabytes, scratch_dir,
    support::registry::{BenchRegistry, Packaging},
};

const NAMESPACES: usize = 50;
/// Each namespace has this many resources that follow a tag, and as many that are only checked.
const PAIRS: usize = 10;

pub(crate) fn run() {
    let (api, registry) = (ApiServer::start(), BenchRegistry::new(Protection::None));
    api.grant_controller();
    api.install(ISTIO);
    let host = &registry.server.host;
    let release = |tag: usize, module: &[u8]| {
        let url = registry.push(Packaging::Image, module);
        registry.server.client(&format!("crane tag {url} stable-{tag}"), &[]);
        url
    };
    let urls: Vec<_> = (0..PAIRS).map(|tag| release(tag, &plugin(&tag.to_string()))).collect();
    for team in 0..NAMESPACES {
        api.create("/api/v1/namespaces", json!({"metadata": {"name": format!("team-{team}")}}));
        for (tag, url) in urls.iter().enumerate() {
            // No two have the same configuration, so each gets a trial.
            let create = |name: String, annotations: Value, url: String| {
                let spec = json!({"url": url, "imagePullPolicy": "Always", "pluginConfig": {"name": name}});
                assert_eq!(api.submit(ISTIO, &name, annotations, spec).status, 201);
            };
            create(format!("team-{team}/checked-{tag}"), json!({}), format!("oci://{url}"));
            let (name, source) =
                (format!("team-{team}/follows-{tag}"), format!("oci://{host}/bench:stable-{tag}"));
            let annotations =
                json!({"wasm-larder/source": source, "wasm-larder/refresh-interval": "30s"});
            create(name.clone(), annotations, format!("oci://gate.example/{name}:current"));
        }
    }

    println!("| Work | Until all are ready | Requests to the API server | Peak memory |");
    println!("|---|---|---|---|");
    let mut counted = 0;
    let mut report = |work: &str, started: Instant, replica: &Sidecar| {
        let (seconds, requests) = (started.elapsed().as_secs_f64(), api.requests());
        let mut kinds = BTreeMap::<_, usize>::new();
        requests[counted..].iter().for_each(|it| *kinds.entry(it.as_str()).or_default() += 1);
        let peak = megabytes(replica.process.id(), "VmHWM").unwrap();
        println!(
            "| {work} | {seconds:.1} s | {} {kinds:?} | {peak:.0} MB |",
            requests.len() - counted
        );
        counted = requests.len();
    };
    let (dir, started) = (scratch_dir(), Instant::now());
    let leader = serve(&api, host, dir.path());
    await_ready(&leader, |_| true, 2 * PAIRS * NAMESPACES);
    report("the first start", started, &leader);

    let started = Instant::now();
    thread::sleep(Duration::from_secs(95));
    report("the second pulls, over 95 s", started, &leader);

    let started = Instant::now();
    thread::sleep(Duration::from_secs(60));
    report("a minute with no change", started, &leader);

    let (module, started) = (plugin("next"), Instant::now());
    release(0, &module);
    await_ready(&leader, |it| it["sha256"] == sha256(&module), NAMESPACES);
    report("a release of a tag that 50 follow", started, &leader);

    drop(leader);
    let started = Instant::now();
    let restarted = serve(&api, host, dir.path());
    await_ready(&restarted, |_| true, 2 * PAIRS * NAMESPACES);
    report("a restart after a kill", started, &restarted);
}

fn serve(api: &ApiServer, host: &str, dir: &Path) -> Sidecar {
    let config = format!(
        "cacheDir: cache\nregistries: {{'{host}': {{plainHttp: true}}}}\n\
         gate: {{listen: '127.0.0.1:0', anonymous: true}}\ncontroller: {{namespaces: ['*']}}"
    );
    fs::write(dir.join("larder.yaml"), config).unwrap();
    let mut serve = larder();
    serve.env("KUBECONFIG", api.kubeconfig()).args(["serve", "-c", "larder.yaml"]).current_dir(dir);
    Sidecar::start(&mut serve)
}

/// Waits until `count` of the chosen resources are ready.
fn await_ready(replica: &Sidecar, is_chosen: impl Fn(&Value) -> bool, count: usize) {
    let started = Instant::now();
    loop {
        let status = replica.get("/v1/status").json();
        let resources = items(&status["controller"]["resources"]).iter();
        let ready = resources.filter(|it| it["reason"] == "PluginReady" && is_chosen(it)).count();
        if ready == count {
            return;
        }
        assert!(started.elapsed() < Duration::from_secs(300), "only {ready} of {count} are ready");
        thread::sleep(Duration::from_millis(500));
    }
}
