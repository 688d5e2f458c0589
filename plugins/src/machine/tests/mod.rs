mod holding;
mod rolling_back;

use larder_fetcher::Request;

use super::*;
use crate::plugins::{Accepted, Choice, Loaded, Node, Settings, version::Vetting};

/// A machine with a clock that only tests move. Modules are named by words.
struct Rig {
    machine: Machine,
    now: Instant,
    declaration: Option<Arc<Declaration>>,
    denied: Arc<[DigestPrefix]>,
}

fn declare(tag: &str, fallback: bool) -> Option<Arc<Declaration>> {
    let choice = |tag: &str| Choice {
        request: Request::new(format!("registry.example/auth:{tag}").parse().unwrap()),
        settings: Settings::default().into(),
    };
    Some(Arc::new(Declaration {
        name: "auth".into(),
        wanted: choice(tag),
        fallback: fallback.then(|| choice("spare")),
        refresh_interval: Duration::from_secs(300),
        patience: Declaration::PATIENCE,
        trial: TrialMode::Enforce,
        keep_versions: 2,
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
        vetting: Vetting::default(),
    }
}

fn found(word: &str) -> Result<Found, Failure> {
    offer(version(word))
}

fn offer(version: Version) -> Result<Found, Failure> {
    Ok(Found {
        version,
        stale: None,
        signature_warning: None,
        trial_problem: None,
        incumbent_verdict: None,
    })
}

/// That module with other settings, which shows as `word+`.
fn reconfigured(word: &str) -> Version {
    let settings = Settings { configuration: "other".into(), ..Settings::default() }.into();
    Version { url: format!("{word}+"), settings, ..version(word) }
}

/// `None` is a trial that could not be run.
fn tried(word: &str, verdict: Option<Verdict>) -> Result<Found, Failure> {
    let trial_problem = Some(match verdict {
        Some(Verdict::Fail) => TrialProblem::Failed("why".into()),
        Some(_) => TrialProblem::Inconclusive("why".into()),
        None => TrialProblem::NotRun("why".into()),
    });
    offer(Version { verdict, ..version(word) }).map(|found| Found { trial_problem, ..found })
}

fn lost(word: &str) -> Event {
    Event::Unavailable(Digest::of(word), Failure::new(Code::NotCached, "lost".into()))
}

fn envoy(minor: u32) -> Arc<Node> {
    Arc::new(Node { id: "node".into(), release: Some([1, minor, 0]) })
}

fn failure(code: Code) -> Result<Found, Failure> {
    Err(Failure::new(code, code.to_string()))
}

impl Rig {
    fn new(tag: &str, fallback: bool) -> Self {
        let (now, declaration) = (Instant::now(), declare(tag, fallback));
        let random = fastrand::Rng::with_seed(5);
        let machine =
            Machine::new(Memory::default(), declaration.clone(), Arc::new([]), now, random);
        Self { machine, now, declaration, denied: Arc::new([]) }
    }

    /// One that follows `latest`, and has run each of these in turn.
    fn after(words: &[&str], fallback: bool) -> Self {
        let mut rig = Self::new("latest", fallback);
        for word in words {
            rig.attempt(Role::Wanted, found(word));
        }
        rig
    }

    /// The same with the default of `keepVersions`.
    fn with_history(words: &[&str]) -> Self {
        let mut rig = Self::new("latest", false);
        rig.edit(|declaration| declaration.keep_versions = Declaration::KEEP_VERSIONS);
        words.iter().for_each(|word| _ = rig.attempt(Role::Wanted, found(word)));
        rig
    }

    fn edit(&mut self, change: impl FnOnce(&mut Declaration)) {
        let mut declaration = Declaration::clone(self.declaration.as_ref().unwrap());
        change(&mut declaration);
        self.redeclare(Some(Arc::new(declaration)));
    }

    /// Returns whether there was a version to go to.
    fn roll_back(&mut self, to: Option<&str>) -> bool {
        let target = self.machine.rollback_target(to.map(|word| Digest::of(word).into()));
        let id = target.ok().filter(|target| target.path.is_some()).map(Version::id);
        id.map(|id| self.send(Event::Rollback(id))).is_some()
    }

    fn restart(&mut self) {
        let json = serde_json::to_string(self.machine.memory()).unwrap();
        let mut memory: Memory = serde_json::from_str(&json).unwrap();
        memory.versions.iter_mut().for_each(|version| version.path = Some("cached".into()));
        let (declaration, denied) = (self.declaration.clone(), self.denied.clone());
        self.machine =
            Machine::new(memory, declaration, denied, self.now, fastrand::Rng::with_seed(6));
    }

    fn send(&mut self, event: Event) {
        self.machine.handle(event, self.now);
    }

    fn redeclare(&mut self, declaration: Option<Arc<Declaration>>) {
        self.declaration = declaration;
        self.send(Event::Configured(self.declaration.clone(), self.denied.clone()));
    }

    fn deny(&mut self, words: &[&str]) {
        self.denied = words.iter().map(|word| Digest::of(word).into()).collect();
        self.redeclare(self.declaration.clone());
    }

    fn pass(&mut self, seconds: u64) {
        self.now += Duration::from_secs(seconds);
        self.send(Event::Tick);
    }

    /// Waits for the next job. Returns the seconds that took, and its policy.
    #[track_caller]
    fn begin(&mut self, role: Role) -> (f64, Policy) {
        let since = self.now;
        loop {
            if let Some(job) = self.machine.next_job(self.now) {
                assert_eq!(job.role, role);
                return ((self.now - since).as_secs_f64(), job.choice.policy());
            }
            self.now = self.machine.next_wake().expect("nothing is planned");
            self.send(Event::Tick);
        }
    }

    #[track_caller]
    fn attempt(&mut self, role: Role, result: Result<Found, Failure>) -> (f64, Policy) {
        let began = self.begin(role);
        self.send(Event::Finished(role, Box::new(result)));
        began
    }

    fn acknowledge(&mut self, word: &str) {
        self.send(Event::Acknowledged(Some(Accepted {
            id: version(word).id(),
            module: Digest::of(word),
        })));
    }

    fn refuse(&mut self, word: &str) {
        self.send(Event::Refused(version(word).id(), envoy(36), "no".into()));
    }

    /// The state, and then the versions that can be published.
    fn shows(&self) -> String {
        let versions = self.machine.memory().versions.iter().filter(|it| it.is_publishable());
        let words = versions.map(|version| format!(" {}", version.url));
        self.machine.state().to_string() + &words.collect::<String>()
    }
}

#[test]
fn failures_back_off_from_one_second_to_thirty_for_ever() {
    let mut rig = Rig::new("v1", false);
    assert_eq!(rig.shows(), "pending");
    assert_eq!(rig.attempt(Role::Wanted, failure(Code::Unavailable)).0, 0.0);
    for most in [1.0, 2.0, 4.0, 8.0, 16.0].into_iter().chain([30.0; 100]) {
        let (delay, _) = rig.attempt(Role::Wanted, failure(Code::Unavailable));
        assert!((f64::max(1.0, 0.8 * most)..=most).contains(&delay), "{delay} for {most}");
        assert_eq!(rig.shows(), "failed");
    }
    rig.send(Event::ConditionsChanged);
    assert_eq!(rig.attempt(Role::Wanted, found("one")), (0.0, Policy::IfNotPresent));
    rig.send(Event::ConditionsChanged);
    assert_eq!((rig.shows().as_str(), rig.machine.next_wake()), ("ready one", None));
}

#[test]
fn always_asks_at_jittered_intervals_and_sooner_while_stale() {
    let mut rig = Rig::after(&["one", "one"], false);
    let delays: Vec<_> = (0..50).map(|_| rig.attempt(Role::Wanted, found("one")).0).collect();
    assert!(delays.iter().all(|delay| (270.0..=330.0).contains(delay)));
    assert!(delays.iter().any(|delay| *delay < 285.0) && delays.iter().any(|delay| *delay > 315.0));

    rig.attempt(Role::Wanted, found("one").map(|it| Found { stale: Some("down".into()), ..it }));
    assert_eq!((rig.shows().as_str(), rig.machine.warning()), ("ready one", Some("down")));
    assert_eq!(rig.attempt(Role::Wanted, found("one")).0, 1.0);
}

#[test]
fn what_reaches_a_fleet_at_once_is_followed_by_attempts_all_over_the_interval() {
    let events: [fn(&mut Rig); 3] = [
        |rig| rig.restart(),
        |rig| {
            rig.redeclare(None);
            rig.redeclare(declare("latest", false));
        },
        |rig| _ = rig.attempt(Role::Wanted, failure(Code::Unavailable)),
    ];
    for event in events {
        let mut fifths = [0; 5];
        for seed in 0..500 {
            let mut rig = Rig::after(&["one", "one"], false);
            event(&mut rig);
            rig.machine.random = fastrand::Rng::with_seed(seed);
            rig.attempt(Role::Wanted, found("one"));
            let (delay, _) = rig.begin(Role::Wanted);
            assert!((30.0..=330.0).contains(&delay));
            fifths[(delay - 30.0) as usize / 60] += 1;
        }
        assert!(fifths.iter().all(|count| (70..130).contains(count)), "{fifths:?}");
    }
}

#[test]
fn a_bad_release_leaves_the_last_good_one_and_sends_the_retry_to_the_source() {
    let mut rig = Rig::after(&["one", "two", "three"], true);
    rig.redeclare(declare("v4", true));
    assert_eq!(rig.shows(), "ready three two");
    assert_eq!(
        rig.attempt(Role::Wanted, failure(Code::IncompatibleModule)),
        (0.0, Policy::IfNotPresent)
    );
    assert_eq!(rig.shows(), "degraded three two");
    assert_eq!(rig.attempt(Role::Wanted, found("four")), (1.0, Policy::Always));
    assert_eq!(rig.shows(), "ready four three");
}

#[test]
fn a_new_pod_is_pending_until_its_fallback_has_had_a_turn() {
    let mut rig = Rig::new("v1", true);
    rig.attempt(Role::Wanted, failure(Code::NotFound));
    assert_eq!(rig.shows(), "pending");
    rig.attempt(Role::Fallback, found("spare"));
    rig.restart();
    assert_eq!(rig.shows(), "degraded spare");
    rig.begin(Role::Wanted);
    rig.begin(Role::Fallback);
    rig.send(Event::Finished(Role::Wanted, Box::new(found("one"))));
    rig.send(Event::Finished(Role::Fallback, Box::new(found("spare"))));
    assert_eq!(rig.shows(), "ready one spare");
}

#[test]
fn a_first_attempt_that_hangs_gives_way_to_the_fallback() {
    let mut rig = Rig::new("v1", true);
    rig.begin(Role::Wanted);
    assert_eq!(rig.attempt(Role::Fallback, failure(Code::NotFound)).0, 30.0);
    assert_eq!(rig.shows(), "failed");
    assert!(rig.machine.failure().unwrap().detail.contains("the fallback failed too"));

    let mut rig = Rig::new("v1", true);
    rig.begin(Role::Wanted);
    rig.begin(Role::Fallback);
    rig.pass(14);
    assert_eq!(rig.shows(), "pending");
    rig.pass(1);
    assert_eq!(rig.shows(), "failed");
}

#[test]
fn time_in_a_queue_does_not_count_towards_the_first_attempts_timeout() {
    let mut rig = Rig::new("v1", false);
    rig.begin(Role::Wanted);
    for _ in 0..10 {
        rig.machine.note_queued(rig.now + Duration::from_secs(20));
        rig.pass(20);
    }
    rig.pass(29);
    assert_eq!(rig.shows(), "pending");
    rig.pass(1);
    assert_eq!(rig.shows(), "failed");
}

#[test]
fn a_forced_refresh_does_not_wait_for_the_attempt_under_way() {
    let mut rig = Rig::new("v1", false);
    rig.begin(Role::Wanted);
    rig.send(Event::Refresh(true));
    assert_eq!(rig.begin(Role::Wanted), (0.0, Policy::Always));
}

#[test]
fn a_refresh_or_a_secret_during_an_attempt_causes_another() {
    for (event, policy) in
        [(Event::Refresh(false), Policy::Always), (Event::ConditionsChanged, Policy::IfNotPresent)]
    {
        let mut rig = Rig::new("v1", false);
        rig.begin(Role::Wanted);
        rig.send(event);
        assert!(rig.machine.next_job(rig.now).is_none());
        rig.send(Event::Finished(Role::Wanted, Box::new(found("one"))));
        assert_eq!(rig.attempt(Role::Wanted, found("one")), (0.0, policy));
        assert_eq!(rig.machine.next_wake(), None);
    }
}

#[test]
fn a_nack_goes_back_to_what_was_accepted_and_is_remembered() {
    let mut rig = Rig::after(&["one"], false);
    rig.acknowledge("one");
    rig.attempt(Role::Wanted, found("two"));
    rig.attempt(Role::Wanted, found("three"));
    rig.refuse("three");
    assert_eq!(rig.shows(), "degraded one");
    rig.restart();
    rig.redeclare(declare("v3", false));
    rig.attempt(Role::Wanted, found("three"));
    assert_eq!(rig.shows(), "degraded one");

    rig.attempt(Role::Wanted, offer(reconfigured("three")));
    assert_eq!(rig.shows(), "ready three+ one");
}

#[test]
fn a_version_that_envoy_rejects_does_not_cost_the_way_back() {
    let mut rig = Rig::after(&["one", "two"], false);
    rig.acknowledge("two");
    rig.attempt(Role::Wanted, found("three"));
    rig.refuse("three");
    assert_eq!(rig.shows(), "degraded two one");
    rig.attempt(Role::Wanted, found("four"));
    rig.acknowledge("four");
    assert_eq!(rig.shows(), "ready four two");
}

#[test]
fn with_nothing_else_to_run_a_denial_or_a_rollback_sends_attempts_to_the_source() {
    let mut rig = Rig::new("v1", false);
    rig.attempt(Role::Wanted, found("one"));
    rig.deny(&["one"]);
    assert_eq!(rig.attempt(Role::Wanted, found("two")), (0.0, Policy::Always));

    rig.send(Event::Refresh(false));
    rig.attempt(Role::Wanted, found("three"));
    rig.roll_back(None);
    rig.send(lost("two"));
    rig.attempt(Role::Wanted, found("three"));
    assert_eq!(rig.shows(), "failed");
    assert_eq!(rig.attempt(Role::Wanted, found("four")), (1.0, Policy::Always));
}

#[test]
fn a_denied_version_goes_at_once_if_there_is_another_and_else_within_five_seconds() {
    let mut rig = Rig::after(&["one", "two"], true);
    rig.deny(&["manifest of two"]);
    assert_eq!(rig.shows(), "degraded one");
    rig.attempt(Role::Wanted, found("two"));

    rig.deny(&["one", "two"]);
    rig.attempt(Role::Wanted, failure(Code::UntrustedModule));
    assert_eq!(rig.shows(), "degraded one");
    rig.attempt(Role::Fallback, found("spare"));
    assert_eq!(rig.shows(), "degraded spare");

    rig.deny(&["one", "two", "spare"]);
    rig.pass(4);
    assert_eq!(rig.shows(), "degraded spare");
    rig.pass(1);
    assert_eq!(rig.shows(), "failed");

    rig.deny(&[]);
    assert_eq!(rig.attempt(Role::Wanted, found("two")).0, 0.0);
    rig.denied = Arc::new([Digest::of("two").into()]);
    rig.restart();
    assert_eq!(rig.shows(), "pending");
}

#[test]
fn a_version_that_a_changed_rule_refuses_goes_as_a_denied_one_does() {
    let refused = || Vetting { signers: Vec::new(), refusal: failure(Code::UntrustedModule).err() };
    let mut rig = Rig::after(&["one", "two"], false);
    rig.send(Event::Vetted(vec![refused(), Vetting::default()]));
    assert_eq!((rig.shows().as_str(), rig.machine.cause()), ("degraded one", "signatures"));
    rig.attempt(Role::Wanted, found("two"));

    rig.send(Event::Vetted(vec![refused(), refused()]));
    assert_eq!(rig.shows(), "degraded two");
    rig.attempt(Role::Wanted, failure(Code::UntrustedModule));
    assert_eq!(rig.shows(), "failed");
    rig.send(Event::Vetted(Vec::new()));
    assert_eq!(rig.attempt(Role::Wanted, found("two")).0, 0.0);
}

#[test]
fn a_removed_plugin_keeps_what_it_runs_and_its_rollback_unless_that_is_denied() {
    let mut rig = Rig::after(&["one", "two"], false);
    rig.roll_back(None);
    rig.redeclare(None);
    rig.restart();
    assert_eq!((rig.shows().as_str(), rig.machine.next_wake()), ("degraded one", None));
    rig.redeclare(declare("latest", false));
    rig.attempt(Role::Wanted, found("two"));
    assert_eq!(rig.shows(), "degraded one");
    rig.redeclare(None);
    rig.deny(&["one"]);
    assert_eq!(rig.shows(), "failed");
}

#[test]
fn no_series_of_events_runs_a_bad_version_drops_a_good_one_or_stops_trying() {
    const WORDS: [&str; 4] = ["one", "two", "three", "four"];
    for seed in 0..300 {
        let mut random = fastrand::Rng::with_seed(seed);
        let (mut rig, mut under_way) = (Rig::new("latest", random.bool()), Vec::new());
        for _ in 0..100 {
            let (word, round) = (WORDS[random.usize(..4)], rig.machine.round());
            let had_one = rig.machine.memory().published().is_some();
            let action = random.u8(..15);
            match action {
                0 => rig.deny(&WORDS[random.usize(..3)..random.usize(2..4)]),
                1 => rig.refuse(word),
                2 => rig.send(lost(word)),
                3 => rig.redeclare(declare(word, random.bool())),
                4 => _ = rig.roll_back(random.bool().then_some(word)),
                5 => rig.send(Event::Refresh(random.bool())),
                6 => rig.acknowledge(word),
                7 => rig.pass(random.u64(..40)),
                8 => rig.send(Event::Promote),
                9 => rig.send(Event::Restored(Digest::of(word), word.into())),
                _ if under_way.is_empty() => {}
                _ => {
                    let role = under_way.swap_remove(random.usize(..under_way.len()));
                    let result = match random.u8(..6) {
                        0 | 1 => found(word),
                        2 => offer(reconfigured(word)),
                        3 => tried(word, Some(Verdict::Fail)),
                        _ => failure(Code::Unavailable),
                    };
                    rig.send(Event::Finished(role, Box::new(result)));
                }
            }
            under_way.retain(|_| round == rig.machine.round());
            under_way
                .extend(std::iter::from_fn(|| rig.machine.next_job(rig.now)).map(|job| job.role));

            let (machine, memory) = (&rig.machine, rig.machine.memory());
            for version in memory.versions.iter().filter(|it| !it.record.is_rolled_back) {
                assert!(memory.rejections.iter().all(|it| !it.covers(version)), "seed {seed}");
                assert!(
                    version.verdict == Some(Verdict::Pass) || version.record.is_promoted,
                    "seed {seed}"
                );
                assert!(
                    version.denial(&rig.denied).is_none() || machine.grace_until > Some(rig.now),
                    "seed {seed}"
                );
            }
            assert!(memory.versions.len() <= 5, "seed {seed}");
            assert!(
                !had_one || memory.published().is_some() || action < 3 || !rig.denied.is_empty(),
                "seed {seed}"
            );
            assert!(!(had_one && machine.state() == State::Pending), "seed {seed}");
            let is_rolled_back = memory.rejections.iter().any(|it| it.is_rollback);
            let keeps_trying =
                machine.next_attempt().is_some() || under_way.contains(&Role::Wanted);
            assert!(
                machine.state() == State::Ready || is_rolled_back || keeps_trying,
                "seed {seed}"
            );
            assert!(machine.next_wake().is_none_or(|wake| wake > rig.now), "seed {seed}");
        }
    }
}
