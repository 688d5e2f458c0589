//! Measures the load that a fleet of sidecars puts on a pull-through cache or a gate, and on the
//! registry behind it.

use std::{
    fs,
    path::PathBuf,
    process::{Command, Stdio},
    thread,
    time::{Duration, Instant},
};

use larder_testkit::{
    PASSWORD, client, docker_config, eventually,
    process::{Sidecar, run as succeed},
    real::{Distribution, Protection},
    sha256,
    wasm::section,
};
use tempfile::TempDir;

use crate::{cluster::gate::start_gate, larder, megabytes, module, scratch_dir};

const SIDECARS: usize = 100;
/// How many processes share one cache directory.
const SHARING_PROCESSES: usize = 30;
/// This and the next two constants are in seconds.
const INTERVAL: u64 = 30;
const OUTAGE: u64 = 90;
const ROLLOUT_TIMEOUT: u64 = 180;

pub(crate) fn run() {
    let origin = Distribution::start(Protection::None);
    let (mirror, dir) = (Distribution::mirror_of(&origin), scratch_dir());
    let mut fleet = Fleet { sidecars: Vec::new(), origin, mirror, dir };

    println!("| Rollout | Until all are ready | Downloads from the mirror | From the registry |");
    println!("|---|---|---|---|");
    let first = fleet.release("stable", 1);
    fleet.declare("stable", false);
    fleet.roll_out("all start at once", &first, Fleet::start);
    let steady_load = fleet.measure_load(2 * INTERVAL, None);

    let second = fleet.release("stable", 2);
    fleet.roll_out("the tag moves", &second, |_| {});
    let third = fleet.release("v3", 3);
    fleet.roll_out("all get a new URL at once", &third, |fleet| fleet.declare("v3", false));
    let last = fleet.release("v4", 4);
    fleet.roll_out("the same, after one pull through the mirror", &last, |fleet| {
        succeed(fleet.larder("first").args(["warm", &fleet.url("v4")]));
        eventually("the mirror has it", || fleet.mirror.file(&blob_path(&last)).metadata().ok());
        fleet.declare("v4", false);
    });

    println!("\n| Requests a second | Mirror: mean | Peak | Registry: mean | Peak | Downloads |");
    println!("|---|---|---|---|---|---|");
    steady_load.print("after the start");
    for (mirrors_only, label) in [(false, ""), (true, ", with `mirrorsOnly`")] {
        fleet.declare("v4", mirrors_only);
        fleet.start();
        fleet.measure_load(INTERVAL, None);
        fleet.mirror.stop();
        fleet.measure_load(OUTAGE, Some(&last)).print(&format!("the mirror is away{label}"));
        fleet.mirror.resume();
        fleet.measure_load(INTERVAL + 5, Some(&last)).print(&format!("it is back{label}"));
        assert!(fleet.sidecars.iter().all(|it| it.get(PLUGIN).json()["warning"].is_null()));
    }

    println!(
        "\nRequests to the mirror after the start, in each five seconds: {:?}",
        steady_load.mirror_requests_per_five_seconds()
    );
    fleet.print_idle_cost();
    fleet.start_behind_a_gate();
    fleet.sidecars.clear();
    fleet.share_a_directory();
}

struct Fleet {
    sidecars: Vec<Sidecar>,
    origin: Distribution,
    mirror: Distribution,
    dir: TempDir,
}

impl Fleet {
    /// Pushes the example plugin, padded to the size of a Go one, and returns its digest.
    fn release(&self, tag: &str, number: u64) -> String {
        let mut padding = vec![0; 3_000_000];
        fastrand::Rng::with_seed(number).fill(&mut padding[1..]);
        let module = [module("EXAMPLE_PLUGIN"), section(0, &padding)].concat();
        let push = format!("oras push --plain-http {} a.wasm:application/wasm", self.url(tag));
        self.origin.client(&push, &[("a.wasm", &module)]);
        sha256(module)
    }

    fn url(&self, tag: &str) -> String {
        format!("{}/team/auth:{tag}", self.origin.host)
    }

    /// Writes the configuration file that all sidecars read.
    fn declare(&self, tag: &str, mirrors_only: bool) {
        let (url, origin, mirror) = (self.url(tag), &self.origin.host, &self.mirror.host);
        let config = format!(
            "plugins: [{{name: auth, url: '{url}', imagePullPolicy: Always, refreshInterval: {INTERVAL}s}}]\n\
             registries:\n  '{origin}': {{plainHttp: true, mirrors: ['{mirror}'], mirrorsOnly: {mirrors_only}}}\n  \
             '{mirror}': {{plainHttp: true}}\n"
        );
        fs::write(self.path("draft"), config).unwrap();
        fs::rename(self.path("draft"), self.path("larder.yaml")).unwrap();
    }

    fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    fn larder(&self, cache: &str) -> Command {
        let mut command = larder();
        command
            .env("LARDER_CONFIG", self.path("larder.yaml"))
            .env("LARDER_CACHE_DIR", self.path(cache));
        command
    }

    fn start(&mut self) {
        self.sidecars.clear();
        let commands: Vec<_> = (0..SIDECARS).map(|index| self.larder(&index.to_string())).collect();
        let starts: Vec<_> = (commands.into_iter())
            .map(|mut command| thread::spawn(move || Sidecar::start(command.arg("serve"))))
            .collect();
        self.sidecars = starts.into_iter().map(|start| start.join().unwrap()).collect();
    }

    fn roll_out(&mut self, label: &str, module: &str, begin: impl FnOnce(&mut Self)) {
        let started = Instant::now();
        begin(self);
        for sidecar in &self.sidecars {
            while sidecar.get(PLUGIN).json()["sha256"] != module {
                assert!(started.elapsed().as_secs() < ROLLOUT_TIMEOUT, "{}", sidecar.process.log());
                thread::sleep(Duration::from_millis(50));
            }
        }
        let seconds = started.elapsed().as_secs_f64();
        // Distribution logs a request when it has ended.
        thread::sleep(Duration::from_secs(1));
        let [mirror, origin] =
            [&self.mirror, &self.origin].map(|it| it.requests(&download_of(module)));
        println!("| {label} | {seconds:.1} s | {mirror} | {origin} |");
    }

    /// Counts requests, and checks each second that every sidecar is ready and hands out `module`.
    fn measure_load(&self, seconds: u64, module: Option<&str>) -> Load {
        let count = || [&self.mirror, &self.origin].map(|registry| registry.requests(""));
        let downloads = || self.origin.requests(&download_of(""));
        let (started, earlier, mut counts) = (Instant::now(), downloads(), vec![count()]);
        for second in 1..=seconds {
            for (sidecar, module) in self.sidecars.iter().flat_map(|it| Some(it).zip(module)) {
                let status = sidecar.get(PLUGIN).json();
                assert!(status["state"] == "ready" && status["sha256"] == module, "{status}");
                let (href, range) = (status["href"].as_str().unwrap(), [("range", "bytes=1-3")]);
                assert_eq!(
                    client::send(&sidecar.address, "GET", href, &range).unwrap().body,
                    b"asm"
                );
            }
            thread::sleep(Duration::from_secs(second).saturating_sub(started.elapsed()));
            counts.push(count());
        }
        let rates =
            |which: usize| counts.windows(2).map(|pair| pair[1][which] - pair[0][which]).collect();
        Load { mirror: rates(0), origin: rates(1), downloads: downloads() - earlier }
    }

    fn print_idle_cost(&self) {
        let busy =
            || self.sidecars.iter().map(|it| crate::processor_time(it.process.id())).sum::<f64>();
        let before = busy();
        thread::sleep(Duration::from_secs(INTERVAL));
        let millicores = (busy() - before) * 1e3 / INTERVAL as f64 / SIDECARS as f64;
        let resident = self.sidecars.iter().filter_map(|it| megabytes(it.process.id(), "VmRSS"));
        println!(
            "An idle sidecar: {millicores:.1} millicores, and at most {:.1} MB",
            resident.fold(0.0, f64::max)
        );
    }

    /// Starts a cold gate, and then a cold fleet that follows it.
    fn start_behind_a_gate(&mut self) {
        let (module, dir) = (self.release("gated", 6), scratch_dir());
        let gate = start_gate(&self.origin.host, dir.path(), &self.url("gated"));
        let host = gate.gate();
        fs::write(self.path("login.json"), docker_config(host, PASSWORD)).unwrap();
        self.sidecars.clear();
        let config = format!(
            "plugins: [{{name: auth, url: '{host}/auth:current', refreshInterval: {INTERVAL}s}}]\n\
             registries: {{'{host}': {{plainHttp: true}}}}\ncredentials: {{dockerConfig: login.json}}"
        );
        fs::write(self.path("larder.yaml"), config).unwrap();
        println!(
            "\n| Rollout | Until all are ready | Downloads from the mirror | From the registry |"
        );
        self.roll_out("all start at once, behind a gate", &module, Self::start);
        println!(
            "The gate's peak memory: {:.1} MB",
            megabytes(gate.process.id(), "VmHWM").unwrap()
        );
    }

    fn share_a_directory(&self) {
        let module = self.release("shared", 5);
        let warm = || {
            let mut command = larder();
            command.args(["warm", "--plain-http", &self.origin.host, &self.url("shared")]);
            command
                .env("LARDER_CACHE_DIR", self.path("shared"))
                .stdout(Stdio::null())
                .spawn()
                .unwrap()
        };
        let started = Instant::now();
        for mut process in [(); SHARING_PROCESSES].map(|()| warm()) {
            assert!(process.wait().unwrap().success());
        }
        let (seconds, downloads) =
            (started.elapsed().as_secs_f64(), self.origin.requests(&download_of(&module)));
        println!(
            "{SHARING_PROCESSES} processes on one directory: {downloads} download(s), in {seconds:.2} s"
        );
    }
}

/// The requests to each server in every second, and the total of downloads from the registry.
struct Load {
    mirror: Vec<usize>,
    origin: Vec<usize>,
    downloads: usize,
}

impl Load {
    fn print(&self, label: &str) {
        let [mirror, origin] = [&self.mirror, &self.origin].map(|rates| {
            let mean = rates.iter().sum::<usize>() as f64 / rates.len() as f64;
            format!("{mean:.1} | {}", rates.iter().max().unwrap())
        });
        println!("| {label} | {mirror} | {origin} | {} |", self.downloads);
    }

    fn mirror_requests_per_five_seconds(&self) -> Vec<usize> {
        self.mirror.chunks(5).map(|rates| rates.iter().sum()).collect()
    }
}

fn download_of(module: &str) -> String {
    format!("\"GET /v2/team/auth/blobs/sha256:{module}")
}

fn blob_path(module: &str) -> String {
    format!("data/docker/registry/v2/repositories/team/auth/_layers/sha256/{module}/link")
}

const PLUGIN: &str = "/v1/plugins/auth";
