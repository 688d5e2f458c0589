//! Decides from the counts of one step whether a canary does worse than its baseline.
//!
//! Envoy assigns requests at random. So if the versions are alike, both have the same share of
//! refusals, errors and slow requests, whatever the clients and the upstream do. A difference counts
//! once it is both too large to ignore and too unlikely to be chance.

use crate::model::Counts;

/// Says how the canary does worse, if the evidence is there. `percent` is its share of requests.
pub(super) fn find_harm(canary: &Counts, baseline: &Counts, percent: u8) -> Option<String> {
    let shares = |count: fn(&Counts) -> u64| {
        [canary, baseline].map(|counts| Share { count: count(counts), of: counts.requests })
    };
    let compare = |what: &str, [new, old]: [Share; 2], is_worse: bool| {
        is_worse.then(|| format!("as a canary it {what} {new} requests, and the baseline {old}"))
    };
    let more = |what: &str, [new, old]: [Share; 2]| compare(what, [new, old], new.exceeds(old));

    // A limit that each VM counts for itself hits the version with more traffic harder. So 429 is
    // left out of the refusals, and counts only against the version with the smaller share.
    let [new, old] =
        [canary, baseline].map(|it| Share { count: it.refused, of: it.requests - it.limited });
    // The canary must be slower than twice a delay more often than the baseline is slower than
    // that delay, so that a small change close to a boundary counts for nothing.
    let slower = || {
        (1..Counts::DELAYS.len()).find_map(|index| {
            let new = Share { count: canary.slower_than[index], of: canary.requests };
            let old = Share { count: baseline.slower_than[index - 1], of: baseline.requests };
            let [short, long] = [index - 1, index].map(|it| Counts::DELAYS[it].as_millis());
            new.exceeds(old).then(|| {
                format!(
                    "as a canary it took over {long} ms for {new} requests, and the baseline over \
                     {short} ms for {old}"
                )
            })
        })
    };
    more_crashes(canary.crashes, baseline.crashes, percent)
        .or_else(|| more("refused", [new, old]))
        .or_else(|| compare("refused only", [new, old], old.exceeds(new)))
        .or_else(|| more("answered 429 to", shares(|it| it.limited)).filter(|_| percent <= 50))
        .or_else(|| more("led to server errors for", shares(|it| it.errors)))
        .or_else(slower)
}

/// Crashes are not sampled, so the canary's part of them is compared with its share of requests.
/// Crashes that come close together count as one, which evens the two counts out. So the canary is
/// allowed at least half.
fn more_crashes(canary: u64, baseline: u64, percent: u8) -> Option<String> {
    let (part, allowed) =
        (Share { count: canary, of: canary + baseline }, f64::from(percent.max(50)) / 100.0);
    let if_alike = canary as f64 * allowed.ln() + baseline as f64 * (1.0 - allowed).ln();
    let is_worse = has_higher_odds(part.rate(), allowed)
        && part.log_likelihood() - if_alike >= MIN_LIKELIHOOD_RATIO.ln();
    is_worse.then(|| format!("as a canary it crashed {canary} times, and the baseline {baseline}"))
}

fn has_higher_odds(high: f64, low: f64) -> bool {
    high * (1.0 - low) >= MIN_ODDS_RATIO * low * (1.0 - high)
}

#[derive(Clone, Copy)]
struct Share {
    count: u64,
    of: u64,
}

impl Share {
    fn exceeds(self, other: Self) -> bool {
        let (high, low) = (self.rate(), other.rate());
        let pooled = Self { count: self.count + other.count, of: self.of + other.of };
        let log_ratio = self.log_likelihood() + other.log_likelihood() - pooled.log_likelihood();
        high - low >= MIN_DIFFERENCE
            && has_higher_odds(high, low)
            && log_ratio >= MIN_LIKELIHOOD_RATIO.ln()
    }

    fn rate(self) -> f64 {
        self.count as f64 / self.of.max(1) as f64
    }

    /// The logarithm of the probability of these requests' outcomes, at the rate that fits best.
    fn log_likelihood(self) -> f64 {
        let outcomes = [self.count, self.of - self.count].into_iter().filter(|count| *count > 0);
        outcomes.map(|count| count as f64 * (count as f64 / self.of as f64).ln()).sum()
    }
}

impl std::fmt::Display for Share {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} of {}", self.count, self.of)
    }
}

const MIN_DIFFERENCE: f64 = 0.01;
const MIN_ODDS_RATIO: f64 = 1.5;
/// The rule is applied again after every few requests, which this high threshold allows for.
const MIN_LIKELIHOOD_RATIO: f64 = 1e6;

#[cfg(test)]
mod tests {
    use super::*;

    /// Sends requests through a 10% canary, and applies the rule after each. `refusals` are the
    /// chances that the canary and the baseline refuse one. Returns the counts at the end of a
    /// canary that was found harmful.
    fn simulate(seed: u64, refusals: [f64; 2], requests: usize) -> Option<Counts> {
        let (mut random, mut counts) = (fastrand::Rng::with_seed(seed), [Counts::default(); 2]);
        (0..requests).find_map(|number| {
            let version = usize::from(random.f64() >= 0.1);
            let is_refused = random.f64() < refusals[version];
            // The upstream fails now and then, and is slow in between.
            let is_failing = number / 100 % 3 == 1;
            counts[version] += Counts {
                requests: 1,
                refused: is_refused.into(),
                errors: (!is_refused && is_failing).into(),
                slower_than: [u64::from(!is_failing && random.bool()); _],
                ..Counts::default()
            };
            find_harm(&counts[0], &counts[1], 10).map(|_| counts[0])
        })
    }

    #[test]
    fn versions_that_are_alike_are_not_told_apart_however_often_the_rule_is_applied() {
        for (seed, rate) in (0..200).zip([0.0, 0.001, 0.05, 0.5, 0.99].into_iter().cycle()) {
            assert_eq!(simulate(seed, [rate; 2], 1000), None, "seed {seed}");
        }
    }

    #[test]
    fn a_lockout_or_a_lost_check_is_found_within_fifty_harmed_requests() {
        for seed in 0..50 {
            for (canary, baseline) in [(1.0, 0.0), (1.0, 0.5), (1.0, 0.9), (0.05, 0.0), (0.0, 0.2)]
            {
                let counts = simulate(seed, [canary, baseline], 20_000).expect("no harm was found");
                let harmed = counts.requests as f64 * f64::abs(canary - baseline);
                assert!(harmed < 50.0, "seed {seed}, {canary} and {baseline}: {counts:?}");
            }
        }
    }

    #[test]
    fn each_measure_counts_only_in_its_direction_and_above_its_size() {
        let of = |change: fn(&mut Counts)| {
            let mut counts = Counts { requests: 100_000, ..Counts::default() };
            change(&mut counts);
            counts
        };
        let clean = of(|_| {});
        let worse: [(fn(&mut Counts), _); _] = [
            (|it| it.crashes = 20, "crashed 20 times, and the baseline 0"),
            (|it| it.limited = 2000, "answered 429 to 2000"),
            (|it| it.errors = 2000, "server errors for 2000"),
            (|it| it.slower_than[..2].fill(2000), "over 100 ms for 2000"),
        ];
        for (change, words) in worse {
            assert!(find_harm(&of(change), &clean, 10).unwrap().contains(words), "{words}");
            assert_eq!(find_harm(&clean, &of(change), 10), None, "{words}");
        }
        assert_eq!(find_harm(&of(|it| it.crashes = 99), &of(|it| it.crashes = 99), 10), None);
        assert_eq!(find_harm(&of(|it| it.limited = 2000), &clean, 60), None);
        assert_eq!(find_harm(&of(|it| it.refused = 900), &clean, 10), None);
        assert_eq!(
            find_harm(&of(|it| it.refused = 55_000), &of(|it| it.refused = 50_000), 10),
            None
        );
        let slower_than = |delays| {
            let mut counts = clean;
            counts.slower_than[..delays].fill(clean.requests);
            counts
        };
        assert_eq!(find_harm(&slower_than(3), &slower_than(2), 10), None);
        assert!(find_harm(&slower_than(4), &slower_than(2), 10).is_some());
        assert_eq!(find_harm(&Counts::default(), &of(|it| it.refused = 100_000), 10), None);
    }
}
