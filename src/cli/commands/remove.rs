//! `larder remove` and `larder unpin` act on modules that are named by URL or by digest.

use std::{collections::HashSet, process::ExitCode};

use larder_cache::{Digest, DigestPrefix, Entry, Listing, Store};
use larder_fetcher::{Code, Source};
use serde_json::json;

use crate::{
    cli::output::{Output, exit_code, print_to_stderr},
    http::api_types::Problem,
};

#[derive(clap::Args)]
pub(in crate::cli) struct Args {
    /// A URL, or the digest of a module, manifest or index; the first 12 digits will do
    #[arg(value_name = "URL|DIGEST", required = true)]
    targets: Vec<String>,

    #[command(flatten)]
    output: Output,
}

/// A module, and the entry by which it was named, if it was named by URL.
type Match<'a> = (&'a Listing, Option<&'a Entry>);

pub(in crate::cli) fn remove(store: &Store, args: &Args) -> anyhow::Result<ExitCode> {
    // Several targets may name the same module or entry, which can be removed only once.
    let (mut removed, mut forgotten) = (HashSet::new(), Vec::new());
    for_each_match(store, args, |(Listing { module, held, .. }, entry)| {
        let is_gone = match entry {
            _ if removed.contains(&module.digest) => false,
            Some(entry) if forgotten.contains(entry) => false,
            Some(entry) => {
                let is_gone = store.forget(entry)?;
                forgotten.push(entry.clone());
                let line = json!({"status": "forgotten", "url": entry.label});
                args.output.print_result(&line, format_args!("forgot {}", entry.label))?;
                is_gone
            }
            None => store.remove(&module.digest).map(|()| true)?,
        };
        if is_gone {
            removed.insert(module.digest);
            args.output.print_module("removed", module)?;
            if *held {
                print_to_stderr(format_args!(
                    "warning: {}: a sidecar holds it for a plugin, and may pull it again; \
                     denyDigests keeps it out",
                    module.digest
                ));
            }
        }
        Ok(None)
    })
}

pub(in crate::cli) fn unpin(store: &Store, args: &Args) -> anyhow::Result<ExitCode> {
    let mut unpinned = HashSet::new();
    for_each_match(store, args, |(Listing { module, .. }, _)| {
        if store.unpin(&module.digest)? {
            unpinned.insert(module.digest);
            args.output.print_module("unpinned", module)?;
        }
        Ok((!unpinned.contains(&module.digest)).then(|| {
            Problem::new(Code::InvalidRequest, "it is not pinned; `larder list` shows what is")
        }))
    })
}

/// Calls `action` for each module that the targets name. `action` returns a problem if it could not
/// do its work.
fn for_each_match(
    store: &Store,
    args: &Args,
    mut action: impl FnMut(Match<'_>) -> anyhow::Result<Option<Problem>>,
) -> anyhow::Result<ExitCode> {
    let listings = store.list()?;
    // All targets are looked up first, since acting on one changes what another would find.
    let found: Vec<_> = (args.targets.iter())
        .map(|target| find(store, &listings, target.trim()))
        .collect::<Result<_, _>>()?;
    let mut succeeded = true;
    for (target, found) in args.targets.iter().zip(found) {
        let problems = match found {
            Ok(matches) => matches.into_iter().map(&mut action).collect::<Result<_, _>>()?,
            Err(problem) => vec![Some(problem)],
        };
        for problem in problems.into_iter().flatten() {
            succeeded = false;
            args.output.print_problem(&problem.with_url(Source::redact(target)))?;
        }
    }
    Ok(exit_code(succeeded))
}

/// Finds the modules that `target` names. The inner error concerns this target alone.
fn find<'a>(
    store: &Store,
    listings: &'a [Listing],
    target: &str,
) -> Result<Result<Vec<Match<'a>>, Problem>, larder_cache::Error> {
    let named = by_url(listings, target);
    let lower = target.to_ascii_lowercase();
    let digits = lower.rsplit_once("@sha256:").map_or(lower.as_str(), |(_, digits)| digits);
    let modules: Vec<Digest> = match (digits.parse::<DigestPrefix>(), named) {
        (_, Ok(named)) if !named.is_empty() => return Ok(Ok(named)),
        (Ok(prefix), _) => store.find(&prefix)?,
        (Err(error), _) if is_meant_as_digest(&lower) => {
            return Ok(Err(Problem::new(Code::InvalidRequest, error.to_string())));
        }
        (Err(_), Err(problem)) => return Ok(Err(problem)),
        (Err(_), Ok(_)) => Vec::new(),
    };
    let listed = listings.iter().filter(|listing| modules.contains(&listing.module.digest));
    Ok(match listed.collect::<Vec<_>>()[..] {
        [] => Err(Problem::new(
            Code::NotCached,
            "it is not in the cache; `larder list` shows what is",
        )),
        [listing] => Ok(vec![(listing, None)]),
        _ => Err(Problem::new(
            Code::InvalidRequest,
            "several modules match; give the whole digest of one module",
        )),
    })
}

fn by_url<'a>(listings: &'a [Listing], target: &str) -> Result<Vec<Match<'a>>, Problem> {
    let source: Source = target.parse()?;
    let entries = listings
        .iter()
        .flat_map(|listing| listing.entries.iter().map(move |entry| (listing, entry)));
    // A URL with a secret can also be given as `list` shows it.
    let named = entries.filter(|(_, entry)| entry.is_of(source.name()) || entry.label == target);
    Ok(named.map(|(listing, entry)| (listing, Some(entry))).collect())
}

/// Recognises a digest that is too short. It may still be the start of a cached module's digest, so
/// "not in the cache" could be untrue.
fn is_meant_as_digest(lower: &str) -> bool {
    lower.starts_with("sha256:") || lower.bytes().all(|byte| byte.is_ascii_hexdigit())
}
