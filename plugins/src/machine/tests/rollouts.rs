//! Watches and canaries.

use super::*;
use crate::model::{Counts, Harm, Observation, RolloutSpec, Step, VersionTag};

impl Fixture {
    /// A plugin with a watch of ten minutes and these steps of two minutes each. Envoy has run the
    /// module `old` for long, and has just been given `new`.
    fn rolling_out(percents: &[u8]) -> Self {
        let mut fixture = Self::new("latest", false);
        let step = |&percent| Step { percent, duration: Duration::from_secs(120) };
        let steps = percents.iter().map(step).collect();
        fixture.edit(|spec| spec.rollout = RolloutSpec { watch: RolloutSpec::WATCH, steps });
        fixture.release(version("old"));
        fixture.release(version("new"));
        fixture
    }

    /// Offers a release at once, and has Envoy take whatever is then published.
    fn release(&mut self, version: Version) {
        self.send(Event::Refresh(false));
        self.attempt(Role::Wanted, candidate(version));
        self.load();
    }

    fn load(&mut self) {
        let saved = self.machine.saved_state();
        let (version, label) =
            saved.published().map(|it| (it.to_ref(), saved.label_of(it))).unwrap();
        self.send(Event::Proxies(vec![proxy(40, Loaded::Version(label))]));
        self.send(Event::Acked(Some(version)));
    }

    fn observe(&mut self, observation: Observation) {
        self.send(Event::Observed(vec![observation]));
    }

    fn crash(&mut self) {
        self.observe(Observation::Restarted(1));
    }

    /// Which versions get traffic, and whether a crash would change that.
    fn traffic(&self) -> String {
        let published = &self.machine.saved_state().published().unwrap().url;
        match (self.machine.canary(), self.machine.saved_state().baseline()) {
            (Some((percent, baseline, _)), _) => {
                format!("{percent}% {published}, {}", baseline.url)
            }
            (None, Some(baseline)) => format!("{published}, or back to {}", baseline.url),
            (None, None) => published.clone(),
        }
    }
}

fn tag(word: &str, percent: u8) -> VersionTag {
    VersionTag { id: DigestPrefix::from(version(word).id()).shortest(), percent, reloads: 0 }
}

fn sampled(word: &str, percent: u8, requests: u64, refused: u64) -> Observation {
    Observation::Sampled(tag(word, percent), Counts { requests, refused, ..Counts::default() })
}

#[test]
fn a_crash_in_the_watch_rolls_back_until_the_operator_or_a_new_release_says_otherwise() {
    let mut fixture = Fixture::rolling_out(&[]);
    assert_eq!(fixture.traffic(), "new, or back to old");
    fixture.wait(599);
    fixture.crash();
    assert_eq!((fixture.summary(), fixture.machine.cause()), ("degraded old".into(), "crash"));

    fixture.restart();
    fixture.release(version("new"));
    assert_eq!(fixture.traffic(), "old");
    assert_eq!(fixture.machine.saved_state().automatic_rollback(), Some(Harm::Crash));
    assert!(releases(&fixture.machine)[0].reason.as_ref().unwrap().contains("it crashed in Envoy"));

    fixture.send(Event::Promote);
    fixture.load();
    fixture.crash();
    assert_eq!(
        (fixture.traffic(), fixture.machine.saved_state().automatic_rollback()),
        ("new".into(), None)
    );
}

#[test]
fn other_settings_or_another_module_get_their_own_rollout_after_an_automatic_rollback() {
    for (fixed, name) in [(reconfigured("new"), "new+"), (version("fix"), "fix")] {
        let mut fixture = Fixture::rolling_out(&[]);
        fixture.crash();
        // Reports of the same crash come in while Envoy switches back, and just after.
        fixture.crash();
        fixture.load();
        fixture.crash();
        fixture.wait(3);
        fixture.release(fixed);
        assert_eq!(fixture.traffic(), format!("{name}, or back to old"));
        fixture.crash();
        assert_eq!(fixture.traffic(), "old");
    }
}

#[test]
fn the_watch_begins_when_envoy_runs_the_version_and_then_ends() {
    let mut fixture = Fixture::rolling_out(&[]);
    fixture.edit(|spec| spec.keep_versions = 1);
    fixture.send(Event::Proxies(Vec::new()));
    fixture.attempt(Role::Wanted, passed("newer"));
    fixture.wait(9000);
    fixture.load();
    fixture.restart();
    fixture.release(version("newer"));
    fixture.wait(590);
    assert_eq!(fixture.traffic(), "newer, or back to new");
    fixture.wait(10);
    fixture.crash();
    assert_eq!((fixture.summary(), fixture.machine.crash_count()), ("ready newer".into(), 1));
}

#[test]
fn a_crash_never_leads_further_than_one_version_or_to_one_that_is_unfit() {
    let mut fixture = Fixture::rolling_out(&[]);
    fixture.edit(|spec| spec.keep_versions = 5);
    fixture.release(version("newer"));
    fixture.crash();
    fixture.load();
    fixture.wait(3);
    fixture.crash();
    assert_eq!(fixture.traffic(), "new");

    // `new` has now crashed too.
    fixture.release(version("newest"));
    fixture.wait(3);
    fixture.crash();
    assert_eq!(fixture.traffic(), "newest, or back to new");
    assert!(fixture.machine.obstacle_to_rollback().unwrap().contains("crashed too"));

    let mut fixture = Fixture::rolling_out(&[]);
    fixture.edit(|spec| spec.keep_versions = 5);
    fixture.release(version("newer"));
    fixture.deny(&["new"]);
    fixture.crash();
    assert_eq!(fixture.traffic(), "newer");

    let mut fixture = Fixture::rolling_out(&[]);
    let signatures = SignatureStatus { signers: vec!["team".into()], refusal: None };
    fixture.release(Version { signatures, ..version("signed") });
    fixture.crash();
    assert!(fixture.machine.obstacle_to_rollback().unwrap().contains("not signed"));
    assert!(fixture.traffic().starts_with("signed"));
}

#[test]
fn a_hang_is_blamed_only_on_a_version_that_ran_when_it_began() {
    let mut fixture = Fixture::rolling_out(&[]);
    fixture.wait(5);
    let hung_by = fixture.now;
    fixture.wait(5);
    fixture.release(version("fix"));
    fixture.send(Event::Hung(crate::model::Hang::Worker, hung_by));
    assert_eq!(fixture.traffic(), "fix, or back to new");

    fixture.send(Event::Proxies(Vec::new()));
    fixture.send(Event::Hung(crate::model::Hang::Worker, fixture.now));
    assert_eq!((fixture.traffic(), fixture.machine.cause()), ("new".into(), "hang"));
}

#[test]
fn a_hang_that_began_in_the_watch_counts_though_envoy_ends_after_it() {
    for (seconds_until_hang, expected) in [(590, "old"), (610, "new")] {
        let mut fixture = Fixture::rolling_out(&[]);
        let hung_by = fixture.now + Duration::from_secs(seconds_until_hang);
        fixture.wait(600);
        fixture.wait(40);
        fixture.send(Event::Hung(crate::model::Hang::Worker, hung_by));
        assert_eq!(fixture.traffic(), expected);
    }
}

#[test]
fn a_request_that_began_before_the_switch_is_not_held_against_the_new_version() {
    let mut fixture = Fixture::rolling_out(&[]);
    let began = fixture.now - Duration::from_secs(1);
    fixture.wait(9);
    fixture.observe(Observation::FailedUntagged(began));
    assert_eq!(fixture.traffic(), "new, or back to old");
    fixture.observe(Observation::FailedUntagged(fixture.now));
    assert_eq!(fixture.traffic(), "old");

    fixture.release(version("old"));
    assert_eq!(fixture.machine.saved_state().automatic_rollback(), None);
}

#[test]
fn a_crashed_worker_that_is_slow_to_switch_does_not_spoil_the_version_that_came_back() {
    let mut fixture = Fixture::rolling_out(&[]);
    fixture.observe(Observation::FailedUntagged(fixture.now));
    assert_eq!(fixture.traffic(), "old");
    fixture.load();
    fixture.observe(Observation::FailedUntagged(fixture.now));

    fixture.wait(9);
    fixture.release(version("newer"));
    fixture.observe(Observation::FailedUntagged(fixture.now));
    assert_eq!(fixture.traffic(), "old");
}

#[test]
fn a_canary_that_envoy_gives_no_requests_waits() {
    for sign in [Observation::Unsplit, sampled("old", 5, 600, 0)] {
        let mut fixture = Fixture::rolling_out(&[5]);
        fixture.observe(sign);
        fixture.wait(9000);
        assert!(fixture.machine.is_split_broken());
        fixture.observe(sampled("new", 5, 1, 0));
        fixture.wait(120);
        assert_eq!(fixture.traffic(), "new, or back to old");
    }
}

#[test]
fn a_plugin_that_fails_open_is_reloaded_once_for_each_crash_and_at_most_once_a_second() {
    let mut fixture = Fixture::rolling_out(&[]);
    fixture.wait(600);
    let mut skip = |reloads, seconds| {
        fixture.wait(seconds);
        fixture.observe(Observation::Skipped(VersionTag { reloads, ..tag("new", 100) }));
        fixture.machine.reloads()
    };
    assert_eq!([skip(0, 0), skip(1, 0), skip(0, 1), skip(1, 0)], [1, 1, 1, 2]);
    assert_eq!(fixture.traffic(), "new");
}

#[test]
fn a_canary_takes_its_steps_while_an_envoy_is_there_and_resumes_after_a_restart() {
    let mut fixture = Fixture::rolling_out(&[5, 50]);
    fixture.wait(119);
    assert_eq!(fixture.traffic(), "5% new, old");
    fixture.wait(1);
    fixture.restart();
    fixture.wait(9000);
    assert_eq!(fixture.traffic(), "50% new, old");
    fixture.load();
    fixture.wait(120);
    assert_eq!(fixture.traffic(), "new, or back to old");
    fixture.wait(600);
    assert_eq!(fixture.traffic(), "new");
}

#[test]
fn a_canary_is_judged_by_the_requests_of_its_current_step() {
    let mut fixture = Fixture::rolling_out(&[5, 50]);
    fixture.observe(sampled("old", 5, 1000, 0));
    fixture.observe(sampled("new", 5, 50, 0));
    fixture.wait(120);
    fixture.observe(sampled("old", 5, 1000, 0));
    fixture.observe(sampled("new", 50, 20, 20));
    assert_eq!(fixture.traffic(), "50% new, old");
    fixture.observe(sampled("old", 50, 20, 0));
    assert_eq!((fixture.traffic(), fixture.machine.cause()), ("old".into(), "canary"));
    assert!(fixture.machine.failure().unwrap().detail.contains("refused 20 of 20 requests"));

    fixture.send(Event::Promote);
    assert_eq!(fixture.traffic(), "new");
}

#[test]
fn a_crash_ends_a_canary_unless_it_is_the_baselines() {
    let mut fixture = Fixture::rolling_out(&[5]);
    let of_baseline = vec![Observation::Failed(tag("old", 5)), Observation::Restarted(1)];
    fixture.send(Event::Observed(of_baseline));
    assert_eq!(fixture.traffic(), "5% new, old");
    assert!(!fixture.machine.saved_state().versions[0].record.has_crashed);

    let mut fixture = Fixture::rolling_out(&[5]);
    fixture.observe(Observation::Failed(tag("new", 5)));
    assert_eq!(fixture.traffic(), "old");
}

#[test]
fn commands_edits_and_releases_during_a_canary() {
    let cases: [(fn(&mut Fixture), _); _] = [
        (|it| it.send(Event::Promote), "new, or back to old"),
        (|it| assert!(it.roll_back(None)), "old"),
        (|it| it.deny(&["new"]), "old"),
        (|it| it.deny(&["old"]), "new"),
        (|it| it.nack("new"), "old"),
        (|it| it.release(version("new")), "50% new, old"),
        (|it| it.release(version("newer")), "5% newer, old"),
        (|it| it.release(version("old")), "old"),
        (|it| it.edit(|spec| spec.rollout.steps[1].percent = 20), "20% new, old"),
        (|it| it.edit(|spec| spec.rollout.steps.clear()), "new, or back to old"),
        (|it| it.edit(|spec| spec.rollout = RolloutSpec::default()), "new"),
        (
            |it| {
                it.crash();
                it.send(Event::Refresh(true));
                it.release(version("new"));
                it.observe(sampled("new", 5, 1, 0));
            },
            "5% new, old",
        ),
        (|it| it.redeclare(None), "50% new, old"),
    ];
    for (number, (act, expected)) in cases.into_iter().enumerate() {
        let mut fixture = Fixture::rolling_out(&[5, 50]);
        fixture.wait(120);
        act(&mut fixture);
        assert_eq!(fixture.traffic(), expected, "case {number}");
    }
}

#[test]
fn a_canary_that_was_replaced_is_nothing_to_go_back_to_and_its_successor_meets_the_baseline() {
    let mut fixture = Fixture::rolling_out(&[5]);
    fixture.send(Event::Refresh(false));
    let attempt = fixture.machine.begin_due_attempt(fixture.now).unwrap();
    assert_eq!(attempt.current.unwrap().url, "old");
    fixture.send(Event::Finished(Role::Wanted, Box::new(passed("newer"))));
    assert_eq!(fixture.summary(), "ready newer old");
}

#[test]
fn the_saved_form_of_a_rollout_and_a_scope_is_stable() {
    let id = Digest::of("any");
    for phase in [
        r#"{"canary":{"step":1,"percent":50}}"#,
        r#"{"watch":{"since":{"secs_since_epoch":1767268800,"nanos_since_epoch":0}}}"#,
    ] {
        let saved = format!(
            r#"{{"slot":{{"failStrategy":"FAIL_RELOAD","kind":"HTTP"}},"versions":[],"accepted":null,"rejections":[{{"id":"{id}","isRollback":true,"harm":"hang","failure":{{"code":"rolled_back","detail":"","isVerdict":false}},"module":null,"coversModule":false}}],"trouble":null,"scope":{{"isDisabled":true,"rules":[{{"hosts":["a"],"pathPrefix":"/","methods":["GET"]}}]}},"rollout":{{"version":"{id}","baseline":"{id}","phase":{phase}}}}}"#
        );
        let state: SavedState = serde_json::from_str(&saved).unwrap();
        assert_eq!(serde_json::to_string(&state).unwrap(), saved);
    }
}
