//! Sends traffic throughout the campaign, and checks every response.

use std::{
    collections::{BTreeMap, HashSet},
    sync::{
        Arc, Mutex, MutexGuard,
        atomic::{AtomicBool, Ordering},
    },
    thread::{self, JoinHandle},
};

use larder_testkit::{client, sha256};

use super::*;

/// What the traffic may see at the moment, and the counts of what it has seen.
#[derive(Default)]
pub(super) struct Expectations {
    /// The labels of the releases that may run.
    pub(super) good: HashSet<String>,
    /// The running module's file may be gone, so a plugin that fails closed may refuse requests.
    pub(super) may_refuse: bool,
    pub(super) counts: BTreeMap<&'static str, u64>,
}

pub(super) struct TrafficChecker {
    expectations: Arc<Mutex<Expectations>>,
    is_over: Arc<AtomicBool>,
    threads: Vec<JoinHandle<()>>,
}

impl TrafficChecker {
    pub(super) fn new() -> Self {
        Self { expectations: Arc::default(), is_over: Arc::default(), threads: Vec::new() }
    }

    pub(super) fn expectations(&self) -> MutexGuard<'_, Expectations> {
        self.expectations.lock().expect("the traffic saw a promise broken")
    }

    pub(super) fn has_seen_no_failure(&self) -> bool {
        !self.threads.iter().any(JoinHandle::is_finished)
    }

    pub(super) fn watch_envoy(&mut self, address: String) {
        self.repeat(move |expectations| {
            let could_refuse = expectations.lock().unwrap().may_refuse;
            let response = client::get(&address, "/");
            let expectations = expectations.lock().unwrap();
            if response.status == 200 {
                let label = response.header("x-plugin").expect("a request got past the plugin");
                assert!(expectations.good.contains(label), "Envoy runs {label}");
                return "requests served by Envoy";
            }
            assert!(could_refuse || expectations.may_refuse, "Envoy answered {}", response.status);
            "requests refused by Envoy, after the plugin's file was destroyed"
        });
    }

    /// The sidecar may be dead or fail, but what it does send must be the module.
    pub(super) fn watch_module(&mut self, address: String, url: &str, module: Vec<u8>) {
        let targets =
            [format!("/v1/module?url={url}"), format!("/v1/modules/sha256:{}", sha256(&module))];
        let mut targets = targets.into_iter().cycle();
        self.repeat(move |_| match client::send(&address, "GET", &targets.next().unwrap(), &[]) {
            Ok(response) if response.status == 200 => {
                assert!(module.starts_with(&response.body), "a wrong byte was served");
                if response.body.len() == module.len() {
                    "downloads whole"
                } else {
                    "downloads cut"
                }
            }
            Ok(_) => "downloads refused",
            Err(_) => "downloads with no sidecar",
        });
    }

    fn repeat(
        &mut self,
        mut send: impl FnMut(&Mutex<Expectations>) -> &'static str + Send + 'static,
    ) {
        let (expectations, is_over) = (self.expectations.clone(), self.is_over.clone());
        self.threads.push(thread::spawn(move || {
            while !is_over.load(Ordering::Relaxed) {
                let outcome = send(&expectations);
                *expectations.lock().unwrap().counts.entry(outcome).or_default() += 1;
                thread::sleep(Duration::from_millis(5));
            }
        }));
    }
}

impl Drop for TrafficChecker {
    fn drop(&mut self) {
        self.is_over.store(true, Ordering::Relaxed);
        let failures = self.threads.drain(..).filter_map(|it| it.join().err()).count();
        assert!(failures == 0 || thread::panicking(), "the traffic saw a promise broken");
    }
}
