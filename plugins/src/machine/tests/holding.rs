use super::*;

const INCONCLUSIVE: Option<Verdict> = Some(Verdict::Inconclusive);

#[test]
fn an_inconclusive_release_replaces_only_a_version_that_does_not_pass_either() {
    let mut rig = Rig::new("latest", false);
    rig.attempt(Role::Wanted, tried("1", INCONCLUSIVE));
    rig.attempt(Role::Wanted, tried("2", INCONCLUSIVE));
    assert_eq!(rig.shows(), "ready 2 1");

    rig.attempt(Role::Wanted, found("3"));
    rig.attempt(Role::Wanted, tried("4", INCONCLUSIVE));
    assert_eq!(
        (rig.shows(), rig.machine.failure().unwrap().code),
        ("degraded 3 2".into(), "held_back".into())
    );
    assert!(rig.machine.is_wanted_refused());

    // The running version's verdict is that of the same trial, not the one that was saved.
    let incumbent_verdict = Some((version("3").id(), Verdict::Inconclusive));
    rig.attempt(Role::Wanted, tried("4", INCONCLUSIVE).map(|it| Found { incumbent_verdict, ..it }));
    assert_eq!(rig.shows(), "ready 4 3");
}

#[test]
fn a_held_release_runs_once_nothing_that_passes_is_left_or_under_warn() {
    let events: [fn(&mut Rig); 2] =
        [|rig| rig.deny(&["1"]), |rig| rig.edit(|it| it.trial = TrialMode::Warn)];
    for event in events {
        let mut rig = Rig::after(&["1"], false);
        rig.attempt(Role::Wanted, tried("2", INCONCLUSIVE));
        event(&mut rig);
        rig.attempt(Role::Wanted, tried("2", INCONCLUSIVE));
        assert!(rig.shows().starts_with("ready 2"), "{}", rig.shows());
    }
}

#[test]
fn a_promotion_overrides_any_trial_for_good_and_nothing_else() {
    for verdict in [INCONCLUSIVE, Some(Verdict::Fail), None] {
        let mut rig = Rig::after(&["1"], false);
        assert!(rig.machine.held().is_err());
        rig.attempt(Role::Wanted, tried("2", verdict));
        rig.send(Event::Promote);
        assert_eq!(rig.shows(), "ready 2 1");
        rig.restart();
        rig.attempt(Role::Wanted, tried("2", verdict));
        assert_eq!(rig.shows(), "ready 2 1");
    }
    let obstacles: [fn(&mut Rig); 4] = [
        |rig| rig.deny(&["2"]),
        |rig| rig.send(Event::Vetted(vec![Vetting::default()])),
        |rig| rig.edit(|it| it.wanted.request.pin = Some(Digest::of("other"))),
        |rig| _ = rig.attempt(Role::Wanted, failure(Code::IncompatibleModule)),
    ];
    for obstacle in obstacles {
        let mut rig = Rig::after(&["1"], false);
        rig.attempt(Role::Wanted, tried("2", INCONCLUSIVE));
        obstacle(&mut rig);
        rig.send(Event::Promote);
        assert_eq!(rig.shows(), "degraded 1");
    }
}

#[test]
fn a_trial_that_could_not_be_run_replaces_nothing_and_is_tried_again() {
    let mut rig = Rig::new("v1", false);
    rig.attempt(Role::Wanted, tried("1", None));
    assert_eq!(rig.shows(), "degraded 1");
    assert_eq!(rig.attempt(Role::Wanted, tried("2", None)).0, 1.0);
    assert_eq!(rig.shows(), "degraded 1");
    rig.attempt(Role::Wanted, found("2"));

    rig.restart();
    rig.attempt(Role::Wanted, tried("2", None));
    let verdict = rig.machine.memory().published().unwrap().verdict;
    assert_eq!((rig.shows().as_str(), verdict), ("ready 2 1", Some(Verdict::Pass)));
}

#[test]
fn only_a_forced_refresh_runs_a_trial_again_and_only_once() {
    let mut rig = Rig::after(&["1"], false);
    for force in [false, true, false] {
        rig.send(Event::Refresh(force));
        assert_eq!(rig.machine.next_job(rig.now).unwrap().reruns_trial, force);
        rig.send(Event::Finished(Role::Wanted, Box::new(found("1"))));
    }
}
