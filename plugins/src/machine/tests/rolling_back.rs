use super::*;
use crate::model::FailStrategy;

/// Each entry of the history, as its URL and its state.
fn history(fixture: &Fixture) -> Vec<String> {
    let entries = releases(&fixture.machine).into_iter();
    entries.map(|it| format!("{} {}", it.url.unwrap_or_default(), it.state.in_words())).collect()
}

#[test]
fn each_rollback_goes_one_version_further_back_among_the_five_that_are_kept() {
    let mut fixture = Fixture::with_history(&["1", "2", "3", "4", "5", "6"]);
    assert_eq!(fixture.summary(), "ready 6 5 4 3 2");
    for left in ["5 4 3 2", "4 3 2", "3 2", "2"] {
        assert!(fixture.roll_back(None));
        fixture.restart();
        assert_eq!(fixture.summary(), format!("degraded {left}"));
    }
    assert!(!fixture.roll_back(None) && !fixture.roll_back(Some("1")));

    // A new release takes the place of one that was rolled back, not of one that is good.
    fixture.attempt(Role::Wanted, passed("7"));
    assert_eq!(
        history(&fixture),
        [
            "7 published",
            "6 rolled back",
            "5 rolled back",
            "4 rolled back",
            "2 saved",
            " rolled back"
        ]
    );
    fixture.attempt(Role::Wanted, passed("3"));
    assert_eq!(fixture.summary(), "degraded 7 2");
}

#[test]
fn a_rollback_to_a_digest_keeps_out_all_newer_versions_and_can_be_reversed() {
    let mut fixture = Fixture::with_history(&["1", "2", "3", "4"]);
    assert!(fixture.roll_back(Some("manifest of 2")) && fixture.roll_back(Some("2")));
    for offered in ["3", "4"] {
        fixture.attempt(Role::Wanted, passed(offered));
        assert_eq!(fixture.summary(), "degraded 2 1");
    }
    fixture.roll_back(Some("3"));
    fixture.attempt(Role::Wanted, passed("4"));
    assert_eq!(fixture.summary(), "degraded 3 2 1");
    fixture.roll_back(Some("4"));
    fixture.attempt(Role::Wanted, passed("4"));
    assert_eq!(fixture.summary(), "ready 4 3 2 1");
}

#[test]
fn no_edit_no_lagging_mirror_and_no_later_release_undoes_a_rollback() {
    let events: [(fn(&mut Fixture), _); 7] = [
        (|fixture| fixture.edit(|it| it.refresh_interval *= 2), "2"),
        (
            |fixture| fixture.edit(|it| it.wanted = declare("v3", false).unwrap().wanted.clone()),
            "2",
        ),
        (|fixture| fixture.restart(), "2"),
        (|fixture| _ = fixture.attempt(Role::Wanted, passed("2")), "2"),
        (|fixture| _ = fixture.attempt(Role::Wanted, passed("1")), "2"),
        (|fixture| _ = fixture.attempt(Role::Wanted, passed("4")), "4"),
        (
            |fixture| {
                for word in (10..40).map(|number| number.to_string()) {
                    fixture.attempt(Role::Wanted, passed(&word));
                    fixture.nack(&word);
                }
            },
            "2",
        ),
    ];
    for (event, running) in events {
        for offered in [version("3"), reconfigured("3")] {
            let mut fixture = Fixture::with_history(&["1", "2", "3"]);
            fixture.roll_back(None);
            event(&mut fixture);
            fixture.send(Event::Refresh(false));
            fixture.attempt(Role::Wanted, candidate(offered));
            assert!(
                fixture.summary().starts_with(&format!("degraded {running}")),
                "{}",
                fixture.summary()
            );
            assert_eq!(fixture.machine.failure().unwrap().code, "rolled_back");
        }
    }
}

#[test]
fn only_the_operator_ends_a_rollback_and_it_brings_no_extra_requests() {
    let commands: [fn(&mut Fixture); 3] = [
        |fixture| fixture.send(Event::Promote),
        |fixture| fixture.send(Event::Refresh(true)),
        |fixture| _ = fixture.roll_back(Some("2")),
    ];
    for command in commands {
        let mut fixture = Fixture::with_history(&["1", "2"]);
        fixture.roll_back(None);
        fixture.attempt(Role::Wanted, passed("2"));
        assert!(fixture.attempt(Role::Wanted, passed("2")).0 > 200.0);
        command(&mut fixture);
        fixture.attempt(Role::Wanted, passed("2"));
        assert_eq!(fixture.summary(), "ready 2 1");
    }
}

#[test]
fn a_rollback_of_settings_keeps_the_module_and_lets_its_next_release_in() {
    let mut fixture = Fixture::with_history(&["1"]);
    fixture.attempt(Role::Wanted, candidate(reconfigured("1")));
    fixture.roll_back(None);
    fixture.attempt(Role::Wanted, candidate(reconfigured("1")));
    assert_eq!(fixture.summary(), "degraded 1");
    fixture.attempt(Role::Wanted, candidate(reconfigured("2")));
    assert_eq!(fixture.summary(), "ready 2+ 1");
}

#[test]
fn a_version_whose_module_is_missing_stays_saved_and_stays_in_envoy() {
    let mut fixture = Fixture::with_history(&["1", "2", "3"]);
    fixture.roll_back(None);
    let may_replace = |fixture: &Fixture| {
        let (saved_state, rule) = (fixture.machine.saved_state(), fixture.machine.replace_rule());
        let offered = saved_state.published().map(|version| saved_state.label_of(version));
        !rule.must_not_replace(offered.as_ref(), &saved_state.label_of(&version("2")))
    };
    for (missing, left) in [("2", "degraded 1"), ("1", "failed")] {
        fixture.send(lost(missing));
        assert!(fixture.summary() == left && !may_replace(&fixture));
    }
    fixture.send(Event::Restored(Digest::of("2"), "2".into()));
    assert_eq!(fixture.summary(), "degraded 2");

    fixture.send(lost("2"));
    fixture.deny(&["manifest of 2"]);
    assert!(may_replace(&fixture));

    let mut fixture = Fixture::with_history(&["2"]);
    fixture.send(lost("2"));
    fixture
        .send(Event::Untrusted(version("2").id(), failure(Code::UntrustedModule).err().unwrap()));
    fixture.restart();
    assert!(may_replace(&fixture));
}

#[test]
fn what_one_envoy_rejected_is_offered_to_its_successor() {
    let mut fixture = Fixture::with_history(&["1", "2"]);
    fixture.nack("2");
    for (connected, expected) in [
        (&[36][..], "degraded 1"),
        (&[], "degraded 1"),
        (&[36, 40], "degraded 1"),
        (&[40], "ready 2 1"),
    ] {
        let proxy = |minor: &u32| proxy(*minor, Loaded::Nothing);
        fixture.restart();
        fixture.send(Event::Proxies(connected.iter().map(proxy).collect()));
        fixture.attempt(Role::Wanted, passed("2"));
        assert_eq!(fixture.summary(), expected, "{connected:?}");
    }
}

#[test]
fn a_lagging_mirror_brings_back_neither_rolled_back_settings_nor_an_older_module_for_good() {
    let mut fixture = Fixture::with_history(&["1", "2"]);
    fixture.attempt(Role::Wanted, candidate(reconfigured("2")));
    fixture.roll_back(None);
    fixture.attempt(Role::Wanted, candidate(reconfigured("1")));
    assert_eq!(fixture.summary(), "degraded 2 1");

    let mut fixture = Fixture::with_history(&["1", "2", "3"]);
    fixture.roll_back(None);
    fixture.attempt(Role::Wanted, candidate(reconfigured("1")));
    fixture.attempt(Role::Wanted, candidate(reconfigured("3")));
    assert_eq!(fixture.summary(), "degraded 2 1+ 1");
}

#[test]
fn a_version_whose_module_is_missing_can_be_rolled_back() {
    for to in [None, Some("2")] {
        let mut fixture = Fixture::with_history(&["1", "2", "3"]);
        fixture.send(lost("3"));
        fixture.roll_back(to);
        fixture.send(Event::Restored(Digest::of("3"), "3".into()));
        assert_eq!(fixture.summary(), "degraded 2 1");
    }
}

#[test]
fn a_new_fail_strategy_applies_to_every_saved_version_and_undoes_no_rollback() {
    let mut fixture = Fixture::with_history(&["1", "2"]);
    fixture.attempt(Role::Wanted, candidate(reconfigured("2")));
    fixture.roll_back(None);
    fixture
        .edit(|it| it.wanted.settings = it.wanted.settings.with_fail_strategy(FailStrategy::Open));
    let settings = reconfigured("2").settings.with_fail_strategy(FailStrategy::Open);
    fixture.attempt(Role::Wanted, candidate(Version { settings, ..reconfigured("2") }));
    assert_eq!(fixture.summary(), "degraded 2 1");
    let mut versions = fixture.machine.saved_state().versions.iter();
    assert!(versions.all(|version| version.settings.slot.fail_strategy == FailStrategy::Open));
}

#[test]
fn the_history_has_each_refused_release_once_and_why_each_version_ended() {
    let mut fixture = Fixture::with_history(&["1", "2", "3"]);
    fixture.deny(&["3"]);
    for _ in 0..3 {
        fixture.attempt(Role::Wanted, failure(Code::NoModule));
        fixture.attempt(Role::Wanted, failure(Code::Unavailable));
        fixture.attempt(Role::Wanted, tried("4", Some(Verdict::Fail)));
    }
    fixture.roll_back(None);
    let wanted = "oci://registry.example/auth:latest refused";
    assert_eq!(history(&fixture), ["2 rolled back", "1 published", "4 held", wanted, "3 refused"]);
    let reasons: Vec<_> = releases(&fixture.machine).into_iter().map(|it| it.reason).collect();
    let parts = [
        Some("rolled back"),
        None,
        Some("failed its trial"),
        Some("no_module"),
        Some("denyDigests"),
    ];
    for (reason, part) in reasons.iter().zip(parts) {
        assert_eq!(reason.as_ref().map(|it| it.contains(part.unwrap())), part.map(|_| true));
    }
}

#[test]
fn after_a_rollback_the_error_names_the_release_that_promote_would_publish() {
    for is_newer_release_held in [false, true] {
        let mut fixture = Fixture::with_history(&["1", "2"]);
        if is_newer_release_held {
            fixture.attempt(Role::Wanted, tried("3", Some(Verdict::Fail)));
        }
        fixture.roll_back(None);
        assert_eq!(fixture.summary(), "degraded 1");
        let promoted = fixture.machine.held_back().unwrap().module.to_string();
        assert!(fixture.machine.failure().unwrap().detail.contains(&promoted));
    }
}
