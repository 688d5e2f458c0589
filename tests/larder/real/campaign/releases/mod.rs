//! Sends the releases of `testkit/releases` through real Envoy under traffic, and reports what came of
//! each. `scripts/test` builds a few of them, and `scripts/campaign releases` all.

mod requests;
mod site;
mod traffic;

use std::{collections::BTreeMap, sync::Mutex, thread};

use self::site::Site;
use super::*;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Settings {
    Default,
    Tests,
    TestsAndCanary,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Fate {
    /// Envoy never got it.
    Stopped,
    RolledBack,
    Stayed,
}

struct Outcome {
    fate: Fate,
    requests: usize,
    harmed: usize,
    reason: String,
}

struct Release {
    /// Such as `rust/crash-on-an-ipv6-client`.
    name: String,
    path: PathBuf,
}

impl Release {
    /// The first word of the name, which is `good` or what the mistake leads to.
    fn kind(&self) -> &str {
        self.name.split(['/', '-']).nth(1).unwrap()
    }
}

#[test]
#[ignore = "needs Envoy and the built releases: run scripts/test"]
fn bad_releases_go_and_good_ones_stay() {
    let releases = releases();
    let all_settings = [Settings::Default, Settings::Tests, Settings::TestsAndCanary];
    // The releases of one batch follow each other on one site, so they have the same baseline.
    let batches = all_settings.iter().rev().flat_map(|&settings| {
        let batches = releases.chunk_by(|a, b| a.path.parent() == b.path.parent());
        batches.flat_map(|it| it.chunks(BATCH)).map(move |batch| (settings, batch))
    });
    let (batches, outcomes) = (Mutex::new(batches), Mutex::new(BTreeMap::new()));
    let next_batch = || batches.lock().unwrap().next();
    thread::scope(|scope| {
        // A few releases run beside other tests, and must leave the processor to those.
        for _ in 0..SITES.min(releases.len().div_ceil(BATCH)) {
            scope.spawn(|| {
                while let Some((settings, batch)) = next_batch() {
                    run_batch(settings, batch, |release, outcome| {
                        outcomes.lock().unwrap().insert((settings, &release.name), outcome);
                    });
                }
            });
        }
    });
    let outcomes = outcomes.into_inner().unwrap();

    println!("\n| Settings | Releases | Stopped | Rolled back | Stayed | Requests | Harmed |");
    println!("|---|---|---|---|---|---|---|");
    let mut surprises = Vec::new();
    for settings in all_settings {
        for kind in ["crash", "hang", "leak", "slow", "wrong", "good"] {
            let of_kind = releases.iter().filter(|release| release.kind() == kind);
            let found: Vec<_> = of_kind.map(|it| (it, &outcomes[&(settings, &it.name)])).collect();
            let [stopped, rolled_back, stayed] = [Fate::Stopped, Fate::RolledBack, Fate::Stayed]
                .map(|fate| found.iter().filter(|(_, outcome)| outcome.fate == fate).count());
            let requests: usize = found.iter().map(|(_, outcome)| outcome.requests).sum();
            let harmed: usize = found.iter().map(|(_, outcome)| outcome.harmed).sum();
            println!(
                "| {settings:?} | {kind} | {stopped} | {rolled_back} | {stayed} | {requests} | {harmed} |"
            );
            let surprising =
                found.iter().filter(|(it, outcome)| !is_expected(it, settings, outcome));
            surprises.extend(surprising.map(|(it, outcome)| (settings, &it.name, outcome.fate)));
        }
    }
    assert!(surprises.is_empty(), "{surprises:#?}");
}

/// The built releases whose names contain `CAMPAIGN_RELEASES`, or any of its parts between `|`.
fn releases() -> Vec<Release> {
    let dir = PathBuf::from(env::var_os("RELEASES").unwrap());
    let chosen = env::var("CAMPAIGN_RELEASES").unwrap_or_default();
    let release = |path: PathBuf| {
        let name = path.strip_prefix(&dir).unwrap().with_extension("").display().to_string();
        Release { name, path }
    };
    let mut releases: Vec<_> = larder_testkit::files(&dir).into_iter().map(release).collect();
    releases.retain(|it| {
        it.kind() != "baseline" && chosen.split('|').any(|part| it.name.contains(part))
    });
    assert!(!releases.is_empty());
    releases
}

fn run_batch<'a>(settings: Settings, batch: &'a [Release], note: impl Fn(&'a Release, Outcome)) {
    let mut usable = None;
    for release in batch {
        let baseline = release.path.with_file_name("baseline.wasm");
        let mut site = usable.take().unwrap_or_else(|| Site::start(settings, &baseline));
        let outcome = site.try_release(&fs::read(&release.path).unwrap());
        let Outcome { fate, requests, harmed, reason } = &outcome;
        println!(
            "{settings:?} {}: {fate:?}, {harmed} of {requests} harmed. {reason}",
            release.name
        );
        // A site that has met a release may remember it, in its shared data or its count of crashes.
        usable = (*fate == Fate::Stopped).then_some(site);
        note(release, outcome);
    }
}

fn is_expected(release: &Release, settings: Settings, outcome: &Outcome) -> bool {
    let known = GET_THROUGH.iter().any(|(name, most)| *name == release.name && settings <= *most);
    let is_promised =
        settings == Settings::TestsAndCanary || ["crash", "hang", "leak"].contains(&release.kind());
    match release.kind() {
        "good" => outcome.fate == Fate::Stayed,
        _ => outcome.fate != Fate::Stayed || known || !is_promised,
    }
}

/// The releases that miss a goal, with the strictest settings under which they stay. The manual lists
/// them too.
const GET_THROUGH: &[(&str, Settings)] =
    &[("rust/leak-an-audit-line-for-each-valid-token", Settings::Default)];
const SITES: usize = 3;
const BATCH: usize = 8;
