//! When attempts begin, and what they ask for.

use super::*;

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
