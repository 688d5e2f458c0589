//! The trial: calls a plugin as Envoy would, and turns what happens into a verdict.

mod abort;
mod allocations;
mod cases;
mod clock;
pub(crate) mod cpu_time;
mod engine;
mod host;
mod log;
mod memory_limiter;
mod message;
mod request;
mod shared_data;
mod simulator;
mod state;
mod traffic;
mod vm;

use std::time::Duration;

use bytesize::ByteSize;
use wasmtime::Module;

use self::{
    abort::{Abort, Fault},
    cases::declared::TestRun,
    simulator::{RunRecord, Simulator},
    state::Observations,
    traffic::{pause, sample::SampleTraffic},
};
pub(crate) use self::{
    engine::THREAD_STACK,
    request::{TrialRequest, TrialResult},
};
use crate::types::{Kind, Report, Stage, Verdict, printable};

pub(crate) fn compile(bytes: Vec<u8>, request: &TrialRequest) -> Result<Module, Box<TrialResult>> {
    engine::compile(&bytes).map_err(|error| {
        let hit_limit = abort::is_out_of_memory(&error);
        let reason = if hit_limit {
            out_of_memory(request.memory)
        } else {
            let cause = printable(&error.root_cause().to_string(), 200);
            format!("the trial's runtime cannot compile it, though the proxy's may: {cause}")
        };
        let report = Report::new(Verdict::Inconclusive, Stage::Start, reason);
        Box::new(TrialResult { report, hit_limit })
    })
}

pub(crate) fn run(
    module: &Module,
    request: &TrialRequest,
    progress: &dyn Fn(Stage),
) -> TrialResult {
    let simulator = Simulator { module, request, progress };
    let (kind, record) = first_run(&simulator);
    let first_fuel = record.observations.traffic_fuel;
    let mut result = judge(&simulator, kind, record);
    let Report { verdict, stage, .. } = result.report;
    if stage < Stage::Request || verdict == Verdict::Fail || result.hit_limit {
        return result;
    }
    // The tests also run after an inconclusive request, since such a plugin may yet be published.
    if !request.plugin.tests.is_empty() {
        progress(Stage::Tests);
        add_tests(&mut result, cases::declared::run(&simulator, kind));
    }
    // The built-in exchanges change no verdict, since a plugin may never meet their like. They run
    // after a failed test too: the running version may fail the tests of the release that is
    // compared with it.
    if !result.hit_limit {
        cases::run_series(&simulator, kind, first_fuel, &mut result.report);
    }
    result
}

fn add_tests(TrialResult { report, hit_limit }: &mut TrialResult, run: TestRun) {
    let total = run.results.len();
    let failed: Vec<_> =
        run.results.iter().filter_map(|test| Some((test, test.mismatches.first()?))).collect();
    if let Some((test, mismatch)) = failed.first() {
        let mut reason = format!("the test \"{}\" failed: {mismatch}", printable(&test.name, 200));
        if failed.len() > 1 {
            reason += &format!(" ({} of {total} tests failed)", failed.len());
        }
        if report.verdict == Verdict::Inconclusive {
            reason += &format!("; the trial's own request was inconclusive: {}", report.reason);
        }
        (report.verdict, report.stage, report.reason) = (Verdict::Fail, Stage::Tests, reason);
        (report.logs, report.backtrace) = (test.logs.clone(), run.backtrace);
        *hit_limit = run.hit_limit;
    } else if report.verdict == Verdict::Pass {
        let plural = if total == 1 { "" } else { "s" };
        report.reason = format!("{total} test{plural} passed, and {}", report.reason);
        report.stage = Stage::Tests;
    }
    report.tests = run.results;
}

/// The verdict on the start, the configuration and the first request.
fn judge(simulator: &Simulator<'_>, kind: Kind, record: RunRecord) -> TrialResult {
    let (request, RunRecord { result, mut log, observations }) = (simulator.request, record);
    let abort = match result {
        Ok((stage, reason)) => {
            let (verdict, reason) = verdict_from_observations(simulator, &observations, reason);
            let mut report = Report::new(verdict, stage, reason);
            if verdict != Verdict::Pass {
                report.logs = log.take_logs();
            }
            return TrialResult { report, hit_limit: false };
        }
        Err(abort) => abort,
    };

    let (event, fault) = (abort.describe(request), abort.fault());
    let uncertainty = match fault {
        Fault::Limit | Fault::Trial => Some(String::new()),
        Fault::Plugin => log.simulation_warning().or_else(|| {
            // The traffic's sizes, flags and timing are simulated too, and random numbers vary. So
            // the plugin is at fault only if it also fails with other traffic.
            SampleTraffic::for_retry(&abort)
                .any(|sample| !simulator.run(kind, sample).is_certain_failure())
                .then(|| ", but not in a second run with other made-up traffic".to_owned())
        }),
    };
    let verdict = if uncertainty.is_some() { Verdict::Inconclusive } else { Verdict::Fail };
    let reason = event + uncertainty.as_deref().unwrap_or(abort.consequence(request));
    let mut report = Report::new(verdict, abort.stage, reason);
    report.logs = log.take_logs();
    report.backtrace = abort.backtrace();
    TrialResult { report, hit_limit: fault == Fault::Limit }
}

/// The verdict for a run that was not aborted. `summary` says what happened to its traffic.
fn verdict_from_observations(
    simulator: &Simulator<'_>,
    observations: &Observations,
    summary: String,
) -> (Verdict, String) {
    let TrialRequest { target, plugin, .. } = simulator.request;
    if observations.ignored_traffic
        && simulator.exports_http_and_network_callbacks() == (true, true)
    {
        let reason = "it read its root id and then ignored the traffic, so it would filter nothing: \
            a plugin from the C++ SDK does that under the wrong pluginName or type";
        return (Verdict::Inconclusive, reason.to_owned());
    }
    if observations.did_not_await_answer {
        let warning = "but under allowOnHeadersStopIteration its body callback let the headers go \
            on before its outbound call was answered";
        return (Verdict::Pass, format!("{summary}, {warning}"));
    }
    let Some(callback) = observations.paused_on_headers.filter(|_| pause::is_measured(target))
    else {
        return (Verdict::Pass, summary);
    };
    let without_body = simulator.run(Kind::Http, SampleTraffic::WITHOUT_BODY);
    match (pause::delivers_body(target, plugin), without_body.result) {
        (true, Err(abort)) if abort.is_hang() => {
            (Verdict::Pass, format!("{summary}, but it would hang on a message without a body"))
        }
        // A timer, queue or earlier call could wake the plugin, but it is waiting for the body.
        (false, Ok(_)) if without_body.observations.paused_on_headers != Some(callback) => {
            let advice = pause::advice(target, plugin);
            (Verdict::Inconclusive, format!("{callback} pauses only when a body follows. {advice}"))
        }
        _ => (Verdict::Pass, summary),
    }
}

/// Runs the plugin with the default traffic. A filter of unknown kind is treated as an HTTP filter,
/// unless it behaves like a network filter.
fn first_run(simulator: &Simulator<'_>) -> (Kind, RunRecord) {
    let run_as = |kind| (kind, simulator.run(kind, SampleTraffic::DEFAULT));
    if let Some(kind) = simulator.request.plugin.kind {
        return run_as(kind);
    }
    match simulator.exports_http_and_network_callbacks() {
        (_, false) => return run_as(Kind::Http),
        (false, true) => return run_as(Kind::Network),
        (true, true) => {}
    }
    // SDKs export every callback. Those for the other kind of filter either do nothing or panic.
    let http = run_as(Kind::Http);
    if http.1.observations.ignored_traffic {
        let network = run_as(Kind::Network);
        return if network.1.observations.ignored_traffic { http } else { network };
    }
    if http.1.certainly_failed_in("proxy_on_request_headers") && simulator.traps_on_trailers() {
        let network = run_as(Kind::Network);
        if !network.1.certainly_failed_in("proxy_on_new_connection") {
            return network;
        }
    }
    http
}

impl RunRecord {
    fn certain_failure(&self) -> Option<&Abort> {
        let abort = self.result.as_ref().err()?;
        (abort.fault() == Fault::Plugin && self.log.simulation_warning().is_none()).then_some(abort)
    }

    fn is_certain_failure(&self) -> bool {
        self.certain_failure().is_some()
    }

    fn certainly_failed_in(&self, callback: &str) -> bool {
        self.certain_failure().is_some_and(|abort| abort.callback == callback)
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
