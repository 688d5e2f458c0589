//! The system under test: a registry, a sidecar, two Envoys and their traffic.

use std::{collections::HashSet, thread};

use larder_testkit::{
    PASSWORD, age,
    process::Process,
    real::{Envoy, free_port},
    secrets::{mount, pull_keys},
    server::Gate,
    sha256,
    wasm::padded,
};

use super::{disk::Disk, traffic::TrafficChecker, *};
use crate::{
    plugins::{auth, await_state, declare},
    real::envoy::delivery::{await_header, bootstrap},
};

/// The fields are dropped in this order, so the traffic stops before the servers do.
pub(super) struct TestSystem {
    traffic: TrafficChecker,
    envoys: Vec<Envoy>,
    pub(super) sidecar: Option<Sidecar>,
    pub(super) disk: Disk,
    pub(super) home: Home,
    pub(super) registry: Registry,
    pub(super) rng: fastrand::Rng,
    /// Opens when the faults stop.
    pub(super) gate: Gate,
    pub(super) password: String,
    /// The last good release, and whether the tag still points at it.
    latest: (String, bool),
    /// The modules that the traffic keeps downloading.
    downloaded: Vec<String>,
    /// Modules whose files this round has destroyed.
    destroyed: HashSet<String>,
    /// Modules that were warmed and never used again.
    spares: Vec<String>,
    address: String,
    events: Vec<String>,
    serial: u64,
    evicted: usize,
    slowest_recovery: Duration,
}

impl TestSystem {
    pub(super) fn new(seed: u64) -> Self {
        let (home, registry) = Home::with_registry(Auth::Basic);
        let mut system = Self {
            traffic: TrafficChecker::new(),
            envoys: Vec::new(),
            sidecar: None,
            disk: Disk::mount(home.path("disk")),
            home,
            registry,
            rng: fastrand::Rng::with_seed(seed),
            gate: Gate::default(),
            password: PASSWORD.into(),
            latest: Default::default(),
            downloaded: Vec::new(),
            destroyed: HashSet::new(),
            spares: Vec::new(),
            address: format!("127.0.0.1:{}", free_port()),
            events: Vec::new(),
            serial: 0,
            evicted: 0,
            slowest_recovery: Duration::ZERO,
        };
        system.mount_password();
        system.configure("");
        system.release();
        system.restart();
        for delivery in ["", "--files"] {
            let envoy = Envoy::start(&bootstrap(&system.home, delivery));
            await_header(&envoy, &system.latest.0);
            system.traffic.watch_envoy(envoy.address());
            system.envoys.push(envoy);
        }
        // The small module is sent in one piece, and the large one in chunks.
        for (name, size) in [("small", 20_000), ("large", 400_000)] {
            let module = padded(name, size);
            let url = system.registry.push(&format!("{name}:v1"), &module);
            assert_eq!(system.sidecar().lookup(&url, &[])["outcome"], "pulled");
            system.downloaded.push(sha256(&module));
            system.traffic.watch_module(system.address.clone(), &url, module);
        }
        system
    }

    pub(super) fn sidecar(&self) -> &Sidecar {
        self.sidecar.as_ref().unwrap()
    }

    pub(super) fn larder(&self, wrapper: &[String], arguments: &str) -> Command {
        let binary = measured_binary();
        let mut words = wrapper.iter().chain([&binary]);
        let mut command = self.home.command(words.next().unwrap());
        command.args(words).args(arguments.split_whitespace()).args(["-c", "larder.yaml"]);
        command
    }

    pub(super) fn restart(&mut self) {
        self.sidecar = None;
        self.check_files();
        let serve = format!("serve --listen {}", self.address);
        self.sidecar = Some(Sidecar::start(&mut self.larder(&[], &serve)));
    }

    /// `more` has further fields of the plugin.
    pub(super) fn configure(&self, more: &str) {
        let fields = format!("refreshInterval: 100ms, {more}");
        let rest = "envoy: {dir: disk/envoy, xdsListen: 'unix:xds.sock'}\ncacheDir: disk/cache\n\
                    maxCacheSize: 32Mi\ncredentials: {secretsDir: secrets}";
        declare(&self.home, &[auth(&self.registry.oci("auth:latest"), &fields)], rest);
    }

    pub(super) fn mount_password(&self) {
        mount(&self.home.path("secrets/pull"), &pull_keys(&self.registry.host(), &self.password));
    }

    /// Pushes a good release of the plugin.
    pub(super) fn release(&mut self) {
        self.serial += 1;
        let label = format!("release-{}", self.serial);
        self.traffic.expectations().good.insert(label.clone());
        self.registry.push("auth:latest", &release(&label));
        self.latest = (label, true);
    }

    pub(super) fn release_bad(&mut self, module: &[u8]) {
        self.registry.push("auth:latest", module);
        self.latest.1 = false;
    }

    /// Moves a tag that no plugin follows, and returns its URL.
    pub(super) fn push_spare(&mut self) -> String {
        self.serial += 1;
        let module = release(&format!("spare-{}", self.serial));
        self.spares.push(sha256(&module));
        self.registry.push("spare:latest", &module)
    }

    /// Does the usual work for a moment: perhaps a release, and a `warm` that is killed if it is
    /// slow.
    pub(super) fn do_normal_work(&mut self) {
        if self.rng.bool() {
            self.release();
        }
        let warm = format!("warm {}", self.push_spare());
        let _warm = Process::spawn(&mut self.larder(&[], &warm));
        thread::sleep(Duration::from_millis(self.rng.u64(20..250)));
    }

    pub(super) fn in_use(&self) -> Vec<String> {
        let status = self.sidecar().get("/v1/plugins/auth").json();
        let running = status["sha256"].as_str().map(str::to_owned);
        running.into_iter().chain(self.downloaded.clone()).collect()
    }

    /// Call this before destroying a module's file. Returns whether that is its first loss in this
    /// round.
    pub(super) fn expect_loss(&mut self, sha256: &str) -> bool {
        self.traffic.expectations().may_refuse |= !self.downloaded.iter().any(|it| it == sha256);
        self.destroyed.insert(sha256.to_owned())
    }

    /// Another process evicts all that it may.
    pub(super) fn evict(&mut self) {
        let mut in_use = self.in_use();
        in_use.retain(|it| !self.destroyed.contains(it));
        if !self.disk.is_read_only() {
            for spare in self.spares.drain(..).filter(|it| self.disk.module(it).exists()) {
                age(&self.disk.cache(), &spare, 3600);
            }
        }
        self.prune(&in_use);
    }

    fn prune(&mut self, in_use: &[String]) {
        let pruned = CommandOutput::from(self.larder(&[], "prune --all --json").output().unwrap());
        self.evicted += pruned.objects().len();
        for module in in_use {
            assert!(self.disk.module(module).exists(), "{module} is in use, and gone: {pruned:?}");
        }
    }

    pub(super) fn begin_round(&mut self) {
        self.events.clear();
        self.registry.take_requests();
    }

    pub(super) fn record_event(&mut self, event: impl Into<String>) {
        assert!(self.traffic.has_seen_no_failure(), "the traffic saw a promise broken");
        self.events.push(event.into());
    }

    /// Stops all faults, and checks that the sidecar recovers without help.
    pub(super) fn recover(&mut self) {
        self.record_event("the faults stop");
        self.registry.stop_tampering();
        std::mem::take(&mut self.gate).open();
        self.disk.restore();
        self.mount_password();
        if !self.latest.1 {
            self.release();
        }
        let (started, (label, _)) = (Instant::now(), self.latest.clone());
        await_state(self.sidecar(), "auth", "ready", Some(&release(&label)));
        self.envoys.iter().for_each(|envoy| await_header(envoy, &label));
        eventually("every module in use is whole again", || {
            self.in_use().iter().all(|module| self.is_whole(module)).then_some(())
        });
        assert_eq!(self.sidecar().get("/readyz").status, 200);
        self.slowest_recovery = self.slowest_recovery.max(started.elapsed());

        self.check_files();
        if !self.destroyed.is_empty() {
            // `verify` removes the damaged modules that nothing uses.
            self.larder(&[], "verify").output().unwrap();
            self.destroyed.clear();
        }
        self.traffic.expectations().may_refuse = false;
    }

    /// Checks that every module under its final name is complete, as it must be whenever a process
    /// dies.
    pub(super) fn check_files(&self) {
        for path in self.disk.cache_files("modules") {
            let name = path.file_stem().unwrap().to_str().unwrap();
            let is_fine = self.destroyed.contains(name) || self.is_whole(name) || !path.exists();
            assert!(is_fine, "{path:?} holds other bytes");
        }
    }

    fn is_whole(&self, module: &str) -> bool {
        fs::read(self.disk.module(module)).is_ok_and(|bytes| sha256(bytes) == module)
    }

    pub(super) fn report(&self) {
        let counts = self.traffic.expectations().counts.clone();
        counts.iter().for_each(|(what, count)| println!("{count:8} {what}"));
        println!("{:8} modules evicted by another process", self.evicted);
        println!("{:8.1} s for the slowest recovery", self.slowest_recovery.as_secs_f64());
        assert!(self.evicted > 0 && counts["downloads whole"] > 0);
        assert!(counts["requests served by Envoy"] > 0);
    }
}

impl Drop for TestSystem {
    fn drop(&mut self) {
        if thread::panicking() {
            let logs = self.envoys.iter().map(|envoy| &envoy.process);
            for log in logs.chain(self.sidecar.as_ref().map(|it| &it.process)).map(Process::log) {
                let lines: Vec<_> = log.lines().collect();
                println!("...\n{}", lines[lines.len().saturating_sub(25)..].join("\n"));
            }
            println!("the last round: {:#?}", self.events);
        }
    }
}

fn release(label: &str) -> Vec<u8> {
    padded(label, 30_000)
}
