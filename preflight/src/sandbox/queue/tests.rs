//! Tests the queue on a simulated clock.

use super::*;

const TICK: Duration = Duration::from_millis(100);
const TIMEOUT: Duration = Duration::from_secs(30);

/// All times are in ticks.
#[derive(Clone, Copy)]
struct Job {
    arrives: u32,
    compiles: u32,
    runs: u32,
}

/// A healthy plugin of the size that the Go SDK produces.
const HEALTHY: Job = Job { arrives: 0, compiles: 5, runs: 2 };
const SPINNING: Job = Job { arrives: 0, compiles: 0, runs: 300 };

#[derive(Default)]
struct Trial {
    place: Option<oneshot::Receiver<Permit>>,
    permit: Option<Permit>,
    usage: CpuUsage,
    ended: Option<u32>,
}

/// For each job, the ticks from its arrival to its end, and the time that it wasted.
fn simulate(permits: usize, jobs: &[Job]) -> Vec<(u32, Duration)> {
    let queue = Queue::new(permits);
    let mut trials: Vec<_> = jobs.iter().map(|_| Trial::default()).collect();
    for now in 0..20_000 {
        for (job, trial) in jobs.iter().zip(&mut trials) {
            if now == job.arrives {
                trial.place = Some(queue.join(Duration::ZERO));
            }
            if let Some(Ok(permit)) = trial.place.as_mut().map(oneshot::Receiver::try_recv) {
                (trial.place, trial.permit) = (None, Some(permit));
            }
        }
        assert!(trials.iter().filter(|trial| trial.permit.is_some()).count() <= permits);
        for (job, Trial { place, permit, usage, ended }) in jobs.iter().zip(&mut trials) {
            let Some(held) = permit else { continue };
            usage.used += TICK;
            usage.compile_time = Some(TICK * job.compiles).filter(|time| *time <= usage.used);
            if usage.used >= TICK * (job.compiles + job.runs) {
                (*permit, *ended) = (None, Some(now + 1 - job.arrives));
            } else if usage.may_be_preempted(TIMEOUT) && held.should_yield(usage.used) {
                usage.restart();
                *permit = None;
                *place = Some(queue.join(usage.longest_run));
            }
        }
        if trials.iter().all(|trial| trial.ended.is_some()) {
            break;
        }
    }
    trials
        .iter()
        .map(|trial| (trial.ended.expect("every trial ends"), trial.usage.wasted))
        .collect()
}

#[test]
fn healthy_trials_are_never_run_twice_even_on_a_slow_machine() {
    for job in [HEALTHY, Job { compiles: 45, runs: 20, ..HEALTHY }] {
        assert!(simulate(1, &[job; 80]).iter().all(|(_, wasted)| wasted.is_zero()));
    }
}

#[test]
fn spinning_trials_hardly_delay_a_healthy_one_whenever_it_arrives() {
    for (permits, spinning) in [(1, 1), (1, 6), (4, 9)] {
        for arrives in (0..1500).step_by(37) {
            let mut jobs = vec![SPINNING; spinning];
            jobs.push(Job { arrives, ..HEALTHY });
            let ends = simulate(permits, &jobs);
            let first_runs = if arrives < 60 { 6 * spinning as u32 } else { 6 };
            assert!(ends[spinning].0 <= first_runs + 8, "{permits} {arrives}: {ends:?}");
            assert!(ends.iter().all(|(_, wasted)| *wasted < TIMEOUT * 3), "{ends:?}");
        }
    }
}

#[test]
fn a_slow_compile_ends_under_a_steady_flow_of_new_trials() {
    let mut jobs = vec![Job { compiles: 200, ..HEALTHY }];
    jobs.extend((1..60).map(|index| Job { arrives: index * 100, ..HEALTHY }));
    let (took, wasted) = simulate(1, &jobs)[0];
    assert!(took < 1500 && wasted < TIMEOUT * 4, "{took} {wasted:?}");
}

#[test]
fn each_waiter_preempts_one_run_unless_it_has_left() {
    let queue = Queue::new(2);
    let [mut first, mut second] = [(); 2].map(|()| queue.join(Duration::ZERO).try_recv().unwrap());
    drop(queue.join(Duration::ZERO));
    assert!(!first.should_yield(TIMEOUT));
    let [leaving, mut staying] = [queue.join(Duration::ZERO), queue.join(TIMEOUT)];
    assert!(first.should_yield(TIMEOUT) && !second.should_yield(TIMEOUT));
    drop(first);
    // This waiter leaves without receiving the permit that was sent to it.
    drop(leaving);
    assert!(staying.try_recv().is_ok());
}

#[test]
fn the_number_of_permits_depends_on_memory_and_cores() {
    let permits = |spare: u64, cores| count_permits(spare << 20, 512 << 20, cores);
    assert_eq!(
        [permits(200, 8), permits(1100, 8), permits(9000, 2), permits(9000, 64)],
        [1, 2, 2, 4]
    );
}
