//! Sends the built-in exchanges through a plugin, round after round, and records what it does.

use std::time::{Duration, SystemTime};

use wasmtime::Trap;

use super::{
    built_in::{self, BuiltIn, Traffic},
    growth::Growth,
};
use crate::{
    trial::{
        abort::{Abort, Fault, is_out_of_memory},
        cpu_time,
        simulator::Simulator,
        traffic::{Ending, Transcript, pause},
        vm::Vm,
    },
    types::{
        Kind,
        behaviour::{Behaviour, ExchangeRecord, Failure, FailureKind},
    },
};

/// `first_fuel` is what the trial's first request used.
pub(crate) fn run(simulator: &Simulator<'_>, kind: Kind, first_fuel: u64) -> Behaviour {
    let exchanges = built_in::exchanges(kind);
    let record = |exchange: &BuiltIn| ExchangeRecord {
        name: exchange.name.into(),
        payload: exchange.payload(),
        ..ExchangeRecord::default()
    };
    let mut rounds = Rounds {
        simulator,
        behaviour: Behaviour {
            exchanges: exchanges.iter().map(record).collect(),
            ..Behaviour::default()
        },
        exchanges: &exchanges,
        first_fuel,
        used_fuel: 0,
    };
    if let Some(mut vm) = rounds.first_round() {
        rounds.repeat(&mut vm);
    }
    rounds.behaviour
}

struct Rounds<'a> {
    simulator: &'a Simulator<'a>,
    exchanges: &'a [BuiltIn],
    behaviour: Behaviour,
    first_fuel: u64,
    used_fuel: u64,
}

impl Rounds<'_> {
    /// Sends each exchange twice, with a new VM after each trap. Returns the VM to go on with.
    fn first_round(&mut self) -> Option<Vm> {
        let (mut vm, mut restarts) = (self.start()?, 0);
        let mut growth = Growth::new(vm.size());
        for index in (0..self.exchanges.len()).flat_map(|index| [index; 2]) {
            if self.used_fuel > FIRST_ROUND_FUEL + 2 * self.first_fuel || !self.has_time() {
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
        let mut indexes = (0..self.exchanges.len()).cycle();
        let trend = loop {
            let Some(index) = indexes.next() else { return };
            // A plugin that grows earns more fuel, so that a leak can be confirmed.
            let budget = (REPEAT_FUEL + growth.bytes() * FUEL_PER_GROWN_BYTE).min(MAX_REPEAT_FUEL);
            if growth.is_settled() || self.used_fuel - began > budget {
                break Some(growth.trend());
            }
            if !self.has_time() {
                return;
            }
            match self.send(vm, index) {
                Ok(()) => self.behaviour.exchanges[index].growth += growth.note(vm.size()),
                Err(abort) if is_out_of_memory(&abort.error) => break growth.trend_at_the_limit(),
                Err(_) => return,
            }
        };
        // A plugin rightly remembers each call that the trial has left without an answer.
        self.behaviour.memory = trend.filter(|_| vm.state().unanswerable == unanswerable);
    }

    fn start(&mut self) -> Option<Vm> {
        let mut vm =
            self.has_time().then(|| self.simulator.repeatable_vm(SystemTime::UNIX_EPOCH + DATE))?;
        self.simulator.set_up_worker(&mut vm).ok()?;
        // The first start is free, since every plugin must have it.
        self.used_fuel += if self.behaviour.sent > 0 { vm.used_fuel() } else { 0 };
        Some(vm)
    }

    /// The built-in exchanges must not make a healthy plugin run out of time.
    fn has_time(&self) -> bool {
        cpu_time::of_thread() < self.simulator.request.timeout / 2
    }

    /// Runs one exchange, unless it has failed before, and adds the result to its record.
    fn send(&mut self, vm: &mut Vm, index: usize) -> Result<(), Abort> {
        let (exchange, record) = (&self.exchanges[index], &mut self.behaviour.exchanges[index]);
        if record.failure.is_some() {
            return Ok(());
        }
        let fuel = vm.used_fuel();
        // A garbage collection, or work that is done only once, is no spin.
        vm.limit_fuel(SPIN_FUEL + 2 * self.first_fuel + GC_FUEL_PER_BYTE * vm.size());
        vm.state().host.clock.skip(INTERVAL);
        let result = deliver(vm, exchange);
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

fn deliver(vm: &mut Vm, exchange: &BuiltIn) -> Result<Option<Transcript>, Abort> {
    let answerer = &mut |_: &_| exchange.answer.clone();
    let transcript = match &exchange.traffic {
        Traffic::Ticks => {
            for _ in 0..TICKS {
                vm.catch_up(answerer)?;
                vm.tick()?;
            }
            None
        }
        Traffic::Http(exchange) => Some(vm.send_exchange(exchange, Some(answerer))?),
        Traffic::Network(connection) => Some(vm.send_connection(connection, Some(answerer))?),
    };
    vm.catch_up(answerer).map(|()| transcript)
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
const DATE: Duration = Duration::from_secs(1_767_268_800);
/// The time between two exchanges, in which rate limits recover and cached entries age.
const INTERVAL: Duration = Duration::from_secs(10);
const TICKS: usize = 3;
const MAX_RESTARTS: usize = 8;
const SPIN_FUEL: u64 = 500_000_000;
const GC_FUEL_PER_BYTE: u64 = 20;
const FIRST_ROUND_FUEL: u64 = 1_000_000_000;
const REPEAT_FUEL: u64 = 100_000_000;
const FUEL_PER_GROWN_BYTE: u64 = 100;
const MAX_REPEAT_FUEL: u64 = 3_000_000_000;
