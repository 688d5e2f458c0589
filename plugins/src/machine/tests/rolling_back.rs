use super::*;
use crate::plugins::{FailStrategy, history::releases};

/// Each entry of the history, as its URL and its state.
fn history(rig: &Rig) -> Vec<String> {
    let entries = releases(&rig.machine).into_iter();
    entries.map(|it| format!("{} {}", it.url.unwrap_or_default(), it.state.in_words())).collect()
}

#[test]
fn each_rollback_goes_one_version_further_back_among_the_five_that_are_kept() {
    let mut rig = Rig::with_history(&["1", "2", "3", "4", "5", "6"]);
    assert_eq!(rig.shows(), "ready 6 5 4 3 2");
    for left in ["5 4 3 2", "4 3 2", "3 2", "2"] {
        assert!(rig.roll_back(None));
        rig.restart();
        assert_eq!(rig.shows(), format!("degraded {left}"));
    }
    assert!(!rig.roll_back(None) && !rig.roll_back(Some("1")));

    // A new release takes the place of one that was rolled back, not of one that is good.
    rig.attempt(Role::Wanted, found("7"));
    assert_eq!(
        history(&rig),
        [
            "7 published",
            "6 rolled back",
            "5 rolled back",
            "4 rolled back",
            "2 saved",
            " rolled back"
        ]
    );
    rig.attempt(Role::Wanted, found("3"));
    assert_eq!(rig.shows(), "degraded 7 2");
}

#[test]
fn a_rollback_to_a_digest_keeps_out_all_that_it_passes_and_can_be_reversed() {
    let mut rig = Rig::with_history(&["1", "2", "3", "4"]);
    assert!(rig.roll_back(Some("manifest of 2")) && rig.roll_back(Some("2")));
    for offered in ["3", "4"] {
        rig.attempt(Role::Wanted, found(offered));
        assert_eq!(rig.shows(), "degraded 2 1");
    }
    rig.roll_back(Some("3"));
    rig.attempt(Role::Wanted, found("4"));
    assert_eq!(rig.shows(), "degraded 3 2 1");
    rig.roll_back(Some("4"));
    rig.attempt(Role::Wanted, found("4"));
    assert_eq!(rig.shows(), "ready 4 3 2 1");
}

#[test]
fn no_edit_no_lagging_mirror_and_no_later_release_undoes_a_rollback() {
    let events: [(fn(&mut Rig), _); 7] = [
        (|rig| rig.edit(|it| it.refresh_interval *= 2), "2"),
        (|rig| rig.edit(|it| it.wanted = declare("v3", false).unwrap().wanted.clone()), "2"),
        (|rig| rig.restart(), "2"),
        (|rig| _ = rig.attempt(Role::Wanted, found("2")), "2"),
        (|rig| _ = rig.attempt(Role::Wanted, found("1")), "2"),
        (|rig| _ = rig.attempt(Role::Wanted, found("4")), "4"),
        (
            |rig| {
                for word in (10..40).map(|number| number.to_string()) {
                    rig.attempt(Role::Wanted, found(&word));
                    rig.refuse(&word);
                }
            },
            "2",
        ),
    ];
    for (event, running) in events {
        for offered in [version("3"), reconfigured("3")] {
            let mut rig = Rig::with_history(&["1", "2", "3"]);
            rig.roll_back(None);
            event(&mut rig);
            rig.send(Event::Refresh(false));
            rig.attempt(Role::Wanted, offer(offered));
            assert!(rig.shows().starts_with(&format!("degraded {running}")), "{}", rig.shows());
            assert_eq!(rig.machine.failure().unwrap().code, "rolled_back");
        }
    }
}

#[test]
fn only_the_operator_ends_a_rollback_and_it_brings_no_extra_requests() {
    let commands: [fn(&mut Rig); 3] = [
        |rig| rig.send(Event::Promote),
        |rig| rig.send(Event::Refresh(true)),
        |rig| _ = rig.roll_back(Some("2")),
    ];
    for command in commands {
        let mut rig = Rig::with_history(&["1", "2"]);
        rig.roll_back(None);
        rig.attempt(Role::Wanted, found("2"));
        assert!(rig.attempt(Role::Wanted, found("2")).0 > 200.0);
        command(&mut rig);
        rig.attempt(Role::Wanted, found("2"));
        assert_eq!(rig.shows(), "ready 2 1");
    }
}

#[test]
fn a_rollback_of_settings_keeps_the_module_and_lets_its_next_release_in() {
    let mut rig = Rig::with_history(&["1"]);
    rig.attempt(Role::Wanted, offer(reconfigured("1")));
    rig.roll_back(None);
    rig.attempt(Role::Wanted, offer(reconfigured("1")));
    assert_eq!(rig.shows(), "degraded 1");
    rig.attempt(Role::Wanted, offer(reconfigured("2")));
    assert_eq!(rig.shows(), "ready 2+ 1");
}

#[test]
fn a_missing_module_costs_no_saved_version_and_no_envoy_its_plugin() {
    let mut rig = Rig::with_history(&["1", "2", "3"]);
    rig.roll_back(None);
    let may_replace = |rig: &Rig| {
        let (memory, rule) = (rig.machine.memory(), rig.machine.replace_rule());
        let offered = memory.published().map(|version| memory.label_of(version));
        !rule.leaves_alone(offered.as_ref(), &memory.label_of(&version("2")))
    };
    for (missing, left) in [("2", "degraded 1"), ("1", "failed")] {
        rig.send(lost(missing));
        assert!(rig.shows() == left && !may_replace(&rig));
    }
    rig.send(Event::Restored(Digest::of("2"), "2".into()));
    assert_eq!(rig.shows(), "degraded 2");

    rig.send(lost("2"));
    rig.deny(&["manifest of 2"]);
    assert!(may_replace(&rig));

    let mut rig = Rig::with_history(&["2"]);
    rig.send(lost("2"));
    rig.send(Event::Untrusted(version("2").id(), failure(Code::UntrustedModule).err().unwrap()));
    rig.restart();
    assert!(may_replace(&rig));
}

#[test]
fn what_one_envoy_rejected_is_offered_to_its_successor() {
    let mut rig = Rig::with_history(&["1", "2"]);
    rig.refuse("2");
    for (connected, expected) in [
        (&[36][..], "degraded 1"),
        (&[], "degraded 1"),
        (&[36, 40], "degraded 1"),
        (&[40], "ready 2 1"),
    ] {
        let proxy = |minor: &u32| Proxy { node: envoy(*minor), loaded: Loaded::Nothing };
        rig.restart();
        rig.send(Event::Proxies(connected.iter().map(proxy).collect()));
        rig.attempt(Role::Wanted, found("2"));
        assert_eq!(rig.shows(), expected, "{connected:?}");
    }
}

#[test]
fn a_lagging_mirror_brings_back_neither_rolled_back_settings_nor_an_older_module_for_good() {
    let mut rig = Rig::with_history(&["1", "2"]);
    rig.attempt(Role::Wanted, offer(reconfigured("2")));
    rig.roll_back(None);
    rig.attempt(Role::Wanted, offer(reconfigured("1")));
    assert_eq!(rig.shows(), "degraded 2 1");

    let mut rig = Rig::with_history(&["1", "2", "3"]);
    rig.roll_back(None);
    rig.attempt(Role::Wanted, offer(reconfigured("1")));
    rig.attempt(Role::Wanted, offer(reconfigured("3")));
    assert_eq!(rig.shows(), "degraded 2 1+ 1");
}

#[test]
fn a_version_whose_module_is_missing_can_be_rolled_back() {
    for to in [None, Some("2")] {
        let mut rig = Rig::with_history(&["1", "2", "3"]);
        rig.send(lost("3"));
        rig.roll_back(to);
        rig.send(Event::Restored(Digest::of("3"), "3".into()));
        assert_eq!(rig.shows(), "degraded 2 1");
    }
}

#[test]
fn a_new_fail_strategy_applies_to_every_saved_version_and_undoes_no_rollback() {
    let mut rig = Rig::with_history(&["1", "2"]);
    rig.attempt(Role::Wanted, offer(reconfigured("2")));
    rig.roll_back(None);
    rig.edit(|it| it.wanted.settings = it.wanted.settings.with_fail_strategy(FailStrategy::Open));
    let settings = reconfigured("2").settings.with_fail_strategy(FailStrategy::Open);
    rig.attempt(Role::Wanted, offer(Version { settings, ..reconfigured("2") }));
    assert_eq!(rig.shows(), "degraded 2 1");
    let mut versions = rig.machine.memory().versions.iter();
    assert!(versions.all(|version| version.settings.slot.fail_strategy == FailStrategy::Open));
}

#[test]
fn the_history_has_each_refused_release_once_and_why_each_version_ended() {
    let mut rig = Rig::with_history(&["1", "2", "3"]);
    rig.deny(&["3"]);
    for _ in 0..3 {
        rig.attempt(Role::Wanted, failure(Code::NoModule));
        rig.attempt(Role::Wanted, failure(Code::Unavailable));
        rig.attempt(Role::Wanted, tried("4", Some(Verdict::Fail)));
    }
    rig.roll_back(None);
    let wanted = "oci://registry.example/auth:latest refused";
    assert_eq!(history(&rig), ["2 rolled back", "1 published", "4 held", wanted, "3 refused"]);
    let reasons: Vec<_> = releases(&rig.machine).into_iter().map(|it| it.reason).collect();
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
