//! What can go wrong, other than a kill. Each fault lasts until the round ends.

use std::{collections::BTreeMap, thread};

use larder_testkit::{
    damage, files,
    registry::error,
    server::{Delivery, Response},
    wasm::plugin,
};

use super::*;
use crate::plugins::broken;

type Fault = (&'static str, fn(&mut World));

const FAULTS: [Fault; 21] = [
    ("the disk is full", |world| world.disk.fill(4096 * world.rng.u64(..16))),
    ("the cache is read-only", |world| world.disk.freeze()),
    ("a module is damaged", |world| harm_module(world, |path| damage(path))),
    ("a module is deleted", |world| harm_module(world, |path| drop(fs::remove_file(path)))),
    ("records are damaged", |world| harm_records(world, |path| drop(fs::write(path, "{\"ke")))),
    ("records are deleted", |world| harm_records(world, |path| drop(fs::remove_file(path)))),
    ("stateDir is deleted", |world| drop(fs::remove_dir_all(world.disk.cache().join("state")))),
    ("Envoy's files and copies are deleted", |world| {
        let paths = [files(&world.home.path("disk/envoy")), world.disk.shelf("copies")].concat();
        paths.iter().for_each(|path| drop(fs::remove_file(path)));
    }),
    ("the registry stalls", |world| {
        let gate = world.gate.clone();
        misbehave(world, move |reply| reply.delivered(Delivery::HeldAfter(100, gate.clone())));
    }),
    ("the registry trickles", |world| {
        misbehave(world, |reply| reply.delivered(Delivery::Paced(2000, Duration::from_millis(25))));
    }),
    ("the registry cuts", |world| {
        let at = world.rng.usize(..20_000);
        misbehave(world, move |reply| reply.delivered(Delivery::CutAfter(at)));
    }),
    ("the registry sends another module", |world| {
        world.registry.tamper("/blobs/", |_, _, _| Response::new(200, plugin("forged")));
    }),
    ("the registry flips a bit", |world| {
        misbehave(world, |mut reply| {
            let middle = reply.body.len() / 2;
            reply.body.get_mut(middle).into_iter().for_each(|byte| *byte ^= 1);
            reply
        });
    }),
    ("the registry denies all knowledge", |world| {
        misbehave(world, |_| error(404, "MANIFEST_UNKNOWN", "unknown"));
    }),
    ("the registry limits the rate", |world| {
        misbehave(world, |_| error(429, "TOOMANYREQUESTS", "slow down").with("retry-after", "1"));
    }),
    ("a release is bad", |world| {
        let truncated = plugin("truncated")[..60].to_vec();
        let module = if world.rng.bool() { broken() } else { truncated };
        world.release_bad(&module);
        thread::sleep(Duration::from_millis(250));
    }),
    ("the password changes before its Secret", |world| {
        world.password = format!("password {}", world.rng.u64(..));
        world.registry.set_password(&world.password);
    }),
    ("the configuration changes", |world| {
        let more = format!("pluginConfig: {{edition: {}}}", world.rng.u32(..));
        world.configure(&more);
        world.sidecar().process.signal("HUP");
    }),
    ("the configuration is broken for a moment", |world| {
        world.configure("failStrategy: [");
        world.sidecar().process.signal("HUP");
        eventually("the error shows", || {
            world.sidecar().get("/v1/status").json()["configError"].as_str().map(drop)
        });
        world.configure("");
    }),
    ("another process evicts", World::evict),
    ("the clock jumps, and another process evicts", |world| {
        let jump = Duration::from_secs([600, 86_400, 30 * 86_400][world.rng.usize(..3)]);
        let is_forward = world.rng.u8(..3) > 0;
        world.disk.shift_times(|time| if is_forward { time - jump } else { time + jump });
        world.evict();
    }),
];

/// Deals every fault once before any comes again.
#[derive(Default)]
pub(super) struct Deck {
    left: Vec<Fault>,
    dealt: BTreeMap<&'static str, u64>,
}

impl Deck {
    pub(super) fn deal(&mut self, world: &mut World) {
        if self.left.is_empty() {
            self.left = FAULTS.into();
            world.rng.shuffle(&mut self.left);
        }
        let (name, inflict) = self.left.pop().unwrap();
        *self.dealt.entry(name).or_default() += 1;
        world.tell(name);
        inflict(world);
    }

    pub(super) fn has_been_through(&self) -> bool {
        self.dealt.len() == FAULTS.len()
    }

    pub(super) fn report(&self) {
        self.dealt.iter().for_each(|(name, count)| println!("{count:8} {name}"));
    }
}

fn misbehave(world: &mut World, change: impl Fn(Response) -> Response + Send + 'static) {
    let part = ["/blobs/", "/manifests/", "/"][world.rng.usize(..3)];
    world.registry.tamper(part, move |_, _, reply| change(reply));
}

fn harm_module(world: &mut World, harm: fn(&PathBuf)) {
    let in_use = world.in_use();
    let module = world.rng.choice(in_use).unwrap();
    world.tell(&module);
    // What was harmed before, the sidecar may be dropping just now.
    let is_first_harm = world.expect_loss(&module);
    let path = world.disk.module(&module);
    if is_first_harm && path.exists() && !world.disk.is_frozen() {
        harm(&path);
    }
}

fn harm_records(world: &mut World, harm: fn(&PathBuf)) {
    let paths = ["records", "aliases"].map(|shelf| world.disk.shelf(shelf)).concat();
    paths.iter().filter(|_| world.rng.bool()).for_each(harm);
}
