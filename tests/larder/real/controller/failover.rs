//! Replaces the leader again and again, while good and bad releases arrive. `scripts/campaign
//! failovers` runs this for longer.

use std::thread;

use larder_testkit::registry::error;

use super::*;
use crate::{plugins::inconclusive, real::campaign::setting};

#[test]
#[ignore = "needs kube-apiserver and etcd: run scripts/test"]
fn the_record_and_the_gates_only_move_on_to_good_releases_through_failovers() {
    let mut random = fastrand::Rng::with_seed(setting("CAMPAIGN_SEED").unwrap_or(1));
    let cluster = Cluster::start(Auth::None, &[ISTIO]);
    let (registry, mut good) = (&cluster.registry, vec![plugin("0")]);
    let mut replicas = vec![cluster.replica(), cluster.replica()];
    cluster.follow("team/auth", &registry.push("auth:stable", &good[0]), json!({}));
    cluster.await_record("team/auth", &good[0]);
    replicas.iter().for_each(|replica| replica.await_current("team/auth", &good[0]));

    let (rounds, mut recorded, mut pulls) = (setting("CAMPAIGN_ROUNDS").unwrap_or(3), 0, 0);
    for round in 1..=rounds {
        // Returns the position of the recorded release. Each gate has that or the one before it.
        let mut check = |replicas: &[Replica], good: &[Vec<u8>]| {
            let served: Vec<_> = replicas.iter().map(|it| it.current("team/auth")).collect();
            let record = &cluster.get(ISTIO, "team/auth")["metadata"]["annotations"][SERVED];
            let position = good.iter().position(|it| *record == digest(it)).expect("a bad record");
            assert!(position >= recorded, "round {round}: the record went back");
            for module in served {
                let allowed = &good[position.saturating_sub(1)..=position];
                assert!(allowed.contains(&module.unwrap()), "round {round}: another module");
                pulls += 1;
            }
            recorded = position;
            position
        };
        let module = match round % 3 {
            0 => [broken(), inconclusive()][random.usize(..2)].clone(),
            _ => plugin(&round.to_string()),
        };
        good.extend((round % 3 != 0).then(|| module.clone()));
        registry.push("auth:stable", &module);
        // The leader may be about to pull, be in its trial, or have just written the record.
        thread::sleep(Duration::from_millis(random.u64(..1500)));
        let leader = eventually("a replica leads", || {
            replicas.iter().position(|it| it.controller()["leader"] == true)
        });
        let Replica { sidecar, home } = &mut replicas[leader];
        // A leader that is killed cannot hand over its Lease.
        sidecar.process.signal(if round % 2 == 0 { "KILL" } else { "TERM" });
        sidecar.process.wait();
        let keeps_cache = random.bool();
        if keeps_cache {
            registry.tamper("/", |_, _, _| error(503, "UNAVAILABLE", "down"));
        }
        let home = std::mem::replace(home, Home::new(""));
        replicas.remove(leader);
        check(&replicas, &good);
        thread::sleep(Duration::from_millis(random.u64(..1000)));
        registry.stop_tampering();
        replicas.push(if keeps_cache { Replica::start(home) } else { cluster.replica() });
        eventually("a new leader records the newest good release", || {
            thread::sleep(Duration::from_millis(50));
            let has_leader = replicas.iter().any(|it| it.controller()["leader"] == true);
            (check(&replicas, &good) == good.len() - 1 && has_leader).then_some(())
        });
        replicas.iter().for_each(|it| it.await_current("team/auth", good.last().unwrap()));
    }
    println!("{rounds:8} failovers\n{:8} good releases\n{pulls:8} pulls served", good.len() - 1);
}
