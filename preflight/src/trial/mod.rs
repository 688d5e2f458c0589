//! The trial itself: play Envoy's part, and judge what comes of it.

mod allowance;
mod engine;
mod halt;
mod host;
mod journal;
mod sample;
mod script;
mod state;
mod traffic;
mod vm;

use std::time::{Duration, Instant};

use bytesize::ByteSize;
use wasmtime::Module;

pub(crate) use self::engine::THREAD_STACK;
use self::{
    halt::{Blame, Halt},
    sample::Sample,
    script::{Ending, Script},
};
use crate::{
    Kind, Report, Stage, Verdict,
    child::{Finding, Order},
    report::printable,
};

pub(crate) fn compile(bytes: Vec<u8>, order: &Order, deadline: Instant) -> Result<Module, Finding> {
    engine::compile(&bytes, deadline).map_err(|error| {
        let limited = halt::is_out_of_memory(&error);
        let reason = if limited {
            out_of_memory(order.memory)
        } else {
            let cause = printable(&error.root_cause().to_string(), 200);
            format!("the trial's runtime cannot compile it, though the proxy's may: {cause}")
        };
        Finding { report: Report::new(Verdict::Inconclusive, Stage::Start, reason), limited }
    })
}

pub(crate) fn run(module: &Module, order: &Order, progress: &dyn Fn(Stage)) -> Finding {
    let script = Script { module, order, progress };
    let (kind, Ending { result, journal }) = first_run(&script);
    let halt = match result {
        Ok((stage, reason)) => {
            return Finding { report: Report::new(Verdict::Pass, stage, reason), limited: false };
        }
        Err(halt) => halt,
    };

    let (event, blame) = (halt.describe(order), halt.blame());
    let caveat = match blame {
        Blame::Limit | Blame::Trial => Some(String::new()),
        Blame::Plugin => journal.doubts().or_else(|| {
            // Lengths, flags and timing are made up too, and random numbers differ.
            Sample::unlike_the_usual_in(halt.callback)
                .any(|sample| !script.play(kind, sample).is_certain_failure())
                .then(|| ", but not in a second run with other made-up traffic".to_owned())
        }),
    };
    let verdict = if caveat.is_some() { Verdict::Inconclusive } else { Verdict::Fail };
    let mut report = Report::new(verdict, halt.stage, event + &caveat.unwrap_or_default());
    report.logs = journal.into_logs();
    report.backtrace = halt.backtrace();
    Finding { report, limited: blame == Blame::Limit }
}

/// A filter of unknown kind is taken for an HTTP one, unless it shows that it is not.
fn first_run(script: &Script<'_>) -> (Kind, Ending) {
    let play = |kind| (kind, script.play(kind, Sample::USUAL));
    if let Some(kind) = script.order.plugin.kind {
        return play(kind);
    }
    let handles = |prefixes: &[&str]| {
        let mut exports = script.module.exports();
        exports.any(|export| prefixes.iter().any(|prefix| export.name().starts_with(prefix)))
    };
    if !handles(&["proxy_on_new_connection", "proxy_on_downstream", "proxy_on_upstream"]) {
        return play(Kind::Http);
    }
    if !handles(&["proxy_on_request", "proxy_on_response"]) {
        return play(Kind::Network);
    }
    // SDKs export every callback, and panic in all those of the other kind.
    let http = play(Kind::Http);
    if http.1.certainly_failed_in("proxy_on_request_headers") && script.refuses_trailers() {
        let network = play(Kind::Network);
        if !network.1.certainly_failed_in("proxy_on_new_connection") {
            return network;
        }
    }
    http
}

impl Ending {
    fn certain_failure(&self) -> Option<&Halt> {
        let halt = self.result.as_ref().err()?;
        (halt.blame() == Blame::Plugin && self.journal.doubts().is_none()).then_some(halt)
    }

    fn is_certain_failure(&self) -> bool {
        self.certain_failure().is_some()
    }

    fn certainly_failed_in(&self, callback: &str) -> bool {
        self.certain_failure().is_some_and(|halt| halt.callback == callback)
    }
}

pub(crate) fn out_of_memory(limit: u64) -> String {
    format!("it needs more memory than the trial's {} (trialLimits.memory)", ByteSize(limit))
}

pub(crate) fn out_of_time(limit: Duration) -> String {
    format!("it takes longer than the trial's {limit:?} (trialLimits.timeout)")
}

#[cfg(test)]
mod tests;
