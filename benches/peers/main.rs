//! Cold pulls beside oras and crane, the sidecar's memory, trials, the relay, the watch on
//! Secrets, and a fleet. Run it with `scripts/bench`.

mod fleet;
mod relay;
mod scale;
mod secrets;
mod trials;

use std::{
    env, fs,
    process::{Command, Stdio},
    time::{Duration, Instant},
};

use larder_testkit::{
    archive::{gzip, tar},
    process::Sidecar,
    real::{Distribution, Protection},
};
use tempfile::TempDir;

const LARDER: &str = env!("CARGO_BIN_EXE_larder");
const ROUNDS: usize = 31;

fn main() {
    let chosen: Vec<_> = env::args().skip(1).filter(|word| !word.starts_with('-')).collect();
    let parts: [(_, fn()); 6] = [
        ("pulls", pulls),
        ("memory", memory),
        ("trials", trials::run),
        ("relay", relay::run),
        ("secrets", secrets::run),
        ("fleet", fleet::run),
    ];
    for (name, run) in parts {
        if chosen.is_empty() || chosen.iter().any(|word| word == name) {
            println!("\n{name}\n");
            run();
        }
    }
}

fn module(variable: &str) -> Vec<u8> {
    fs::read(env::var_os(variable).expect("run scripts/bench")).unwrap()
}

fn pulls() {
    let (small, large) = (module("EXAMPLE_PLUGIN"), module("LARGE_MODULE"));
    println!("| Registry | Module | larder | Peer | Ratio |\n|---|---|---|---|---|");
    for (protection, name, packagings) in [
        (Protection::None, "open, HTTP", &[Packaging::Raw, Packaging::Image][..]),
        // crane refuses a token service on loopback.
        (Protection::TokensOverTls, "tokens, TLS", &[Packaging::Raw]),
    ] {
        let bench = Bench::new(protection);
        // The large module is no plugin.
        for (module, host) in [(&small, "envoy"), (&large, "none")] {
            for &packaging in packagings {
                let [ours, theirs] = bench.race(packaging, &bench.push(packaging, module), host);
                let (ours, theirs) = (ours.as_secs_f64() * 1e3, theirs.as_secs_f64() * 1e3);
                let (module, peer) = (packaging.describe(module), packaging.peer());
                println!(
                    "| {name} | {module} | {ours:.1} ms | {peer} {theirs:.1} ms | {:.2} |",
                    ours / theirs
                );
            }
        }
    }
}

fn memory() {
    let large = module("LARGE_MODULE");
    println!(
        "| Module | Idle before | Peak while pulling and serving | Idle after |\n|---|---|---|---|"
    );
    let bench = Bench::new(Protection::TokensOverTls);
    for module in [&large, &scale::tenfold(&large)] {
        for packaging in [Packaging::Raw, Packaging::Image] {
            let [before, peak, after] = bench.memory(&bench.push(packaging, module));
            println!(
                "| {} | {before:.1} MB | {peak:.1} MB | {after:.1} MB |",
                packaging.describe(module)
            );
        }
    }
}

#[derive(Clone, Copy)]
enum Packaging {
    Raw,
    Image,
}

impl Packaging {
    fn peer(self) -> &'static str {
        match self {
            Self::Raw => "oras",
            Self::Image => "crane",
        }
    }

    fn describe(self, module: &[u8]) -> String {
        let kind = if matches!(self, Self::Raw) { "raw layer" } else { "image" };
        format!("{}, {kind}", size(module))
    }
}

struct Bench {
    registry: Distribution,
    plain_http: bool,
}

impl Bench {
    fn new(protection: Protection) -> Self {
        let (registry, plain_http) =
            (Distribution::start(protection), protection == Protection::None);
        let entry = if plain_http { "plainHttp: true" } else { "caFile: ca.crt" };
        fs::write(
            registry.file("larder.yaml"),
            format!("registries: {{'{}': {{{entry}}}}}", registry.host),
        )
        .unwrap();
        Self { registry, plain_http }
    }

    fn push(&self, packaging: Packaging, module: &[u8]) -> String {
        let url = format!("{}/bench:{}-{}", self.registry.host, packaging.peer(), module.len());
        let (media_type, contents) = match packaging {
            Packaging::Raw => ("application/wasm", module.to_vec()),
            Packaging::Image => (
                "application/vnd.oci.image.layer.v1.tar+gzip",
                gzip(&tar(&[("plugin.wasm", module)])),
            ),
        };
        let command = match packaging {
            Packaging::Image if self.plain_http => format!("crane append -f input -t {url}"),
            _ => format!("oras push --plain-http={} {url} input:{media_type}", self.plain_http),
        };
        self.registry.client(&command, &[("input", &contents)]);
        url
    }

    /// All clients get the same login, and the system's roots beside the registry's authority.
    fn command(&self, program: &str, dir: &TempDir) -> Command {
        let mut command = Command::new(program);
        command.current_dir(dir).env("DOCKER_CONFIG", self.registry.file("")).stdout(Stdio::null());
        command
            .env("LARDER_CONFIG", self.registry.file("larder.yaml"))
            .env("LARDER_CACHE_DIR", "cache");
        if program != LARDER {
            command.env("SSL_CERT_FILE", self.registry.file("ca.crt"));
        }
        command
    }

    fn race(&self, packaging: Packaging, url: &str, host: &str) -> [Duration; 2] {
        let plain_http = format!("--plain-http={}", self.plain_http);
        let peer_arguments = match packaging {
            Packaging::Raw => ["pull", &plain_http, url],
            Packaging::Image => ["export", url, "out.tar"],
        };
        let racers = [(LARDER, &["warm", url][..]), (packaging.peer(), &peer_arguments)];
        let mut times = [Vec::new(), Vec::new()];
        for _ in 0..ROUNDS {
            for ((program, arguments), times) in racers.iter().zip(&mut times) {
                let dir = scratch();
                let mut command = self.command(program, &dir);
                command.env("LARDER_HOST", host);
                let started = Instant::now();
                let output = command.args(*arguments).output().unwrap();
                times.push(started.elapsed());
                assert!(output.status.success(), "{output:?}");
            }
        }
        times.map(|mut times| *times.select_nth_unstable(ROUNDS / 2).1)
    }

    fn memory(&self, url: &str) -> [f64; 3] {
        let dir = scratch();
        let sidecar = Sidecar::start(self.command(LARDER, &dir).args(["serve", "--host", "none"]));
        let megabytes = |field| megabytes(sidecar.process.id(), field).unwrap();
        sidecar.get("/readyz");
        let before = megabytes("VmRSS:");
        assert_eq!(sidecar.get(&format!("/v1/module?url={url}")).status, 200);
        std::thread::sleep(Duration::from_secs(1));
        [before, megabytes("VmHWM:"), megabytes("VmRSS:")]
    }
}

/// On the project's disk, since the system's temporary folder may make fsync free.
fn scratch() -> TempDir {
    TempDir::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap()
}

fn megabytes(process: u32, field: &str) -> Option<f64> {
    let status = fs::read_to_string(format!("/proc/{process}/status")).ok()?;
    let kibibytes = status.lines().find_map(|line| line.strip_prefix(field)?.strip_suffix("kB"))?;
    Some(kibibytes.trim().parse::<f64>().ok()? * 1024.0 / 1e6)
}

fn size(module: &[u8]) -> String {
    bytesize::ByteSize(module.len() as u64).display().si().to_string()
}
