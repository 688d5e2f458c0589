//! `remove` and `unpin`, which name what they act on by URL or by digest.

use std::process::ExitCode;

use larder_cache::{Digest, Entry, Listing, Store};
use larder_fetcher::{Code, Source};
use serde_json::json;

use super::output::{Output, exit_code};
use crate::{wire::Problem, words::SHORT_DIGEST};

#[derive(clap::Args)]
pub(super) struct Args {
    /// A URL, or the digest of a module, manifest or index; the first 12 digits will do
    #[arg(value_name = "URL|DIGEST", required = true)]
    targets: Vec<String>,

    #[command(flatten)]
    output: Output,
}

/// A module, and the entry by which it was named, if it was named by URL.
type Match<'a> = (&'a Listing, Option<&'a Entry>);

pub(super) fn remove(store: &Store, args: &Args) -> anyhow::Result<ExitCode> {
    for_each_match(store, args, |(listing, entry)| {
        let gone = match entry {
            Some(entry) => {
                let line = json!({"status": "forgotten", "url": entry.label});
                let gone = store.forget(entry)?;
                args.output.result(&line, format_args!("forgot {}", entry.label))?;
                gone
            }
            None => store.remove(&listing.module.digest).map(|()| true)?,
        };
        if gone {
            args.output.module("removed", &listing.module)?;
        }
        Ok(())
    })
}

pub(super) fn unpin(store: &Store, args: &Args) -> anyhow::Result<ExitCode> {
    for_each_match(store, args, |(listing, _)| {
        store.unpin(&listing.module.digest)?;
        Ok(args.output.module("unpinned", &listing.module)?)
    })
}

fn for_each_match(
    store: &Store,
    args: &Args,
    act: impl Fn(Match<'_>) -> anyhow::Result<()>,
) -> anyhow::Result<ExitCode> {
    let listings = store.list()?;
    let mut succeeded = true;
    for target in &args.targets {
        match find(&listings, target.trim()) {
            Ok(matches) => matches.into_iter().try_for_each(&act)?,
            Err(problem) => {
                succeeded = false;
                args.output.problem(&problem.about(Source::redact(target)))?;
            }
        }
    }
    Ok(exit_code(succeeded))
}

fn find<'a>(listings: &'a [Listing], target: &str) -> Result<Vec<Match<'a>>, Problem> {
    let lower = target.to_ascii_lowercase();
    let digits = lower.strip_prefix("sha256:").unwrap_or(&lower);
    let matches =
        if digits.len() >= SHORT_DIGEST && digits.bytes().all(|byte| byte.is_ascii_hexdigit()) {
            let matches = by_digest(listings, digits);
            if matches.len() > 1 {
                return Err(Problem::new(
                    Code::InvalidRequest,
                    "several modules match; give the whole digest",
                ));
            }
            matches
        } else {
            let source: Source = target.parse()?;
            let entries = listings
                .iter()
                .flat_map(|listing| listing.entries.iter().map(move |entry| (listing, entry)));
            // A URL with a secret can also be given as `list` shows it.
            let named =
                entries.filter(|(_, entry)| entry.is_of(source.name()) || entry.label == target);
            match (
                named.map(|(listing, entry)| (listing, Some(entry))).collect::<Vec<_>>(),
                lower.rsplit_once("@sha256:"),
            ) {
                (matches, Some((_, digits))) if matches.is_empty() => by_digest(listings, digits),
                (matches, _) => matches,
            }
        };
    if matches.is_empty() {
        return Err(Problem::new(
            Code::NotCached,
            "it is not in the cache; `larder list` shows what is",
        ));
    }
    Ok(matches)
}

fn by_digest<'a>(listings: &'a [Listing], digits: &str) -> Vec<Match<'a>> {
    let fits = |digest: Digest| digest.hex().starts_with(digits);
    let has_it = |listing: &&Listing| {
        fits(listing.module.digest)
            || listing
                .entries
                .iter()
                .flat_map(|entry| [entry.manifest, entry.index])
                .flatten()
                .any(fits)
    };
    listings.iter().filter(has_it).map(|listing| (listing, None)).collect()
}
