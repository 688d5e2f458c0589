//! A registry, a sidecar, two Envoys and their traffic, and what must hold among them.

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

use super::{disk::Disk, witness::Witness, *};
use crate::{
    plugins::{auth, await_state, declare},
    real::delivery::{await_header, bootstrap},
};

/// The fields end in this order.
pub(super) struct World {
    witness: Witness,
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
    harmed: HashSet<String>,
    /// Modules that were warmed and never used again.
    spares: Vec<String>,
    address: String,
    story: Vec<String>,
    serial: u64,
    evicted: usize,
    slowest_recovery: Duration,
}

impl World {
    pub(super) fn new(seed: u64) -> Self {
        let (home, registry) = Home::with_registry(Auth::Basic);
        let mut world = Self {
            witness: Witness::new(),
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
            harmed: HashSet::new(),
            spares: Vec::new(),
            address: format!("127.0.0.1:{}", free_port()),
            story: Vec::new(),
            serial: 0,
            evicted: 0,
            slowest_recovery: Duration::ZERO,
        };
        world.mount_password();
        world.configure("");
        world.release();
        world.restart();
        for delivery in ["", "--files"] {
            let envoy = Envoy::start(&bootstrap(&world.home, delivery));
            await_header(&envoy, &world.latest.0);
            world.witness.watch_envoy(envoy.address());
            world.envoys.push(envoy);
        }
        // One is served from memory, and one in chunks.
        for (name, size) in [("small", 20_000), ("large", 400_000)] {
            let module = padded(name, size);
            let url = world.registry.push(&format!("{name}:v1"), &module);
            assert_eq!(world.sidecar().lookup(&url, &[])["outcome"], "pulled");
            world.downloaded.push(sha256(&module));
            world.witness.watch_module(world.address.clone(), &url, module);
        }
        world
    }

    pub(super) fn sidecar(&self) -> &Sidecar {
        self.sidecar.as_ref().unwrap()
    }

    pub(super) fn larder(&self, wrapper: &[String], arguments: &str) -> Command {
        let binary = env::var("MEASURED_BINARY").unwrap_or(env!("CARGO_BIN_EXE_larder").into());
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
        self.witness.facts().good.insert(label.clone());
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

    pub(super) fn go_about_business(&mut self) {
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

    /// Call it before the harm is done. Returns whether it is the round's first to this module.
    pub(super) fn expect_loss(&mut self, sha256: &str) -> bool {
        self.witness.facts().may_refuse |= !self.downloaded.iter().any(|it| it == sha256);
        self.harmed.insert(sha256.to_owned())
    }

    /// Another process evicts all that it may.
    pub(super) fn evict(&mut self) {
        let mut in_use = self.in_use();
        in_use.retain(|it| !self.harmed.contains(it));
        if !self.disk.is_frozen() {
            for spare in self.spares.drain(..).filter(|it| self.disk.module(it).exists()) {
                age(&self.disk.cache(), &spare, 3600);
            }
        }
        self.prune(&in_use);
    }

    fn prune(&mut self, in_use: &[String]) {
        let pruned = Ran::from(self.larder(&[], "prune --all --json").output().unwrap());
        self.evicted += pruned.objects().len();
        for module in in_use {
            assert!(self.disk.module(module).exists(), "{module} is in use, and gone: {pruned:?}");
        }
    }

    pub(super) fn begin_round(&mut self) {
        self.story.clear();
        self.registry.take_requests();
    }

    pub(super) fn tell(&mut self, event: impl Into<String>) {
        assert!(self.witness.has_no_objection(), "the traffic saw a promise broken");
        self.story.push(event.into());
    }

    /// Stops all faults. Nobody prods the sidecar, and everything must come right.
    pub(super) fn recover(&mut self) {
        self.tell("the faults stop");
        self.registry.behave();
        std::mem::take(&mut self.gate).open();
        self.disk.mend();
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
        if !self.harmed.is_empty() {
            // It drops what was damaged and is in nobody's use.
            self.larder(&[], "verify").output().unwrap();
            self.harmed.clear();
        }
        self.witness.facts().may_refuse = false;
    }

    /// Whenever a process dies, a module under its final name is whole.
    pub(super) fn check_files(&self) {
        for path in self.disk.shelf("modules") {
            let name = path.file_stem().unwrap().to_str().unwrap();
            let is_fine = self.harmed.contains(name) || self.is_whole(name) || !path.exists();
            assert!(is_fine, "{path:?} holds other bytes");
        }
    }

    fn is_whole(&self, module: &str) -> bool {
        fs::read(self.disk.module(module)).is_ok_and(|bytes| sha256(bytes) == module)
    }

    pub(super) fn report(&self) {
        let counts = self.witness.facts().counts.clone();
        counts.iter().for_each(|(what, count)| println!("{count:8} {what}"));
        println!("{:8} modules evicted by another process", self.evicted);
        println!("{:8.1} s for the slowest recovery", self.slowest_recovery.as_secs_f64());
        assert!(self.evicted > 0 && counts["downloads whole"] > 0);
        assert!(counts["requests served by Envoy"] > 0);
    }
}

impl Drop for World {
    fn drop(&mut self) {
        if thread::panicking() {
            let logs = self.envoys.iter().map(|envoy| &envoy.process);
            for log in logs.chain(self.sidecar.as_ref().map(|it| &it.process)).map(Process::log) {
                let lines: Vec<_> = log.lines().collect();
                println!("...\n{}", lines[lines.len().saturating_sub(25)..].join("\n"));
            }
            println!("the last round: {:#?}", self.story);
        }
    }
}

fn release(label: &str) -> Vec<u8> {
    padded(label, 30_000)
}
