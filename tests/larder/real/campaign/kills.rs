//! Kills `warm` and the sidecar as they enter a chosen system call, with strace.

use std::{collections::BTreeMap, thread};

use larder_testkit::{client, process::Process};

use super::*;

/// Where to kill: at the nth system call of a kind in one thread, optionally counting only calls on
/// one path below the cache's `v1`.
type Step = (&'static str, u32, Option<&'static str>);

/// In the order of a commit.
const STEPS: [Step; 15] = [
    ("flock", 1, None),
    ("fchmod", 1, None),
    ("fsync", 1, None),
    ("fsync", 2, None),
    ("flock", 1, Some("lock")),
    ("pwrite64", 1, Some("lock")),
    ("pwrite64", 2, None),
    ("/^rename", 1, None),
    ("fsync", 1, Some("modules")),
    ("/^link", 1, None),
    ("/^link", 2, None),
    ("/^rename", 2, None),
    ("fsync", 1, Some("records")),
    ("/^unlink", 3, None),
    // By now a sidecar is saving its state or telling Envoy.
    ("/^rename", 3, None),
];

/// The calls at which each kind of process must have been killed, as [`describe`] names them.
const ESSENTIAL: [&str; 6] = [
    "fsync tmp",
    "rename modules",
    "fsync modules",
    "link aliases",
    "rename records",
    "fsync records",
];

pub(super) struct Kills {
    victims: &'static [&'static str],
    left: Vec<(&'static str, Step)>,
    done: BTreeMap<(&'static str, String), u64>,
    passes: u32,
}

impl Kills {
    pub(super) fn new(includes_sidecar: bool) -> Self {
        let victims: &[_] = if includes_sidecar { &["warm", "serve"] } else { &["warm"] };
        Self { victims, left: Vec::new(), done: BTreeMap::new(), passes: 0 }
    }

    pub(super) fn kill_at_next_step(&mut self, system: &mut TestSystem) {
        if self.left.is_empty() {
            assert!(self.passes < 5 || self.has_covered_essential_steps(), "only {:#?}", self.done);
            self.left = self.victims.iter().flat_map(|it| STEPS.map(|step| (*it, step))).collect();
            system.rng.shuffle(&mut self.left);
            self.passes += 1;
        }
        let (victim, step) = self.left.pop().unwrap();
        system.record_event(format!("kill {victim} at {step:?}"));
        let trace =
            if victim == "warm" { kill_warm(system, step) } else { kill_sidecar(system, step) };
        if let Some(call) = describe(&trace) {
            *self.done.entry((victim, call)).or_default() += 1;
        }
    }

    /// Sometimes kills the sidecar at a random moment, while faults are active.
    pub(super) fn kill_at_random_moment(&mut self, system: &mut TestSystem) {
        if self.victims.contains(&"serve") && system.rng.bool() {
            system.record_event("kill serve");
            system.restart();
            *self.done.entry(("serve", "a random moment, amid faults".into())).or_default() += 1;
        }
    }

    pub(super) fn has_covered_essential_steps(&self) -> bool {
        let has_died =
            |victim| ESSENTIAL.map(|call| self.done.contains_key(&(victim, call.into())));
        self.victims.iter().copied().flat_map(has_died).all(|has| has)
    }

    pub(super) fn count(&self) -> u64 {
        self.done.values().sum()
    }

    pub(super) fn report(&self) {
        for ((victim, call), count) in &self.done {
            println!("{count:8} kills of {victim} at {call}");
        }
        println!("{:8} kills in all", self.count());
    }
}

fn kill_warm(system: &mut TestSystem, step: Step) -> String {
    let warm = format!("warm {}", system.push_spare());
    system.larder(&strace(system, step), &warm).output().unwrap();
    system.check_files();
    // The killed process must leave nothing that blocks the next `warm`.
    let answer =
        CommandOutput::from(system.larder(&[], &format!("{warm} --json")).output().unwrap());
    assert!(fs::exists(text(&answer.exits(0).objects()[0], "path")).unwrap());
    fs::read_to_string(system.home.path("trace")).unwrap()
}

fn kill_sidecar(system: &mut TestSystem, step: Step) -> String {
    let [program, arguments @ ..] = &strace(system, step)[..] else { unreachable!() };
    let id = system.sidecar().process.id().to_string();
    let mut tracer = Process::spawn(Command::new(program).args(arguments).args(["-p", &id]));
    tracer.await_line("attached");
    system.release();
    // The request ends when the sidecar is killed, or with the release if that step never came.
    let _ = client::send(&system.sidecar().address, "POST", "/v1/plugins/auth/refresh", &[]);
    thread::sleep(Duration::from_millis(10));
    system.restart();
    tracer.wait();
    fs::read_to_string(system.home.path("trace")).unwrap()
}

fn strace(system: &TestSystem, (call, nth, path): Step) -> Vec<String> {
    let trace = system.home.path("trace");
    let mut words = format!("strace -f -y -o {} -e trace={call}", trace.display());
    words += &format!(" -e inject={call}:signal=KILL:when={nth}");
    if let Some(path) = path {
        words += &format!(" -P {}/v1/{path}", system.disk.cache().display());
    }
    words.split(' ').map(Into::into).collect()
}

/// The call that never returned, and the directory of the last file that it names.
fn describe(trace: &str) -> Option<String> {
    let call = trace.lines().rfind(|line| line.contains("/disk/"))?;
    let has_returned = call.rsplit_once(" = ").is_some_and(|(_, result)| result != "?");
    if has_returned || !trace.contains("killed by SIGKILL") {
        return None;
    }
    let name = call.split_once('(')?.0.rsplit(' ').next()?;
    let path = call.rsplit_once("/disk/")?.1.replace("v1/", "");
    let place = path.trim_start_matches("cache/").split(['/', '>', '"']).next()?;
    Some(format!("{} {place}", name.trim_end_matches('2').trim_end_matches("at")))
}
