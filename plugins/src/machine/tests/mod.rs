mod holding_back;
mod rolling_back;
mod rollouts;
mod values;

use larder_fetcher::Request;

use super::*;
use crate::model::{Loaded, ModuleSpec, Node, Settings, SignatureStatus, VersionRef};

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

#[test]
fn failures_back_off_from_one_second_to_thirty_for_ever() {
    let mut fixture = Fixture::new("v1", false);
    assert_eq!(fixture.summary(), "pending");
    assert_eq!(fixture.attempt(Role::Wanted, failure(Code::Unavailable)).0, 0.0);
    for most in [1.0, 2.0, 4.0, 8.0, 16.0].into_iter().chain([30.0; 100]) {
        let (delay, _) = fixture.attempt(Role::Wanted, failure(Code::Unavailable));
        assert!((f64::max(1.0, 0.8 * most)..=most).contains(&delay), "{delay} for {most}");
        assert_eq!(fixture.summary(), "failed");
    }
    fixture.send(Event::ConditionsChanged);
    assert_eq!(fixture.attempt(Role::Wanted, passed("one")), (0.0, Policy::IfNotPresent));
    fixture.send(Event::ConditionsChanged);
    assert_eq!((fixture.summary().as_str(), fixture.machine.next_wake()), ("ready one", None));
}

#[test]
fn always_asks_at_jittered_intervals_and_sooner_while_stale() {
    let mut fixture = Fixture::after(&["one", "one"], false);
    let delays: Vec<_> = (0..50).map(|_| fixture.attempt(Role::Wanted, passed("one")).0).collect();
    assert!(delays.iter().all(|delay| (270.0..=330.0).contains(delay)));
    assert!(delays.iter().any(|delay| *delay < 285.0) && delays.iter().any(|delay| *delay > 315.0));

    fixture.attempt(
        Role::Wanted,
        passed("one").map(|it| Candidate { source_error: Some("down".into()), ..it }),
    );
    assert_eq!(
        (fixture.summary().as_str(), fixture.machine.warning()),
        ("ready one", Some("down"))
    );
    assert_eq!(fixture.attempt(Role::Wanted, passed("one")).0, 1.0);
}

#[test]
fn after_a_start_an_edit_or_an_outage_attempts_are_spread_over_the_interval() {
    let events: [fn(&mut Fixture); 3] = [
        |fixture| fixture.restart(),
        |fixture| {
            fixture.redeclare(None);
            fixture.redeclare(declare("latest", false));
        },
        |fixture| _ = fixture.attempt(Role::Wanted, failure(Code::Unavailable)),
    ];
    for event in events {
        let mut fifths = [0; 5];
        for seed in 0..500 {
            let mut fixture = Fixture::after(&["one", "one"], false);
            event(&mut fixture);
            fixture.machine.random = fastrand::Rng::with_seed(seed);
            fixture.attempt(Role::Wanted, passed("one"));
            let (delay, _) = fixture.begin(Role::Wanted);
            assert!((30.0..=330.0).contains(&delay));
            fifths[(delay - 30.0) as usize / 60] += 1;
        }
        assert!(fifths.iter().all(|count| (70..130).contains(count)), "{fifths:?}");
    }
}

#[test]
fn a_bad_release_leaves_the_last_good_one_and_sends_the_retry_to_the_source() {
    let mut fixture = Fixture::after(&["one", "two", "three"], true);
    fixture.redeclare(declare("v4", true));
    assert_eq!(fixture.summary(), "ready three two");
    assert_eq!(
        fixture.attempt(Role::Wanted, failure(Code::IncompatibleModule)),
        (0.0, Policy::IfNotPresent)
    );
    assert_eq!(fixture.summary(), "degraded three two");
    assert_eq!(fixture.attempt(Role::Wanted, passed("four")), (1.0, Policy::Always));
    assert_eq!(fixture.summary(), "ready four three");
}

#[test]
fn a_new_pod_is_pending_until_its_fallback_has_been_tried() {
    let mut fixture = Fixture::new("v1", true);
    fixture.attempt(Role::Wanted, failure(Code::NotFound));
    assert_eq!(fixture.summary(), "pending");
    fixture.attempt(Role::Fallback, passed("fallback"));
    fixture.restart();
    assert_eq!(fixture.summary(), "degraded fallback");
    fixture.begin(Role::Wanted);
    fixture.begin(Role::Fallback);
    fixture.send(Event::Finished(Role::Wanted, Box::new(passed("one"))));
    fixture.send(Event::Finished(Role::Fallback, Box::new(passed("fallback"))));
    assert_eq!(fixture.summary(), "ready one fallback");
}

#[test]
fn the_fallback_is_tried_when_the_first_attempt_hangs() {
    let mut fixture = Fixture::new("v1", true);
    fixture.begin(Role::Wanted);
    assert_eq!(fixture.attempt(Role::Fallback, failure(Code::NotFound)).0, 30.0);
    assert_eq!(fixture.summary(), "failed");
    assert!(fixture.machine.failure().unwrap().detail.contains("the fallback failed too"));

    let mut fixture = Fixture::new("v1", true);
    fixture.begin(Role::Wanted);
    fixture.begin(Role::Fallback);
    fixture.wait(14);
    assert_eq!(fixture.summary(), "pending");
    fixture.wait(1);
    assert_eq!(fixture.summary(), "failed");
}

#[test]
fn time_in_a_queue_does_not_count_towards_the_first_attempts_timeout() {
    let mut fixture = Fixture::new("v1", false);
    fixture.begin(Role::Wanted);
    for _ in 0..10 {
        fixture.machine.note_queued(fixture.now + Duration::from_secs(20));
        fixture.wait(20);
    }
    fixture.wait(29);
    assert_eq!(fixture.summary(), "pending");
    fixture.wait(1);
    assert_eq!(fixture.summary(), "failed");
}

#[test]
fn a_forced_refresh_does_not_wait_for_the_attempt_under_way() {
    let mut fixture = Fixture::new("v1", false);
    fixture.begin(Role::Wanted);
    fixture.send(Event::Refresh(true));
    assert_eq!(fixture.begin(Role::Wanted), (0.0, Policy::Always));
}

#[test]
fn a_refresh_or_a_changed_secret_during_an_attempt_causes_another() {
    for (event, policy) in
        [(Event::Refresh(false), Policy::Always), (Event::ConditionsChanged, Policy::IfNotPresent)]
    {
        let mut fixture = Fixture::new("v1", false);
        fixture.begin(Role::Wanted);
        fixture.send(event);
        assert!(fixture.machine.begin_due_attempt(fixture.now).is_none());
        fixture.send(Event::Finished(Role::Wanted, Box::new(passed("one"))));
        assert_eq!(fixture.attempt(Role::Wanted, passed("one")), (0.0, policy));
        assert_eq!(fixture.machine.next_wake(), None);
    }
}

#[test]
fn a_nack_goes_back_to_what_was_accepted_and_is_remembered() {
    let mut fixture = Fixture::after(&["one"], false);
    fixture.ack("one");
    fixture.attempt(Role::Wanted, passed("two"));
    fixture.attempt(Role::Wanted, passed("three"));
    fixture.nack("three");
    assert_eq!(fixture.summary(), "degraded one");
    fixture.restart();
    fixture.redeclare(declare("v3", false));
    fixture.attempt(Role::Wanted, passed("three"));
    assert_eq!(fixture.summary(), "degraded one");

    fixture.attempt(Role::Wanted, candidate(reconfigured("three")));
    assert_eq!(fixture.summary(), "ready three+ one");
}

#[test]
fn a_version_that_envoy_rejects_does_not_push_out_an_older_one() {
    let mut fixture = Fixture::after(&["one", "two"], false);
    fixture.ack("two");
    fixture.attempt(Role::Wanted, passed("three"));
    fixture.nack("three");
    assert_eq!(fixture.summary(), "degraded two one");
    fixture.attempt(Role::Wanted, passed("four"));
    fixture.ack("four");
    assert_eq!(fixture.summary(), "ready four two");
}

#[test]
fn with_nothing_else_to_run_a_denial_or_a_rollback_sends_attempts_to_the_source() {
    let mut fixture = Fixture::new("v1", false);
    fixture.attempt(Role::Wanted, passed("one"));
    fixture.deny(&["one"]);
    assert_eq!(fixture.attempt(Role::Wanted, passed("two")), (0.0, Policy::Always));

    fixture.send(Event::Refresh(false));
    fixture.attempt(Role::Wanted, passed("three"));
    fixture.roll_back(None);
    fixture.send(lost("two"));
    fixture.attempt(Role::Wanted, passed("three"));
    assert_eq!(fixture.summary(), "failed");
    assert_eq!(fixture.attempt(Role::Wanted, passed("four")), (1.0, Policy::Always));
}

#[test]
fn a_denied_version_goes_at_once_if_there_is_another_and_else_within_five_seconds() {
    let mut fixture = Fixture::after(&["one", "two"], true);
    fixture.deny(&["manifest of two"]);
    assert_eq!(fixture.summary(), "degraded one");
    fixture.attempt(Role::Wanted, passed("two"));

    fixture.deny(&["one", "two"]);
    fixture.attempt(Role::Wanted, failure(Code::UntrustedModule));
    assert_eq!(fixture.summary(), "degraded one");
    fixture.attempt(Role::Fallback, passed("fallback"));
    assert_eq!(fixture.summary(), "degraded fallback");

    fixture.deny(&["one", "two", "fallback"]);
    fixture.wait(4);
    assert_eq!(fixture.summary(), "degraded fallback");
    fixture.wait(1);
    assert_eq!(fixture.summary(), "failed");

    fixture.deny(&[]);
    assert_eq!(fixture.attempt(Role::Wanted, passed("two")).0, 0.0);
    fixture.denied = Arc::new([Digest::of("two").into()]);
    fixture.restart();
    assert_eq!(fixture.summary(), "pending");
}

#[test]
fn a_version_that_a_changed_rule_refuses_goes_as_a_denied_one_does() {
    let refused =
        || SignatureStatus { signers: Vec::new(), refusal: failure(Code::UntrustedModule).err() };
    let mut fixture = Fixture::after(&["one", "two"], false);
    fixture.send(Event::SignaturesVerified(vec![refused(), SignatureStatus::default()]));
    assert_eq!(
        (fixture.summary().as_str(), fixture.machine.cause()),
        ("degraded one", "signatures")
    );
    fixture.attempt(Role::Wanted, passed("two"));

    fixture.send(Event::SignaturesVerified(vec![refused(), refused()]));
    assert_eq!(fixture.summary(), "degraded two");
    fixture.attempt(Role::Wanted, failure(Code::UntrustedModule));
    assert_eq!(fixture.summary(), "failed");
    fixture.send(Event::SignaturesVerified(Vec::new()));
    assert_eq!(fixture.attempt(Role::Wanted, passed("two")).0, 0.0);
}

#[test]
fn a_removed_plugin_keeps_what_it_runs_and_its_rollback_unless_that_is_denied() {
    let mut fixture = Fixture::after(&["one", "two"], false);
    fixture.roll_back(None);
    fixture.redeclare(None);
    fixture.restart();
    assert_eq!((fixture.summary().as_str(), fixture.machine.next_wake()), ("degraded one", None));
    fixture.redeclare(declare("latest", false));
    fixture.attempt(Role::Wanted, passed("two"));
    assert_eq!(fixture.summary(), "degraded one");
    fixture.redeclare(None);
    fixture.deny(&["one"]);
    assert_eq!(fixture.summary(), "failed");
}

#[test]
fn no_series_of_events_runs_a_bad_version_drops_a_good_one_or_stops_trying() {
    const WORDS: [&str; 4] = ["one", "two", "three", "four"];
    for seed in 0..300 {
        let mut random = fastrand::Rng::with_seed(seed);
        let (mut fixture, mut under_way) = (Fixture::new("latest", random.bool()), Vec::new());
        for _ in 0..100 {
            let (word, epoch) = (WORDS[random.usize(..4)], fixture.machine.epoch());
            let had_one = fixture.machine.saved_state().published().is_some();
            let action = random.u8(..15);
            match action {
                0 => fixture.deny(&WORDS[random.usize(..3)..random.usize(2..4)]),
                1 => fixture.nack(word),
                2 => fixture.send(lost(word)),
                3 => fixture.redeclare(declare(word, random.bool())),
                4 => _ = fixture.roll_back(random.bool().then_some(word)),
                5 => fixture.send(Event::Refresh(random.bool())),
                6 => fixture.ack(word),
                7 => fixture.wait(random.u64(..40)),
                8 => fixture.send(Event::Promote),
                9 => fixture.send(Event::Restored(Digest::of(word), word.into())),
                _ if under_way.is_empty() => {}
                _ => {
                    let role = under_way.swap_remove(random.usize(..under_way.len()));
                    let result = match random.u8(..6) {
                        0 | 1 => passed(word),
                        2 => candidate(reconfigured(word)),
                        3 => tried(word, Some(Verdict::Fail)),
                        _ => failure(Code::Unavailable),
                    };
                    fixture.send(Event::Finished(role, Box::new(result)));
                }
            }
            under_way.retain(|_| epoch == fixture.machine.epoch());
            under_way.extend(
                std::iter::from_fn(|| fixture.machine.begin_due_attempt(fixture.now))
                    .map(|attempt| attempt.role),
            );

            let (machine, saved_state) = (&fixture.machine, fixture.machine.saved_state());
            for version in saved_state.versions.iter().filter(|it| !it.record.is_rolled_back) {
                assert!(saved_state.rejections.iter().all(|it| !it.covers(version)), "seed {seed}");
                assert!(
                    version.verdict == Some(Verdict::Pass) || version.record.is_promoted,
                    "seed {seed}"
                );
                assert!(
                    version.denial(&fixture.denied).is_none()
                        || machine.grace_until > Some(fixture.now),
                    "seed {seed}"
                );
            }
            assert!(saved_state.versions.len() <= 5, "seed {seed}");
            assert!(
                !had_one
                    || saved_state.published().is_some()
                    || action < 3
                    || !fixture.denied.is_empty(),
                "seed {seed}"
            );
            assert!(!(had_one && machine.state() == State::Pending), "seed {seed}");
            let is_rolled_back = saved_state.rejections.iter().any(|it| it.is_rollback);
            let keeps_trying =
                machine.next_attempt_at().is_some() || under_way.contains(&Role::Wanted);
            assert!(
                machine.state() == State::Ready || is_rolled_back || keeps_trying,
                "seed {seed}"
            );
            assert!(machine.next_wake().is_none_or(|wake| wake > fixture.now), "seed {seed}");
        }
    }
}
