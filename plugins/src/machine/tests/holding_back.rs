use super::*;

const INCONCLUSIVE: Option<Verdict> = Some(Verdict::Inconclusive);

#[test]
fn an_inconclusive_release_replaces_only_a_version_that_does_not_pass_either() {
    let mut fixture = Fixture::new("latest", false);
    fixture.attempt(Role::Wanted, tried("1", INCONCLUSIVE));
    fixture.attempt(Role::Wanted, tried("2", INCONCLUSIVE));
    assert_eq!(fixture.summary(), "ready 2 1");

    fixture.attempt(Role::Wanted, passed("3"));
    fixture.attempt(Role::Wanted, tried("4", INCONCLUSIVE));
    assert_eq!(
        (fixture.summary(), fixture.machine.failure().unwrap().code),
        ("degraded 3 2".into(), "held_back".into())
    );
    assert!(fixture.machine.is_wanted_refused());

    // The running version's verdict is that of the same trial, not the one that was saved.
    let current_verdict = Some((version("3").id(), Verdict::Inconclusive));
    fixture.attempt(
        Role::Wanted,
        tried("4", INCONCLUSIVE).map(|it| Candidate { current_verdict, ..it }),
    );
    assert_eq!(fixture.summary(), "ready 4 3");
}

#[test]
fn a_held_release_runs_once_nothing_that_passes_is_left_or_under_warn() {
    let events: [fn(&mut Fixture); 2] =
        [|fixture| fixture.deny(&["1"]), |fixture| fixture.edit(|it| it.trial = TrialMode::Warn)];
    for event in events {
        let mut fixture = Fixture::after(&["1"], false);
        fixture.attempt(Role::Wanted, tried("2", INCONCLUSIVE));
        event(&mut fixture);
        fixture.attempt(Role::Wanted, tried("2", INCONCLUSIVE));
        assert!(fixture.summary().starts_with("ready 2"), "{}", fixture.summary());
    }
}

#[test]
fn a_promotion_overrides_any_trial_for_good_and_nothing_else() {
    for verdict in [INCONCLUSIVE, Some(Verdict::Fail), None] {
        let mut fixture = Fixture::after(&["1"], false);
        assert!(fixture.machine.held_back().is_err());
        fixture.attempt(Role::Wanted, tried("2", verdict));
        fixture.send(Event::Promote);
        assert_eq!(fixture.summary(), "ready 2 1");
        fixture.restart();
        fixture.attempt(Role::Wanted, tried("2", verdict));
        assert_eq!(fixture.summary(), "ready 2 1");
    }
    let changes: [fn(&mut Fixture); 4] = [
        |fixture| fixture.deny(&["2"]),
        |fixture| fixture.send(Event::SignaturesVerified(vec![SignatureStatus::default()])),
        |fixture| fixture.edit(|it| it.wanted.request.pin = Some(Digest::of("other"))),
        |fixture| _ = fixture.attempt(Role::Wanted, failure(Code::IncompatibleModule)),
    ];
    for change in changes {
        let mut fixture = Fixture::after(&["1"], false);
        fixture.attempt(Role::Wanted, tried("2", INCONCLUSIVE));
        change(&mut fixture);
        fixture.send(Event::Promote);
        assert_eq!(fixture.summary(), "degraded 1");
    }
}

#[test]
fn a_trial_that_could_not_be_run_replaces_nothing_and_is_tried_again() {
    let mut fixture = Fixture::new("v1", false);
    fixture.attempt(Role::Wanted, tried("1", None));
    assert_eq!(fixture.summary(), "degraded 1");
    assert_eq!(fixture.attempt(Role::Wanted, tried("2", None)).0, 1.0);
    assert_eq!(fixture.summary(), "degraded 1");
    fixture.attempt(Role::Wanted, passed("2"));

    fixture.restart();
    fixture.attempt(Role::Wanted, tried("2", None));
    let verdict = fixture.machine.saved_state().published().unwrap().verdict;
    assert_eq!((fixture.summary().as_str(), verdict), ("ready 2 1", Some(Verdict::Pass)));
}

#[test]
fn only_a_forced_refresh_runs_a_trial_again_and_only_once() {
    let mut fixture = Fixture::after(&["1"], false);
    for force in [false, true, false] {
        fixture.send(Event::Refresh(force));
        assert_eq!(fixture.machine.begin_due_attempt(fixture.now).unwrap().reruns_trial, force);
        fixture.send(Event::Finished(Role::Wanted, Box::new(passed("1"))));
    }
}

#[test]
fn a_forced_refresh_forgets_the_promotion_of_a_release_that_was_rolled_back() {
    let failed = || {
        let trial_problem = Some(TrialProblem::Failed("tests".into()));
        passed("2").map(|candidate| Candidate { trial_problem, ..candidate })
    };
    for (rolls_back, expected) in [(false, "ready 2"), (true, "degraded 1")] {
        let mut fixture = Fixture::after(&["1"], false);
        fixture.attempt(Role::Wanted, failed());
        fixture.send(Event::Promote);
        if rolls_back {
            assert!(fixture.roll_back(None));
        }
        fixture.send(Event::Refresh(true));
        fixture.attempt(Role::Wanted, failed());
        assert!(fixture.summary().starts_with(expected), "{}", fixture.summary());
    }
}

#[test]
fn a_release_that_does_worse_is_held_back_until_it_is_promoted_and_runs_under_warn() {
    let regressed = || {
        let trial_problem = Some(TrialProblem::Regressed("it traps on a POST".into()));
        passed("2").map(|candidate| Candidate { trial_problem, ..candidate })
    };
    let mut fixture = Fixture::after(&["1"], false);
    fixture.attempt(Role::Wanted, regressed());
    assert_eq!(fixture.summary(), "degraded 1");
    assert!(fixture.machine.failure().unwrap().detail.ends_with("it traps on a POST"));
    fixture.send(Event::Promote);
    assert_eq!(fixture.summary(), "ready 2 1");

    let mut fixture = Fixture::after(&["1"], false);
    fixture.edit(|it| it.trial = TrialMode::Warn);
    fixture.attempt(Role::Wanted, regressed());
    assert_eq!(fixture.summary(), "degraded 2 1");
}
