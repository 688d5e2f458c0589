//! Mixes faults under real Envoy's traffic. `docs/reliability.md` says what it does and checks,
//! and `scripts/campaign` runs it for longer.

mod cache_limits;
mod disk;
mod faults;
mod kills;
mod pulls;
mod relay;
mod slow_trials;
mod soak;
mod witness;
mod world;

use std::{
    env,
    time::{Duration, Instant},
};

use larder_testkit::eventually;

use self::{kills::Kills, soak::Gauges, world::World};
use crate::*;

#[test]
#[ignore = "needs Envoy, strace and unshare: run scripts/test"]
fn every_promise_holds_under_mixed_faults() {
    if !disk::is_in_own_namespace() {
        return disk::rerun_in_own_namespace();
    }
    let setting = |name| env::var(name).ok().map(|value| value.parse::<u64>().expect(name));
    let seed = setting("CAMPAIGN_SEED").unwrap_or(1);
    let soak = setting("CAMPAIGN_MINUTES").map(|minutes| Duration::from_secs(60 * minutes));
    // A soak watches one process, so it kills only `warm`.
    let mut kills = Kills::new(soak.is_none());
    let least_kills = setting("CAMPAIGN_KILLS").unwrap_or(0);

    let (mut world, mut gauges, started) = (World::new(seed), Gauges::default(), Instant::now());
    let mut faults = faults::Deck::default();
    while !(kills.has_been_everywhere() && faults.has_been_through())
        || kills.count() < least_kills
        || soak.is_some_and(|soak| started.elapsed() < soak)
    {
        world.begin_round();
        // First while commits can succeed, so that the kills reach every step.
        (0..3).for_each(|_| kills.strike(&mut world));
        for _ in 0..3 {
            faults.deal(&mut world);
            world.go_about_business();
        }
        kills.strike_anywhere(&mut world);
        world.go_about_business();
        world.recover();
        gauges.read(&world);
    }
    println!("seed {seed}, {} s", started.elapsed().as_secs());
    faults.report();
    kills.report();
    world.report();
    if soak.is_some() {
        gauges.assert_flat();
    }
}
