//! Finds a plugin that mixes up concurrent requests, as one does that keeps the user in a global.
//!
//! Each request is sent while each other one is under way. A counter, a cache or a limit may rightly
//! change a result then. So a mix-up is only a header or a body that the first request never has alone,
//! that the second always has, and that the first gets whenever the two overlap.

use std::{collections::BTreeMap, time::Duration};

use super::{
    case::Case,
    rounds::{self, INTERVAL},
};
use crate::{
    trial::{
        abort::Abort,
        simulator::Simulator,
        traffic::{Ending, Transcript, sample::request_id},
        vm::Vm,
    },
    types::behaviour::Overlap,
};

/// Returns what came of overlapping each case. The plugin's clock starts at `date`.
pub(super) fn run(simulator: &Simulator<'_>, mut cases: Vec<Case>, date: Duration) -> Vec<Overlap> {
    let mut found = vec![Overlap::Untried; cases.len()];
    cases.truncate(MAX_CASES);
    for (number, case) in (0..).zip(&mut cases) {
        case.set_header("x-request-id", &request_id(number));
    }
    if cases.len() > 1
        && rounds::has_time(simulator)
        && let Ok(mut vm) = simulator.repeatable_worker(date)
    {
        vm.limit_fuel(MAX_FUEL);
        // A request cannot reach the one that it overlaps, as it can in Envoy, so a trap proves nothing.
        let _ = Search { simulator, vm, cases: &cases }.try_all_pairs(&mut found);
    }
    found
}

/// The headers and the body that the upstream got, and those that the client got.
type Fields = BTreeMap<(Receiver, Option<Vec<u8>>), Vec<u8>>;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Receiver {
    Upstream,
    Client,
}

struct Search<'a> {
    simulator: &'a Simulator<'a>,
    vm: Vm,
    cases: &'a [Case],
}

impl Search<'_> {
    /// Ends at the first mix-up.
    fn try_all_pairs(&mut self, found: &mut [Overlap]) -> Result<(), Abort> {
        let cases = self.cases;
        let alone: Vec<_> = cases.iter().map(|it| self.send(it, None)).collect::<Result<_, _>>()?;
        // Each request gets a turn before any gets a second, in case the fuel runs out.
        let pairs = (1..cases.len()).flat_map(|turn| (0..cases.len()).map(move |it| (turn, it)));
        for (turn, first) in pairs.take_while(|_| rounds::has_time(self.simulator)) {
            let second = (first + turn) % cases.len();
            let mut taken = self.send(&cases[first], Some(&cases[second]))?;
            taken.retain(|name, value| {
                alone[second].get(name) == Some(value) && alone[first].get(name) != Some(value)
            });
            if self.recurs(&cases[first], &cases[second], taken)? {
                found[first] = Overlap::MixedUp { with: cases[second].name.clone(), turn };
                break;
            }
            found[first] = Overlap::KeptApart { turns: turn };
        }
        Ok(())
    }

    /// Whether `first` gets one of the `taken` fields from `second` when they overlap, and only then.
    fn recurs(&mut self, first: &Case, second: &Case, mut taken: Fields) -> Result<bool, Abort> {
        // The rounds differ in length, so that no counter keeps in step with them.
        for repeats in 1..=ROUNDS {
            if taken.is_empty() {
                break;
            }
            let mut keep = |fields: Fields, has_it| {
                taken.retain(|name, value| (fields.get(name) == Some(value)) == has_it)
            };
            let began = self.vm.state().host.clock.elapsed() + INTERVAL;
            keep(self.send(second, None)?, true);
            let duration = self.vm.state().host.clock.elapsed().saturating_sub(began);
            // The plugin may rightly learn from the requests before, as a circuit breaker does.
            for _ in 1..MAX_WAITS {
                second.deliver(&mut self.vm)?;
            }
            for _ in 0..repeats {
                keep(fields_of(first.deliver(&mut self.vm)?), false);
            }
            // And it may report how long a request took, which an overlap changes.
            let let_time_pass = |vm: &mut Vm| {
                vm.state().host.clock.skip(duration);
                Ok(())
            };
            keep(self.send_with(first, let_time_pass)?, false);
            keep(self.send(first, Some(second))?, true);
        }
        Ok(!taken.is_empty())
    }

    /// Sends `other` while `case` waits.
    fn send(&mut self, case: &Case, other: Option<&Case>) -> Result<Fields, Abort> {
        self.send_with(case, |vm| other.map_or(Ok(()), |other| other.deliver(vm).map(drop)))
    }

    /// Runs `meanwhile` at each of the first points at which `case` waits.
    fn send_with(
        &mut self,
        case: &Case,
        meanwhile: impl Fn(&mut Vm) -> Result<(), Abort>,
    ) -> Result<Fields, Abort> {
        self.vm.state().host.clock.skip(INTERVAL);
        let mut waits = 0..MAX_WAITS;
        let at_first_waits = &mut |vm: &mut Vm| waits.next().map_or(Ok(()), |_| meanwhile(vm));
        case.deliver_among_others(&mut self.vm, at_first_waits).map(fields_of)
    }
}

fn fields_of(transcript: Option<Transcript>) -> Fields {
    let is_finished = |it: &Transcript| matches!(it.ending, Ending::Passed | Ending::Replied(_));
    let Some(Transcript { forwarded, response, .. }) = transcript.filter(is_finished) else {
        return Fields::new();
    };
    let mut fields = Fields::new();
    for (receiver, message) in [(Receiver::Upstream, forwarded), (Receiver::Client, response)] {
        let Some(message) = message else { continue };
        fields.insert((receiver, None), message.chunks.concat());
        fields.extend(
            message.headers.into_iter().map(|(name, value)| ((receiver, Some(name)), value)),
        );
    }
    fields
}

const MAX_CASES: usize = 32;
const MAX_WAITS: usize = 4;
const ROUNDS: usize = 4;
const MAX_FUEL: u64 = 1_000_000_000;
