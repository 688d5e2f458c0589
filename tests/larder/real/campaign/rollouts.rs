//! Injects faults while a release is a canary or is being watched, while its key is rotated, and while
//! a client pulls from the gate.

use std::{
    collections::BTreeMap,
    sync::{
        Mutex,
        atomic::{AtomicBool, Ordering},
    },
    thread,
};

use larder_testkit::{
    USER, basic, client,
    real::{Envoy, free_port},
    registry::error,
    secrets::mount,
    sha256,
    wasm::{Fault as Mistake, guard},
};

use super::{disk::Disk, *};
use crate::{
    gate::pull,
    plugins::{auth, await_status, declare, post},
};

type Fault = (&'static str, fn(&mut System));

const FAULTS: [Fault; 6] = [
    ("the sidecar is killed", System::restart),
    ("the disk is full", |system| system.disk.fill(4096 * system.random.u64(..4))),
    ("the cache is read-only", |system| system.disk.make_read_only()),
    ("the registry is down", |system| {
        system.registry.tamper("/", |_, _, _| error(503, "UNAVAILABLE", "down"));
    }),
    ("the plugin's key is rotated", System::rotate_key),
    ("the gate's login is rotated", System::rotate_login),
];

const MISTAKES: [Mistake; 3] = [Mistake::TrapsOnRequest, Mistake::LocksUsersOut, Mistake::None];

#[test]
#[ignore = "needs Envoy and unshare: run scripts/test"]
fn a_bad_release_goes_and_a_good_one_stays_whatever_fails_during_its_rollout() {
    if !disk::is_in_own_namespace() {
        return disk::rerun_in_own_namespace();
    }
    let mut system = System::start(setting("CAMPAIGN_SEED").unwrap_or(1));
    let print = "envoy-config -c larder.yaml --bootstrap";
    let bootstrap = system.home.run(print).exits(0).stdout;
    let prompt_close = "delayed_close_timeout: 0s\n                stat_prefix: main";
    let envoy = Envoy::start_with_workers(
        "envoy",
        &bootstrap.replace("stat_prefix: main", prompt_close),
        2,
    );
    await_status(system.sidecar(), "auth", |status| status["proxies"][0]["reports"] == true);
    system.await_settled(&envoy);

    let (is_over, counts) = (AtomicBool::new(false), Mutex::new(BTreeMap::<_, u64>::new()));
    let count = |what: &'static str| *counts.lock().unwrap().entry(what).or_default() += 1;
    let (address, gate, clients) = (envoy.address(), system.gate.clone(), system.clients.clone());
    let repeat = |send: &dyn Fn() -> &'static str| {
        while !is_over.load(Ordering::Relaxed) {
            count(send());
            thread::sleep(Duration::from_millis(4));
        }
    };
    thread::scope(|scope| {
        // The clients also have to stop if a round fails.
        let _stop = SetOnDrop(&is_over);
        scope.spawn(|| repeat(&|| send_request(&address)));
        scope.spawn(|| repeat(&|| pull_from_gate(&gate, &clients)));
        let mut faults = Vec::new();
        for round in 0..setting("CAMPAIGN_ROUNDS").unwrap_or(4) as usize {
            if faults.is_empty() {
                faults = FAULTS.into();
                system.random.shuffle(&mut faults);
            }
            let faults = faults.split_off(faults.len() - 3);
            faults.iter().for_each(|(name, _)| count(name));
            system.roll_out(&envoy, MISTAKES[round % MISTAKES.len()], &faults);
            count("rollouts");
        }
    });
    let counts = counts.into_inner().unwrap();
    counts.iter().for_each(|(what, count)| println!("{count:8} {what}"));
    assert!(counts.contains_key("requests served") && counts.contains_key("pulls served"));
}

struct SetOnDrop<'a>(&'a AtomicBool);

impl Drop for SetOnDrop<'_> {
    fn drop(&mut self) {
        self.0.store(true, Ordering::Relaxed);
    }
}

/// Every request meets the mistake of a bad release.
fn send_request(envoy: &str) -> &'static str {
    let response = client::send(envoy, "GET", "/", &REQUEST).unwrap();
    match response.status {
        200 if response.header("x-auth").is_some() => "requests served",
        403 | 503 => "requests that a bad release harmed",
        status => panic!("a request got {status}, or got past the plugin"),
    }
}

fn pull_from_gate(gate: &str, clients: &Mutex<Clients>) -> &'static str {
    let login = basic(&clients.lock().unwrap().password);
    let Ok(response) =
        client::send(gate, "GET", "/modules/auth.wasm", &[("authorization", &login)])
    else {
        return "pulls that met no gate";
    };
    match response.status {
        200 => {}
        401 => return "pulls with a login that the gate had not read yet",
        503 if response.text().contains("its own login") => {
            return "pulls that met a gate which was starting";
        }
        _ => panic!("{} {}", response.status, response.text()),
    }
    let is_good = |module: &Vec<u8>| module.starts_with(&response.body);
    assert!(clients.lock().unwrap().good.iter().any(is_good), "the gate served a bad release");
    "pulls served"
}

/// What the gate's clients know.
#[derive(Default)]
struct Clients {
    password: String,
    good: Vec<Vec<u8>>,
}

struct System {
    sidecar: Option<Sidecar>,
    disk: Disk,
    home: Home,
    registry: Registry,
    random: fastrand::Rng,
    gate: String,
    clients: std::sync::Arc<Mutex<Clients>>,
    key: String,
    releases: u32,
    /// The label of the newest good release.
    good: String,
}

impl System {
    fn start(seed: u64) -> Self {
        let (home, registry) = Home::with_registry(Auth::None);
        let mut system = Self {
            sidecar: None,
            disk: Disk::mount(home.path("disk")),
            home,
            registry,
            random: fastrand::Rng::with_seed(seed),
            gate: format!("127.0.0.1:{}", free_port()),
            clients: Default::default(),
            key: String::new(),
            releases: 0,
            good: String::new(),
        };
        system.push(Mistake::None);
        system.rotate_key();
        system.rotate_login();
        system.configure("1h");
        system.restart();
        system
    }

    fn configure(&self, canary_time: &str) {
        let fields = format!(
            "refreshInterval: 1s, pluginConfigFrom: [{{secret: key, key: key}}], \
             rollout: {{steps: [{{percent: 50, for: {canary_time}}}]}}"
        );
        let rest = format!(
            "envoy: {{xdsListen: 'unix:xds.sock'}}\ncacheDir: disk/cache\n\
             credentials: {{secretsDir: secrets}}\ngate: {{listen: '{}', loginSecret: login}}",
            self.gate
        );
        declare(&self.home, &[auth(&self.registry.oci("auth:latest"), &fields)], &rest);
    }

    fn sidecar(&self) -> &Sidecar {
        self.sidecar.as_ref().unwrap()
    }

    fn restart(&mut self) {
        self.sidecar = None;
        let mut command = self.home.command(&measured_binary());
        self.sidecar = Some(Sidecar::start(command.args(["serve", "-c", "larder.yaml"])));
    }

    fn rotate_key(&mut self) {
        self.key = format!("k{:07}", self.random.u32(..10_000_000));
        mount(&self.home.path("secrets/key"), &[("key", self.key.clone())]);
    }

    fn rotate_login(&mut self) {
        let password = format!("password {}", self.random.u64(..));
        let previous =
            std::mem::replace(&mut self.clients.lock().unwrap().password, password.clone());
        let keys =
            [("username", USER.into()), ("password", password), ("previousPassword", previous)];
        mount(&self.home.path("secrets/login"), &keys);
    }

    /// Returns the release's digest.
    fn push(&mut self, mistake: Mistake) -> String {
        self.releases += 1;
        let module = guard("auth", &self.releases.to_string(), mistake);
        if mistake == Mistake::None {
            self.good = self.releases.to_string();
            self.clients.lock().unwrap().good.push(module.clone());
        }
        self.registry.push("auth:latest", &module);
        sha256(module)
    }

    fn roll_out(&mut self, envoy: &Envoy, mistake: Mistake, faults: &[Fault]) {
        println!("{mistake:?}, while {:?}", faults.iter().map(|it| it.0).collect::<Vec<_>>());
        let digest = self.push(mistake);
        let status = post(self.sidecar(), "refresh");
        assert!(status["sha256"] == digest || text(&status, "error").contains(&digest), "{status}");
        for (_, inject) in faults {
            inject(self);
            thread::sleep(Duration::from_millis(self.random.u64(..150)));
        }
        let is_rolled_back =
            |status: &Value| status["sha256"] != digest && status["sha256"].is_string();
        if mistake == Mistake::None {
            // A canary ends by an edit here, so that a bad one cannot outlast a slow machine.
            self.configure("1s");
        } else {
            // A rollback must not wait for the disk or the registry.
            await_status(self.sidecar(), "auth", is_rolled_back);
            self.await_answers(envoy, "x-auth", &self.good);
        }
        self.registry.stop_tampering();
        self.disk.restore();
        self.await_settled(envoy);
        self.configure("1h");
        self.restart();
        self.await_settled(envoy);
    }

    /// Waits until Envoy and the gate have the newest good release, with the newest key and login.
    fn await_settled(&self, envoy: &Envoy) {
        let module = guard("auth", &self.good, Mistake::None);
        await_status(self.sidecar(), "auth", |status| {
            let is_checked =
                status["lastCheck"].is_string() && status["rollout"]["canary"].is_null();
            is_checked
                && status["sha256"] == sha256(&module)
                && status["accepted"] == sha256(&module)
        });
        self.await_answers(envoy, "x-auth", &self.good);
        self.await_answers(envoy, "x-key", &self.key);
        let login = basic(&self.clients.lock().unwrap().password);
        eventually("the gate has the good release", || {
            pull(&self.gate, "auth", "current", &[("authorization", &login)])
                .ok()
                .filter(|it| *it == module)
        });
    }

    #[track_caller]
    fn await_answers(&self, envoy: &Envoy, header: &str, value: &str) {
        let has_value = |_| {
            client::send(&envoy.address(), "GET", "/", &REQUEST)
                .is_ok_and(|it| it.header(header) == Some(value))
        };
        eventually(&format!("Envoy answers with {header}: {value}"), || {
            (0..40).all(has_value).then_some(())
        });
    }
}

impl Drop for System {
    fn drop(&mut self) {
        if let Some(sidecar) = self.sidecar.as_ref().filter(|_| thread::panicking()) {
            println!("{}", sidecar.process.log());
        }
    }
}

const REQUEST: [(&str, &str); 2] = [("authorization", "user"), ("x-break-auth", "1")];
