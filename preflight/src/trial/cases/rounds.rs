//! Sends a series of exchanges through a plugin, round after round, and records what it does.
//!
//! A repeat of an exchange differs only in its request id, as it would in Envoy. So a cache of paths,
//! tokens or clients stays small.

use std::time::Duration;

use wasmtime::Trap;

use super::{
    case::{Case, Traffic},
    growth::Growth,
};
use crate::{
    trial::{
        abort::{Abort, Fault, is_out_of_memory},
        cpu_time,
        simulator::Simulator,
        traffic::{Ending, Transcript, pause, sample::request_id},
        vm::Vm,
    },
    types::behaviour::{Behaviour, ExchangeRecord, Failure, FailureKind},
};

/// The plugin's clock starts at `date`, counted from 1970. `first_fuel` is what the trial's first
/// request used.
pub(super) fn run(
    simulator: &Simulator<'_>,
    exchanges: Vec<Case>,
    date: Duration,
    first_fuel: u64,
) -> Behaviour {
    let record = |exchange: &Case| ExchangeRecord {
        name: exchange.name.clone(),
        payload: exchange.payload(),
        ..ExchangeRecord::default()
    };
    let behaviour =
        Behaviour { exchanges: exchanges.iter().map(record).collect(), ..Behaviour::default() };
    let mut rounds = Rounds { simulator, exchanges, behaviour, date, first_fuel, used_fuel: 0 };
    if let Some(mut vm) = rounds.first_round() {
        rounds.repeat(&mut vm);
    }
    rounds.behaviour
}

/// The exchanges must not make a healthy plugin run out of time.
pub(super) fn has_time(simulator: &Simulator<'_>) -> bool {
    cpu_time::of_thread() < simulator.request.timeout / 2
}

struct Rounds<'a> {
    simulator: &'a Simulator<'a>,
    exchanges: Vec<Case>,
    behaviour: Behaviour,
    date: Duration,
    first_fuel: u64,
    used_fuel: u64,
}

impl Rounds<'_> {
    /// Sends each exchange twice, with a new VM after each trap. Returns the VM to go on with.
    fn first_round(&mut self) -> Option<Vm> {
        let (mut vm, mut restarts) = (self.start()?, 0);
        let mut growth = Growth::new(vm.size());
        for index in (0..self.exchanges.len()).flat_map(|index| [index; 2]) {
            if self.used_fuel > FIRST_ROUND_FUEL + 2 * self.first_fuel || !has_time(self.simulator)
            {
                return None;
            }
            match self.send(&mut vm, index) {
                Ok(()) => drop(growth.note(vm.size())),
                Err(abort) if is_out_of_memory(&abort.error) => {
                    self.behaviour.memory = growth.trend_at_the_limit();
                    return None;
                }
                Err(abort) if failure_kind(&abort).is_none() || restarts == MAX_RESTARTS => {
                    return None;
                }
                Err(_) => {
                    // Two VMs at once might not fit into the trial's memory.
                    drop(vm);
                    (vm, restarts) = (self.start()?, restarts + 1);
                    growth = Growth::new(vm.size());
                }
            }
        }
        Some(vm)
    }

    /// Repeats the exchanges that have not failed, until the trend of the memory is clear.
    fn repeat(&mut self, vm: &mut Vm) {
        let (mut growth, began, unanswerable) =
            (Growth::new(vm.size()), self.used_fuel, vm.state().unanswerable);
        // A garbage collector's warm-up looks like a small leak, and takes seconds unless large bodies
        // speed it up. So only other plugins are searched for small leaks, with fewer large bodies.
        let seeks_small_leaks = vm.state().allocations.places().is_some();
        let fuel_per_byte = if seeks_small_leaks { 2000 } else { 100 };
        let is_large: Vec<_> = self
            .exchanges
            .iter()
            .map(|it| seeks_small_leaks && it.payload() > LARGE_PAYLOAD)
            .collect();
        let round = |number: usize| {
            let has_large = number.is_multiple_of(EXCHANGES_PER_LARGE.div_ceil(is_large.len()));
            is_large.iter().enumerate().filter(move |(_, is_large)| has_large || !**is_large)
        };
        let mut indexes = (0..).flat_map(round).map(|(index, _)| index);
        let trend = loop {
            let Some(index) = indexes.next() else { return };
            // A plugin that is growing earns more fuel, so that a leak can be confirmed.
            let earned = if growth.is_steady() { 0 } else { growth.bytes() * fuel_per_byte };
            let budget = (REPEAT_FUEL + earned).min(MAX_REPEAT_FUEL);
            if growth.is_settled() || self.used_fuel - began > budget {
                break Some(growth.trend());
            }
            // The first round of each further series needs some of the time.
            if cpu_time::of_thread() > self.simulator.request.timeout * 2 / 5 {
                break growth.leak_so_far();
            }
            match self.send(vm, index) {
                Ok(()) => {
                    self.behaviour.exchanges[index].growth += growth.note(vm.size());
                    growth.note_places(vm.state().allocations.places().unwrap_or_default());
                }
                Err(abort) if is_out_of_memory(&abort.error) => break growth.trend_at_the_limit(),
                Err(_) => return,
            }
        };
        // A plugin rightly remembers each call that the trial has left without an answer.
        self.behaviour.memory = trend.filter(|_| vm.state().unanswerable == unanswerable);
    }

    fn start(&mut self) -> Option<Vm> {
        let vm =
            has_time(self.simulator).then(|| self.simulator.repeatable_worker(self.date))?.ok()?;
        // The first start is free, since every plugin must have it.
        self.used_fuel += if self.behaviour.sent > 0 { vm.used_fuel() } else { 0 };
        Some(vm)
    }

    /// Runs one exchange, unless it has failed before, and adds the result to its record.
    fn send(&mut self, vm: &mut Vm, index: usize) -> Result<(), Abort> {
        let (exchange, record) = (&mut self.exchanges[index], &mut self.behaviour.exchanges[index]);
        if record.failure.is_some() {
            return Ok(());
        }
        let fuel = vm.used_fuel();
        // A garbage collection, or work that is done only once, is no spin.
        vm.limit_fuel(SPIN_FUEL + 2 * self.first_fuel + GC_FUEL_PER_BYTE * vm.size());
        vm.state().host.clock.skip(INTERVAL);
        exchange.set_header("x-request-id", &request_id(self.behaviour.sent.into()));
        let result = exchange.deliver(vm);
        self.used_fuel += vm.used_fuel() - fuel;

        let after = (record.runs > 0).then_some(self.behaviour.sent);
        let failure = |kind, callback: &str| Failure { kind, callback: callback.into(), after };
        let is_measured = pause::is_measured(&self.simulator.request.target);
        match &result {
            Err(abort) => match failure_kind(abort) {
                Some(kind) => record.failure = Some(failure(kind, abort.callback)),
                None => return result.map(drop),
            },
            Ok(None) => record.finished += 1,
            Ok(Some(transcript)) => match (transcript.ending, &exchange.traffic) {
                // A network filter may hold data back until the rest of its protocol's message.
                (Ending::Stuck(callback), Traffic::Network(_)) if callback.ends_with("_data") => {
                    record.refused += 1;
                }
                (Ending::Stuck(callback), _) if is_measured => {
                    record.failure = Some(failure(FailureKind::Hang, callback));
                }
                (Ending::Stuck(_) | Ending::Waiting(_), _) => {}
                _ => note_finished(record, transcript),
            },
        }
        record.runs += 1;
        self.behaviour.sent += 1;
        result.map(drop)
    }
}

fn note_finished(record: &mut ExchangeRecord, transcript: &Transcript) {
    record.finished += 1;
    // A message with no chunks may be the answer to HEAD, whose length is that of another body.
    let mut messages = transcript.forwarded.iter().chain(&transcript.response);
    record.has_wrong_length |= messages.any(|message| {
        let size: usize = message.chunks.iter().map(Vec::len).sum();
        !message.chunks.is_empty()
            && message.number("content-length").is_some_and(|it| it as usize != size)
    });
    // The exact number could tell of a secret in the plugin's configuration.
    let cost = transcript.cost.next_multiple_of(1000);
    record.cost = Some(record.cost.map_or(cost, |least| least.min(cost)));
    match transcript.ending {
        Ending::Passed => record.forwarded += 1,
        // A plugin that puts a success of its own in place of the upstream's answer refuses nothing.
        Ending::Replied(..400) if transcript.forwarded.is_some() => record.forwarded += 1,
        Ending::Replied(status) => {
            record.refused += 1;
            record.status.get_or_insert(status);
        }
        Ending::Closed => record.refused += 1,
        Ending::ClientLeft | Ending::Stuck(_) | Ending::Waiting(_) => {}
    }
}

/// `None` if the trial or its limits ended the run.
fn failure_kind(abort: &Abort) -> Option<FailureKind> {
    if abort.is_out_of_fuel() {
        return Some(FailureKind::Spin);
    }
    // The trial's stack is larger than Envoy's.
    let overflowed = abort.error.downcast_ref() == Some(&Trap::StackOverflow);
    (overflowed || abort.fault() == Fault::Plugin).then_some(FailureKind::Trap)
}

/// Noon on 1 January 2026. It is fixed, so that a stored report can be compared with a new one.
pub(super) const DATE: Duration = Duration::from_secs(1_767_268_800);
/// The time between two exchanges, in which rate limits recover and cached entries age.
pub(super) const INTERVAL: Duration = Duration::from_secs(10);
const LARGE_PAYLOAD: u64 = 16 << 10;
const EXCHANGES_PER_LARGE: usize = 300;
const MAX_RESTARTS: usize = 8;
const SPIN_FUEL: u64 = 500_000_000;
const GC_FUEL_PER_BYTE: u64 = 20;
const FIRST_ROUND_FUEL: u64 = 1_000_000_000;
const REPEAT_FUEL: u64 = 100_000_000;
const MAX_REPEAT_FUEL: u64 = 20_000_000_000;
