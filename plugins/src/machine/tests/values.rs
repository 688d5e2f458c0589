//! Tests which values of `pluginConfigFrom` a version runs with.

use larder_credentials::SecretValue;

use super::*;
use crate::model::{FailStrategy, ValueOrigin, ValueSource};

fn origin() -> ValueOrigin {
    ValueOrigin::Secret { name: "keys".into(), key: "hmac".into() }
}

fn with_secret(word: &str) -> Result<Candidate, Failure> {
    let configuration_from = vec![ValueSource { origin: origin(), target_path: Vec::new() }];
    let settings = Settings { configuration_from, ..Settings::default() }.into();
    candidate(Version { settings, ..version(word) })
}

impl Fixture {
    /// Has published the modules `1` and `2`, with the value `first`.
    fn with_secret() -> Self {
        let mut fixture = Self::with_history(&[]);
        fixture.read(Some("first"));
        ["1", "2"].iter().for_each(|word| _ = fixture.attempt(Role::Wanted, with_secret(word)));
        fixture
    }

    /// `None` is a missing Secret.
    fn read(&mut self, value: Option<&str>) {
        let value = value.map(|it| SecretValue::new(it.into(), format!("revision of {it}")));
        let reading = value.ok_or_else(|| "it is missing".to_owned());
        self.send(Event::ValuesRead(Readings([(origin(), reading)].into())));
    }

    fn end_trial(&mut self, problem: Option<TrialProblem>) {
        let trial = self.machine.begin_due_values_trial(self.now).expect("no trial is due");
        self.send(Event::ValuesTried(Box::new((trial, Ok(problem)))));
    }

    /// The state, the module and the value that it runs with.
    fn runs(&self) -> String {
        let running = self.machine.running().map(|(version, values)| {
            let settings = values.merge_into(&version.settings).unwrap().unwrap();
            format!(" {} {}", version.url, settings.configuration)
        });
        format!("{}{}", self.machine.state(), running.unwrap_or_default())
    }
}

fn failed() -> Option<TrialProblem> {
    Some(TrialProblem::Failed("why".into()))
}

#[test]
fn new_values_apply_after_their_trial_even_while_a_release_is_refused() {
    let mut fixture = Fixture::with_secret();
    fixture.attempt(Role::Wanted, failure(Code::IncompatibleModule));
    fixture.read(Some("second"));
    assert_eq!(fixture.runs(), "degraded 2 first");
    fixture.end_trial(None);
    assert_eq!(fixture.runs(), "degraded 2 second");
}

#[test]
fn values_that_fail_are_held_back_until_they_change_or_are_promoted() {
    let mut fixture = Fixture::with_secret();
    fixture.read(Some("bad"));
    fixture.end_trial(failed());
    fixture
        .edit(|it| it.wanted.settings = it.wanted.settings.with_fail_strategy(FailStrategy::Open));
    assert_eq!(fixture.runs(), "degraded 2 first");
    assert!(fixture.machine.begin_due_values_trial(fixture.now).is_none());
    fixture.read(Some("first"));
    assert_eq!(fixture.runs(), "ready 2 first");

    fixture.read(Some("odd"));
    fixture.end_trial(Some(TrialProblem::Inconclusive("why".into())));
    assert_eq!(fixture.runs(), "degraded 2 first");
    fixture.send(Event::Promote);
    assert_eq!(fixture.runs(), "ready 2 odd");
}

#[test]
fn a_trial_counts_only_for_the_values_that_it_was_given_and_is_repeated_if_it_could_not_run() {
    let mut fixture = Fixture::with_secret();
    fixture.read(Some("second"));
    let outdated = fixture.machine.begin_due_values_trial(fixture.now).unwrap();
    fixture.read(Some("third"));
    fixture.send(Event::ValuesTried(Box::new((outdated, Ok(None)))));
    fixture.end_trial(Some(TrialProblem::NotRun("why".into())));
    assert_eq!(fixture.runs(), "degraded 2 first");
    fixture.wait(5);
    fixture.end_trial(None);
    assert_eq!(fixture.runs(), "ready 2 third");
}

#[test]
fn an_older_version_never_gets_older_values() {
    let ways_back: [fn(&mut Fixture); 2] = [|it| _ = it.roll_back(None), |it| it.deny(&["2"])];
    for go_back in ways_back {
        for (today, expected) in [(Some("second"), "degraded 1 second"), (None, "failed")] {
            let mut fixture = Fixture::with_secret();
            fixture.read(today);
            go_back(&mut fixture);
            assert_eq!(fixture.runs(), expected);
        }
    }
}

#[test]
fn a_missing_secret_keeps_the_running_version_and_says_why() {
    let mut fixture = Fixture::with_secret();
    fixture.read(None);
    assert_eq!(fixture.runs(), "degraded 2 first");
    assert_eq!(fixture.machine.failure().unwrap().detail, "pluginConfigFrom: it is missing");
    fixture.read(Some("first"));
    assert_eq!(fixture.runs(), "ready 2 first");
}

#[test]
fn after_a_restart_only_changed_values_need_a_trial() {
    let mut fixture = Fixture::with_secret();
    fixture.restart();
    assert_eq!(fixture.runs(), "pending");
    fixture.read(Some("first"));
    assert_eq!(fixture.runs(), "ready 2 first");

    fixture.restart();
    fixture.read(Some("second"));
    assert_eq!(fixture.runs(), "pending");
    fixture.end_trial(None);
    assert_eq!(fixture.runs(), "ready 2 second");
}

#[test]
fn a_nack_of_new_values_does_not_count_against_the_version() {
    let mut fixture = Fixture::with_secret();
    let id = fixture.machine.running().unwrap().0.id();
    assert!(!fixture.machine.have_values_changed(id));
    fixture.read(Some("second"));
    fixture.end_trial(None);
    assert!(fixture.machine.have_values_changed(id));

    let revision = fixture.machine.running().unwrap().1.revision;
    fixture.send(Event::ValuesNacked(revision));
    assert_eq!(fixture.runs(), "failed");
    fixture.read(Some("third"));
    fixture.end_trial(None);
    assert_eq!(fixture.runs(), "ready 2 third");
}
