//! A registry, a sidecar, an Envoy and an upstream, which begin with the baseline.

use std::path::Path;

use larder_testkit::{client, items, real::Envoy, server::Server, sha256};
use serde_json::json;

use super::{traffic::Traffic, *};

pub(super) struct Site {
    envoy: Envoy,
    sidecar: Sidecar,
    registry: Registry,
    bootstrap: String,
    settings: Settings,
    baseline: String,
    _upstream: Server,
    _home: Home,
}

impl Site {
    pub(super) fn start(settings: Settings, baseline: &Path) -> Self {
        let (home, registry) = Home::with_registry(Auth::None);
        let baseline = fs::read(baseline).unwrap();
        let mut plugin = json!({
            "name": "guard",
            "url": registry.push("guard:latest", &baseline),
            "pluginConfig": requests::config(),
        });
        if settings >= Settings::Tests {
            plugin["tests"] = yaml(&read("testkit/releases/tests.yaml"));
        }
        if settings == Settings::TestsAndCanary {
            plugin["rollout"] = json!({"steps": [{"percent": 20, "for": CANARY_TIME}]});
        }
        let config = json!({"envoy": {"xdsListen": "unix:xds.sock"}, "plugins": [plugin]});
        home.write("larder.yaml", config.to_string());

        let upstream = Server::start(requests::upstream);
        let print =
            format!("envoy-config -c larder.yaml --bootstrap --upstream {}", upstream.host());
        let bootstrap = home.run(&print).exits(0).stdout;
        let sidecar =
            Sidecar::start(home.command(&measured_binary()).args(["serve", "-c", "larder.yaml"]));
        let baseline = sha256(baseline);
        assert_eq!(await_verdict(&sidecar, &baseline), "published");
        let envoy = Envoy::start_with_workers("envoy", &bootstrap, WORKERS);
        eventually("Envoy reports", || {
            (status(&sidecar)["proxies"][0]["reports"] == true).then_some(())
        });
        Self {
            envoy,
            sidecar,
            registry,
            bootstrap,
            settings,
            baseline,
            _upstream: upstream,
            _home: home,
        }
    }

    /// Pushes a release under traffic, and waits until its fate is clear.
    pub(super) fn try_release(&mut self, module: &[u8]) -> Outcome {
        let (digest, traffic) = (sha256(module), Traffic::start(self.envoy.address()));
        self.registry.push("guard:latest", module);
        client::send(&self.sidecar.address, "POST", "/v1/plugins/guard/refresh", &[]).unwrap();
        let was_published = !["refused", "held"].contains(&&*await_verdict(&self.sidecar, &digest));
        let fate = if was_published { self.watch(&digest, &traffic) } else { Fate::Stopped };
        let (requests, harmed) = traffic.stop();
        let reason = status(&self.sidecar)["error"]
            .as_str()
            .and_then(|it| it.lines().next())
            .unwrap_or_default()
            .into();
        Outcome { fate, requests, harmed, reason }
    }

    /// A release has stayed once it has had all requests for a while. One that hangs gets longer, since
    /// a hang takes longer to show.
    fn watch(&mut self, digest: &str, traffic: &Traffic) -> Fate {
        let (mut goal, deadline) = (None, Instant::now() + Duration::from_secs(180));
        loop {
            assert!(Instant::now() < deadline, "{:?}: {}", self.settings, status(&self.sidecar));
            thread::sleep(Duration::from_millis(50));
            if self.envoy.process.has_ended() {
                // The watchdog has ended it, and a supervisor would start another.
                self.envoy = Envoy::start_with_workers("envoy", &self.bootstrap, WORKERS);
                traffic.redirect(self.envoy.address());
                goal = None;
            }
            let status = status(&self.sidecar);
            if status["sha256"] == self.baseline && status["accepted"] == self.baseline {
                traffic.await_release("baseline");
                return Fate::RolledBack;
            }
            let is_running = status["sha256"] == digest && status["accepted"] == digest;
            if is_running && status["rollout"]["canary"].is_null() {
                let (since, goal) =
                    *goal.get_or_insert((Instant::now(), traffic.answered() + WATCHED_REQUESTS));
                let is_done = traffic.answered() >= goal && !traffic.is_any_request_stuck();
                if is_done || since.elapsed() > LONGEST_WATCH {
                    return Fate::Stayed;
                }
            }
        }
    }
}

/// Returns the release's state in the history. A trial has a low priority, and so may wait for minutes.
fn await_verdict(sidecar: &Sidecar, digest: &str) -> String {
    let deadline = Instant::now() + Duration::from_secs(600);
    loop {
        let history = sidecar.get("/v1/plugins/guard/history").json();
        if let Some(release) = items(&history).iter().find(|it| it["sha256"] == digest) {
            return text(release, "state").into();
        }
        assert!(Instant::now() < deadline, "{}", status(sidecar));
        thread::sleep(Duration::from_millis(50));
    }
}

fn status(sidecar: &Sidecar) -> Value {
    sidecar.get("/v1/plugins/guard").json()
}

const WORKERS: u8 = 2;
const CANARY_TIME: &str = "8s";
const WATCHED_REQUESTS: usize = 800;
const LONGEST_WATCH: Duration = Duration::from_secs(50);
