//! Versions that Envoy rejects, that are denied, or whose plugin is removed.

use super::*;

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
