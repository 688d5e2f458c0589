//! The faults that the campaign injects, other than kills. Each lasts until the round ends.

use std::{collections::BTreeMap, thread};

use larder_testkit::{
    damage, files,
    registry::error,
    server::{Delivery, Response},
    wasm::plugin,
};

use super::*;
use crate::plugins::broken;

type Fault = (&'static str, fn(&mut TestSystem));

const FAULTS: [Fault; 21] = [
    ("the disk is full", |system| system.disk.fill(4096 * system.rng.u64(..16))),
    ("the cache is read-only", |system| system.disk.make_read_only()),
    ("a module is damaged", |system| break_module(system, |path| damage(path))),
    ("a module is deleted", |system| break_module(system, |path| drop(fs::remove_file(path)))),
    ("records are damaged", |system| break_records(system, |path| drop(fs::write(path, "{\"ke")))),
    ("records are deleted", |system| break_records(system, |path| drop(fs::remove_file(path)))),
    ("stateDir is deleted", |system| drop(fs::remove_dir_all(system.disk.cache().join("state")))),
    ("Envoy's files and copies are deleted", |system| {
        let paths =
            [files(&system.home.path("disk/envoy")), system.disk.cache_files("copies")].concat();
        paths.iter().for_each(|path| drop(fs::remove_file(path)));
    }),
    ("the registry stalls", |system| {
        let gate = system.gate.clone();
        misbehave(system, move |reply| reply.delivered(Delivery::HeldAfter(100, gate.clone())));
    }),
    ("the registry trickles", |system| {
        misbehave(system, |reply| {
            reply.delivered(Delivery::Paced(2000, Duration::from_millis(25)))
        });
    }),
    ("the registry cuts", |system| {
        let at = system.rng.usize(..20_000);
        misbehave(system, move |reply| reply.delivered(Delivery::CutAfter(at)));
    }),
    ("the registry sends another module", |system| {
        system.registry.tamper("/blobs/", |_, _, _| Response::new(200, plugin("forged")));
    }),
    ("the registry flips a bit", |system| {
        misbehave(system, |mut reply| {
            let middle = reply.body.len() / 2;
            reply.body.get_mut(middle).into_iter().for_each(|byte| *byte ^= 1);
            reply
        });
    }),
    ("the registry denies all knowledge", |system| {
        misbehave(system, |_| error(404, "MANIFEST_UNKNOWN", "unknown"));
    }),
    ("the registry limits the rate", |system| {
        misbehave(system, |_| error(429, "TOOMANYREQUESTS", "slow down").with("retry-after", "1"));
    }),
    ("a release is bad", |system| {
        let truncated = plugin("truncated")[..60].to_vec();
        let module = if system.rng.bool() { broken() } else { truncated };
        system.release_bad(&module);
        thread::sleep(Duration::from_millis(250));
    }),
    ("the password changes before its Secret", |system| {
        system.password = format!("password {}", system.rng.u64(..));
        system.registry.set_password(&system.password);
    }),
    ("the configuration changes", |system| {
        let more = format!("pluginConfig: {{edition: {}}}", system.rng.u32(..));
        system.configure(&more);
        system.sidecar().process.signal("HUP");
    }),
    ("the configuration is broken for a moment", |system| {
        system.configure("failStrategy: [");
        system.sidecar().process.signal("HUP");
        eventually("the error shows", || {
            system.sidecar().get("/v1/status").json()["configError"].as_str().map(drop)
        });
        system.configure("");
    }),
    ("another process evicts", TestSystem::evict),
    ("the clock jumps, and another process evicts", |system| {
        let jump = Duration::from_secs([600, 86_400, 30 * 86_400][system.rng.usize(..3)]);
        let is_forward = system.rng.u8(..3) > 0;
        system.disk.shift_times(|time| if is_forward { time - jump } else { time + jump });
        system.evict();
    }),
];

/// Injects the faults in random order, every one once before any is repeated.
#[derive(Default)]
pub(super) struct FaultSchedule {
    left: Vec<Fault>,
    injected: BTreeMap<&'static str, u64>,
}

impl FaultSchedule {
    pub(super) fn inject_next(&mut self, system: &mut TestSystem) {
        if self.left.is_empty() {
            self.left = FAULTS.into();
            system.rng.shuffle(&mut self.left);
        }
        let (name, inject) = self.left.pop().unwrap();
        *self.injected.entry(name).or_default() += 1;
        system.record_event(name);
        inject(system);
    }

    pub(super) fn has_injected_all(&self) -> bool {
        self.injected.len() == FAULTS.len()
    }

    pub(super) fn report(&self) {
        self.injected.iter().for_each(|(name, count)| println!("{count:8} {name}"));
    }
}

fn misbehave(system: &mut TestSystem, change: impl Fn(Response) -> Response + Send + 'static) {
    let part = ["/blobs/", "/manifests/", "/"][system.rng.usize(..3)];
    system.registry.tamper(part, move |_, _, reply| change(reply));
}

fn break_module(system: &mut TestSystem, break_file: fn(&PathBuf)) {
    let in_use = system.in_use();
    let module = system.rng.choice(in_use).unwrap();
    system.record_event(&module);
    // The sidecar may just be deleting a module that was damaged earlier in this round.
    let is_first_loss = system.expect_loss(&module);
    let path = system.disk.module(&module);
    if is_first_loss && path.exists() && !system.disk.is_read_only() {
        break_file(&path);
    }
}

fn break_records(system: &mut TestSystem, break_file: fn(&PathBuf)) {
    let paths = ["records", "aliases"].map(|dir| system.disk.cache_files(dir)).concat();
    paths.iter().filter(|_| system.rng.bool()).for_each(break_file);
}
