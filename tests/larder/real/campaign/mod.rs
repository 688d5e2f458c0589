//! The fault campaign: mixes faults and kills under real Envoy's traffic. The manual's page on
//! reliability describes it, and `scripts/campaign` runs it for longer.

mod cache_limits;
mod disk;
mod faults;
mod kills;
mod pulls;
mod relay;
mod releases;
mod rollouts;
mod slow_trials;
mod soak;
mod system;
mod traffic;

use std::{
    env,
    time::{Duration, Instant},
};

use larder_testkit::eventually;

use self::{kills::Kills, soak::Gauges, system::TestSystem};
use crate::*;

#[test]
#[ignore = "needs Envoy, strace and unshare: run scripts/test"]
fn only_good_modules_are_served_under_mixed_faults_and_kills() {
    if !disk::is_in_own_namespace() {
        return disk::rerun_in_own_namespace();
    }
    let seed = setting("CAMPAIGN_SEED").unwrap_or(1);
    let soak = setting("CAMPAIGN_MINUTES").map(|minutes| Duration::from_secs(60 * minutes));
    // A soak watches one process, so it kills only `warm`.
    let mut kills = Kills::new(soak.is_none());
    let least_kills = setting("CAMPAIGN_KILLS").unwrap_or(0);

    let (mut system, mut gauges, started) =
        (TestSystem::new(seed), Gauges::default(), Instant::now());
    let mut faults = faults::FaultSchedule::default();
    while !(kills.has_covered_essential_steps() && faults.has_injected_all())
        || kills.count() < least_kills
        || soak.is_some_and(|soak| started.elapsed() < soak)
    {
        system.begin_round();
        // Kill before the faults, while commits can succeed, so that the kills reach every step.
        (0..3).for_each(|_| kills.kill_at_next_step(&mut system));
        for _ in 0..3 {
            faults.inject_next(&mut system);
            system.do_normal_work();
        }
        kills.kill_at_random_moment(&mut system);
        system.do_normal_work();
        system.recover();
        gauges.read(&system);
    }
    println!("seed {seed}, {} s", started.elapsed().as_secs());
    faults.report();
    kills.report();
    system.report();
    if soak.is_some() {
        gauges.assert_flat();
    }
}

fn measured_binary() -> String {
    env::var("MEASURED_BINARY").unwrap_or(env!("CARGO_BIN_EXE_larder").into())
}

pub(super) fn setting(name: &str) -> Option<u64> {
    env::var(name).ok().map(|value| value.parse().expect(name))
}
