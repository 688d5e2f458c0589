//! The trial itself: play Envoy's part, and judge what comes of it.

mod allowance;
mod engine;
mod halt;
mod host;
mod journal;
mod pause;
mod sample;
mod script;
mod shared_data;
mod state;
mod traffic;
mod vm;

use std::time::Duration;

use bytesize::ByteSize;
use wasmtime::Module;

pub(crate) use self::engine::THREAD_STACK;
use self::{
    halt::{Blame, Halt},
    sample::Sample,
    script::{Ending, Script},
    state::Conduct,
};
use crate::{
    Kind, Report, Stage, Verdict,
    child::{Finding, Order},
    report::printable,
};

pub(crate) fn compile(bytes: Vec<u8>, order: &Order) -> Result<Module, Finding> {
    engine::compile(&bytes).map_err(|error| {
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
    let (kind, Ending { result, journal, conduct }) = first_run(&script);
    let halt = match result {
        Ok((stage, reason)) => {
            let (verdict, reason) = judge_conduct(&script, &conduct, reason);
            let mut report = Report::new(verdict, stage, reason);
            if verdict != Verdict::Pass {
                report.logs = journal.into_logs();
            }
            return Finding { report, limited: false };
        }
        Err(halt) => halt,
    };

    let (event, blame) = (halt.describe(order), halt.blame());
    let caveat = match blame {
        Blame::Limit | Blame::Trial => Some(String::new()),
        Blame::Plugin => journal.doubts().or_else(|| {
            // Lengths, flags and timing are made up too, and random numbers differ.
            Sample::to_repeat(&halt)
                .any(|sample| !script.play(kind, sample).is_certain_failure())
                .then(|| ", but not in a second run with other made-up traffic".to_owned())
        }),
    };
    let verdict = if caveat.is_some() { Verdict::Inconclusive } else { Verdict::Fail };
    let reason = event + caveat.as_deref().unwrap_or(halt.consequence(order));
    let mut report = Report::new(verdict, halt.stage, reason);
    report.logs = journal.into_logs();
    report.backtrace = halt.backtrace();
    Finding { report, limited: blame == Blame::Limit }
}

/// For a run in which nothing failed. `story` tells what became of its traffic.
fn judge_conduct(script: &Script<'_>, conduct: &Conduct, story: String) -> (Verdict, String) {
    let Order { target, plugin, .. } = script.order;
    if conduct.ignored_traffic && script.handles() == (true, true) {
        let reason = "it read its root id and then ignored the traffic, so it would filter nothing: \
            a plugin from the C++ SDK does that under the wrong pluginName or type";
        return (Verdict::Inconclusive, reason.to_owned());
    }
    if conduct.did_not_await_answer {
        let warning = "but under allowOnHeadersStopIteration its body callback let the headers go \
            on before its outbound call was answered";
        return (Verdict::Pass, format!("{story}, {warning}"));
    }
    let Some(callback) = conduct.paused_on_headers.filter(|_| pause::is_measured(target)) else {
        return (Verdict::Pass, story);
    };
    let without_body = script.play(Kind::Http, Sample::WITHOUT_BODY);
    match (pause::delivers_body(target, plugin), without_body.result) {
        (true, Err(halt)) if halt.is_hang() => {
            (Verdict::Pass, format!("{story}, but it would hang on a message without a body"))
        }
        // It has a timer, a queue or an earlier call, but that is not what it waits for.
        (false, Ok(_)) if without_body.conduct.paused_on_headers != Some(callback) => {
            let advice = pause::advice(target, plugin);
            (Verdict::Inconclusive, format!("{callback} pauses only when a body follows. {advice}"))
        }
        _ => (Verdict::Pass, story),
    }
}

/// A filter of unknown kind is taken for an HTTP one, unless it shows that it is not.
fn first_run(script: &Script<'_>) -> (Kind, Ending) {
    let play = |kind| (kind, script.play(kind, Sample::USUAL));
    if let Some(kind) = script.order.plugin.kind {
        return play(kind);
    }
    match script.handles() {
        (_, false) => return play(Kind::Http),
        (false, true) => return play(Kind::Network),
        (true, true) => {}
    }
    // SDKs export every callback, and either ignore those of the other kind or panic in them.
    let http = play(Kind::Http);
    if http.1.conduct.ignored_traffic {
        let network = play(Kind::Network);
        return if network.1.conduct.ignored_traffic { http } else { network };
    }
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
