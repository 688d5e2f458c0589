//! What follows the first request: a plugin's declared tests, and the series of exchanges by which
//! two versions are compared.

mod built_in;
mod case;
mod configured;
pub(super) mod declared;
mod expectations;
mod growth;
mod key_search;
mod mix_ups;
mod rounds;
#[cfg(test)]
mod tests;

use std::time::SystemTime;

use super::simulator::Simulator;
use crate::types::{Kind, Report};

/// Records what the plugin does with each series. `first_fuel` is what its first request used.
pub(super) fn run_series(
    simulator: &Simulator<'_>,
    kind: Kind,
    first_fuel: u64,
    report: &mut Report,
) {
    report.behaviour = rounds::run(simulator, built_in::exchanges(kind), rounds::DATE, first_fuel);
    if kind != Kind::Http {
        return;
    }
    let tests = || simulator.request.plugin.tests.iter().map(declared::case);
    // Their tokens are valid today.
    let date = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    if !simulator.request.plugin.tests.is_empty() {
        let cases = [built_in::ticks()].into_iter().chain(tests());
        report.behaviour_in_tests = rounds::run(simulator, cases.collect(), date, first_fuel);
    }
    report.configured = configured::run(simulator, first_fuel).map(Box::new);
    let records_after_ticks = report.behaviour_in_tests.exchanges.iter_mut().skip(1);
    for (record, overlap) in
        records_after_ticks.zip(mix_ups::run(simulator, tests().collect(), date))
    {
        record.overlap = overlap;
    }
}
