mod holding_back;
mod random_events;
mod rolling_back;
mod rollouts;
mod scheduling;
mod values;
mod withdrawals;

use std::time::Duration;

use larder_fetcher::{Code, Policy, Request};
use larder_preflight::Verdict;

use super::*;
use crate::model::{Loaded, ModuleSpec, Node, Settings, SignatureStatus, TrialMode, VersionRef};

/// A machine with a clock that only tests move. Modules are named by words.
struct Fixture {
    machine: Machine,
    now: Instant,
    spec: Option<Arc<PluginSpec>>,
    denied: Arc<[DigestPrefix]>,
}

fn declare(tag: &str, fallback: bool) -> Option<Arc<PluginSpec>> {
    let module_spec = |tag: &str| ModuleSpec {
        request: Request::new(format!("registry.example/auth:{tag}").parse().unwrap()),
        settings: Settings::default().into(),
        plane: None,
    };
    Some(Arc::new(PluginSpec {
        name: "auth".into(),
        wanted: module_spec(tag),
        fallback: fallback.then(|| module_spec("fallback")),
        refresh_interval: Duration::from_secs(300),
        first_attempt_timeout: PluginSpec::FIRST_ATTEMPT_TIMEOUT,
        trial: TrialMode::Enforce,
        tests: Default::default(),
        keep_versions: 2,
        scope: Default::default(),
        rollout: Default::default(),
    }))
}

fn version(word: &str) -> Version {
    Version {
        url: word.into(),
        module: Digest::of(word),
        manifest: Some(Digest::of(format!("manifest of {word}"))),
        index: None,
        size: 0,
        path: Some(word.into()),
        settings: Settings::default().into(),
        verdict: Some(Verdict::Pass),
        trial_reason: None,
        record: Default::default(),
        is_fallback: false,
        signatures: SignatureStatus::default(),
    }
}

fn passed(word: &str) -> Result<Candidate, Failure> {
    candidate(version(word))
}

fn candidate(version: Version) -> Result<Candidate, Failure> {
    Ok(Candidate {
        version,
        source_error: None,
        signature_warning: None,
        trial_problem: None,
        current_verdict: None,
    })
}

/// The module `word` with other settings. A summary shows it as `word+`.
fn reconfigured(word: &str) -> Version {
    let settings = Settings { configuration: "other".into(), ..Settings::default() }.into();
    Version { url: format!("{word}+"), settings, ..version(word) }
}

/// `None` is a trial that could not be run.
fn tried(word: &str, verdict: Option<Verdict>) -> Result<Candidate, Failure> {
    let trial_problem = Some(match verdict {
        Some(Verdict::Fail) => TrialProblem::Failed("why".into()),
        Some(_) => TrialProblem::Inconclusive("why".into()),
        None => TrialProblem::NotRun("why".into()),
    });
    candidate(Version { verdict, ..version(word) })
        .map(|passed| Candidate { trial_problem, ..passed })
}

fn lost(word: &str) -> Event {
    Event::Unavailable(Digest::of(word), Failure::new(Code::NotCached, "lost".into()))
}

fn envoy(minor: u32) -> Arc<Node> {
    Arc::new(Node { id: "node".into(), version: Some([1, minor, 0]) })
}

fn proxy(minor: u32, loaded: Loaded) -> Proxy {
    Proxy { node: envoy(minor), loaded, takes_routing: true, sends_reports: true }
}

fn failure(code: Code) -> Result<Candidate, Failure> {
    Err(Failure::new(code, code.to_string()))
}

impl Fixture {
    fn new(tag: &str, fallback: bool) -> Self {
        let (now, spec) = (Instant::now(), declare(tag, fallback));
        let random = fastrand::Rng::with_seed(5);
        let machine = Machine::new(SavedState::default(), spec.clone(), Arc::new([]), now, random);
        Self { machine, now, spec, denied: Arc::new([]) }
    }

    /// A plugin that follows the tag `latest`, and has published each of these modules in turn.
    fn after(words: &[&str], fallback: bool) -> Self {
        let mut fixture = Self::new("latest", fallback);
        for word in words {
            fixture.attempt(Role::Wanted, passed(word));
        }
        fixture
    }

    /// Like `after`, with the default of `keepVersions`.
    fn with_history(words: &[&str]) -> Self {
        let mut fixture = Self::new("latest", false);
        fixture.edit(|spec| spec.keep_versions = PluginSpec::KEEP_VERSIONS);
        words.iter().for_each(|word| _ = fixture.attempt(Role::Wanted, passed(word)));
        fixture
    }

    fn edit(&mut self, change: impl FnOnce(&mut PluginSpec)) {
        let mut spec = PluginSpec::clone(self.spec.as_ref().unwrap());
        change(&mut spec);
        self.redeclare(Some(Arc::new(spec)));
    }

    /// Returns whether there was a version to go to.
    fn roll_back(&mut self, to: Option<&str>) -> bool {
        let target = self.machine.rollback_target(to.map(|word| Digest::of(word).into()));
        let id = target.ok().filter(|target| target.path.is_some()).map(Version::id);
        id.map(|id| self.send(Event::Rollback(id))).is_some()
    }

    fn restart(&mut self) {
        let json = serde_json::to_string(self.machine.saved_state()).unwrap();
        let mut saved_state: SavedState = serde_json::from_str(&json).unwrap();
        saved_state.versions.iter_mut().for_each(|version| version.path = Some("cached".into()));
        let (spec, denied) = (self.spec.clone(), self.denied.clone());
        self.machine =
            Machine::new(saved_state, spec, denied, self.now, fastrand::Rng::with_seed(6));
    }

    fn send(&mut self, event: Event) {
        self.machine.handle(event, self.now);
    }

    fn redeclare(&mut self, spec: Option<Arc<PluginSpec>>) {
        self.spec = spec;
        self.send(Event::Configured(self.spec.clone(), self.denied.clone()));
    }

    fn deny(&mut self, words: &[&str]) {
        self.denied = words.iter().map(|word| Digest::of(word).into()).collect();
        self.redeclare(self.spec.clone());
    }

    fn wait(&mut self, seconds: u64) {
        self.now += Duration::from_secs(seconds);
        self.send(Event::Tick);
    }

    /// Advances the clock to the next attempt. Returns the seconds that took, and the pull policy.
    #[track_caller]
    fn begin(&mut self, role: Role) -> (f64, Policy) {
        let since = self.now;
        loop {
            if let Some(attempt) = self.machine.begin_due_attempt(self.now) {
                assert_eq!(attempt.role, role);
                return ((self.now - since).as_secs_f64(), attempt.module_spec.policy());
            }
            self.now = self.machine.next_wake().expect("nothing is planned");
            self.send(Event::Tick);
        }
    }

    #[track_caller]
    fn attempt(&mut self, role: Role, result: Result<Candidate, Failure>) -> (f64, Policy) {
        let began = self.begin(role);
        self.send(Event::Finished(role, Box::new(result)));
        began
    }

    fn ack(&mut self, word: &str) {
        self.send(Event::Acked(Some(VersionRef {
            id: version(word).id(),
            module: Digest::of(word),
        })));
    }

    fn nack(&mut self, word: &str) {
        self.send(Event::Nacked(version(word).id(), envoy(36), "no".into()));
    }

    /// The state, and then the versions that can be published.
    fn summary(&self) -> String {
        let versions = self.machine.saved_state().versions.iter().filter(|it| it.is_publishable());
        let words = versions.map(|version| format!(" {}", version.url));
        self.machine.state().to_string() + &words.collect::<String>()
    }
}
