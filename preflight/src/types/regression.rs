//! Compares what two versions did with each series of exchanges.
//!
//! Holding back a good release is worse than missing a bad one, so every rule needs clear evidence
//! from both versions. No report is a regression against itself.

use std::fmt;

use bytesize::ByteSize;

use super::{
    Report,
    behaviour::{Behaviour, ExchangeRecord, FailureKind, KeySearch, MemoryTrend, Overlap},
};

/// How a candidate does worse than the running version. It prints as one line, which names the
/// exchange and what each version did.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Regression(String);

impl fmt::Display for Regression {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// Finds a trap, a hang, a spin, a mix-up, a leak or a far higher cost that only the candidate has.
/// With `compares_answers`, which is for versions with the same settings and no tests, it also finds
/// answers that flip wholesale. Both reports come from [`Runner::trial`](crate::Runner::trial), and
/// nothing is found unless both trials got through to traffic.
pub fn find_regression(
    running: &Report,
    candidate: &Report,
    compares_answers: bool,
) -> Option<Regression> {
    let versions = |running, candidate| Versions { running, candidate };
    let configured = (running.configured.as_ref().zip(candidate.configured.as_ref()))
        .filter(|(old, new)| old.configuration == new.configuration);
    let mut series = vec![
        versions(&running.behaviour, &candidate.behaviour),
        versions(&running.behaviour_in_tests, &candidate.behaviour_in_tests),
    ];
    series.extend(configured.map(|(old, new)| versions(&old.behaviour, &new.behaviour)));
    let lost_key = || {
        let searches = configured.map(|(old, new)| (old.key_search, new.key_search));
        (searches == Some((KeySearch::Found, KeySearch::NotFound)))
            .then(|| Regression(LOST_KEY.into()))
    };
    (series.iter().find_map(Versions::new_failure))
        .or_else(|| series.iter().find_map(Versions::new_mix_up))
        .or_else(|| compares_answers.then(|| series[0].flipped_answers().or_else(lost_key))?)
        .or_else(|| series.iter().find_map(Versions::new_leak))
        .or_else(|| series.iter().find_map(Versions::higher_cost))
}

struct Versions<'a> {
    running: &'a Behaviour,
    candidate: &'a Behaviour,
}

impl Versions<'_> {
    /// The running version's record and the candidate's, for each exchange that both were sent.
    fn pairs(&self) -> impl Iterator<Item = (&ExchangeRecord, &ExchangeRecord)> {
        self.candidate.exchanges.iter().filter_map(|new| {
            let old = self.running.exchanges.iter().find(|old| old.name == new.name)?;
            (old.runs > 0 && new.runs > 0).then_some((old, new))
        })
    }

    fn new_failure(&self) -> Option<Regression> {
        self.pairs().find_map(|(old, new)| {
            let failure = new.failure.as_ref().filter(|_| old.failure.is_none())?;
            let mut alike = self.running.failures().filter(|(_, it)| it.kind == failure.kind);
            let is_new = match failure.after {
                Some(sent) => sent <= self.running.sent && alike.next().is_none(),
                None => alike.all(|(_, it)| it.after.is_none()),
            };
            // Both may be close to the limit of fuel, or be waiting for the same thing.
            let is_clear = match failure.kind {
                FailureKind::Trap => true,
                FailureKind::Hang => old.finished > 0,
                FailureKind::Spin => old.cost.is_none_or(|cost| cost < FAR_FROM_SPINNING),
            };
            (is_new && is_clear).then(|| regression(new, failure, answer(old)))
        })
    }

    fn new_mix_up(&self) -> Option<Regression> {
        if self.running.exchanges.iter().any(|old| old.overlap.mix_up().is_some()) {
            return None;
        }
        self.pairs().find_map(|(old, new)| {
            // The running version may have the same fault, in a pair that its trial did not reach.
            let had_same_pair = match (&old.overlap, &new.overlap) {
                (Overlap::KeptApart { turns }, Overlap::MixedUp { with, turn }) => {
                    turns >= turn && self.running.exchanges.iter().any(|it| it.name == *with)
                }
                _ => false,
            };
            let mix_up = new.overlap.mix_up().filter(|_| had_same_pair)?;
            Some(regression(new, mix_up, "kept requests apart".into()))
        })
    }

    fn flipped_answers(&self) -> Option<Regression> {
        let refusals = flips(self.pairs().collect(), true);
        let bypasses = flips(self.pairs().map(|(old, new)| (new, old)).collect(), false);
        let (old, new, count) = match (refusals.first(), bypasses.first()) {
            (Some(&(old, new)), _) => (old, new, refusals.len()),
            (_, Some(&(new, old))) => (old, new, bypasses.len()),
            _ => return None,
        };
        let others = format!("{}, and {} more exchanges flipped alike", answer(old), count - 1);
        Some(regression(new, answer(new), others))
    }

    fn new_leak(&self) -> Option<Regression> {
        let MemoryTrend::Leaking(bytes) = self.candidate.memory? else { return None };
        let old = match self.running.memory? {
            MemoryTrend::Steady => "kept its memory steady".to_owned(),
            MemoryTrend::Growing(old) | MemoryTrend::Leaking(old) if bytes > old * LEAK_FACTOR => {
                format!("grew by {}", ByteSize(old))
            }
            _ => return None,
        };
        let (_, worst) = self.pairs().max_by_key(|(_, new)| new.growth)?;
        let name = &worst.name;
        Some(Regression(format!(
            "this release leaks about {} with each request, most of all on {name}, where the \
             version before it {old}",
            ByteSize(bytes)
        )))
    }

    fn higher_cost(&self) -> Option<Regression> {
        self.pairs().find_map(|(old, new)| {
            // A single run may include a warm-up. And a version that refused did less of the work.
            let is_comparable = new.finished > 1 && (old.forwarded > 0 || new.forwarded == 0);
            let (before, now) = old.cost.zip(new.cost).filter(|_| is_comparable)?;
            let allowance = FREE_FUEL + FREE_FUEL_PER_BYTE * new.payload;
            (now > before * COST_FACTOR && now > before + allowance).then(|| {
                regression(
                    new,
                    format!("took {} instructions", count(now)),
                    format!("took {}", count(before)),
                )
            })
        })
    }
}

type Pair<'a> = (&'a ExchangeRecord, &'a ExchangeRecord);

/// The pairs in which the first version forwards and the second, stricter one refuses, provided
/// that they amount to a wholesale change.
fn flips(mut pairs: Vec<Pair<'_>>, strict_is_candidate: bool) -> Vec<Pair<'_>> {
    // A version that answers one exchange in two ways goes by a limit, a counter or chance.
    if pairs.iter().any(|(_, strict)| strict.forwarded > 0 && strict.refused > 0) {
        return Vec::new();
    }
    pairs.retain(|(a, b)| a.forwarded + a.refused > 0 && b.forwarded + b.refused > 0);
    let total = pairs.len();
    let forwards_all = pairs.iter().all(|(lenient, _)| lenient.forwarded > 0);
    let refuses_all = pairs.iter().all(|(_, strict)| strict.refused > 0);
    pairs.retain(|(lenient, strict)| lenient.forwarded > 0 && strict.refused > 0);
    let flipped = pairs.len();
    // Fewer will do if the candidate has only one answer left, as when a check is lost.
    let is_uniform = if strict_is_candidate { refuses_all } else { forwards_all };
    let is_wholesale = flipped * 2 > total || is_uniform && flipped * 4 >= total;
    if flipped >= MIN_FLIPS && is_wholesale { pairs } else { Vec::new() }
}

fn regression(record: &ExchangeRecord, new: impl fmt::Display, old: String) -> Regression {
    Regression(format!("on {}, this release {new}, where the version before it {old}", record.name))
}

fn answer(record: &ExchangeRecord) -> String {
    match (record.forwarded, record.refused, record.status) {
        (1.., ..) => "forwarded it".into(),
        (0, 1.., Some(status)) => format!("refused it with {status}"),
        (0, 1.., None) => "refused it".into(),
        (0, 0, _) => "did not".into(),
    }
}

fn count(number: u64) -> String {
    match number {
        ..1_000_000 => format!("{} thousand", number.div_ceil(1000)),
        _ => format!("{:.1} million", number as f64 / 1e6),
    }
}

const LOST_KEY: &str = "this release refused every text of its configuration as a key, where the \
    version before it took one";
const MIN_FLIPS: usize = 3;
const LEAK_FACTOR: u64 = 4;
const COST_FACTOR: u64 = 10;
/// About a millisecond in Envoy. A release may always add this much work to a request.
const FREE_FUEL: u64 = 3_000_000;
/// Enough to begin parsing the bodies.
const FREE_FUEL_PER_BYTE: u64 = 1000;
/// A tenth of the fuel at which a plugin is taken to spin.
const FAR_FROM_SPINNING: u64 = 50_000_000;
