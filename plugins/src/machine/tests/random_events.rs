//! What must hold after any series of events.

use super::*;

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
