//! `larder prune` and `larder verify` remove unused and damaged modules from the cache.

use std::{process::ExitCode, time::Duration};

use larder_cache::{Listing, Store};
use serde_json::json;

use crate::{
    cli::output::{Output, exit_code},
    config::NonZeroDuration,
    format::{count, size},
};

#[derive(clap::Args)]
pub(in crate::cli) struct PruneArgs {
    /// Also remove modules that were unused for this long
    #[arg(long, value_name = "DURATION", conflicts_with = "all")]
    unused_for: Option<NonZeroDuration>,

    /// Remove every module that is neither pinned nor in use
    #[arg(long)]
    all: bool,

    #[command(flatten)]
    output: Output,
}

pub(in crate::cli) fn prune(store: &Store, args: &PruneArgs) -> anyhow::Result<ExitCode> {
    let idle =
        if args.all { Some(Duration::ZERO) } else { args.unused_for.map(|duration| duration.0) };
    let removed = store.prune(idle)?;
    for module in &removed {
        args.output.print_module("removed", module)?;
    }
    let freed = size(removed.iter().map(|module| module.size).sum());
    let kept = store.listings()?;
    let kept_bytes = kept.usage().bytes;
    args.output.print_summary(format_args!(
        "removed {} ({freed}), kept {} ({})",
        count(removed.len(), "module"),
        count(kept.usage().modules as usize, "module"),
        size(kept_bytes)
    ))?;

    let limits = store.limits();
    let idle = idle.into_iter().chain(limits.expiry).min();
    let is_due = |listing: &Listing| {
        idle.is_some_and(|idle| listing.last_used.elapsed().unwrap_or_default() >= idle)
    };
    let protected = kept.filter(is_due).count();
    if kept_bytes > limits.max_cache_size {
        let limit = size(limits.max_cache_size);
        args.output
            .print_notice(format_args!("still over the limit of {limit}, since {PROTECTED}"))?;
    } else if protected > 0 {
        let protected = count(protected, "module");
        args.output
            .print_notice(format_args!("{protected} could not be removed, since {PROTECTED}"))?;
    }
    Ok(ExitCode::SUCCESS)
}

pub(in crate::cli) fn verify(store: &Store, output: Output) -> anyhow::Result<ExitCode> {
    let found = store.verify()?;
    for module in found.intact.iter().filter(|_| output.json) {
        output.print_module("intact", module)?;
    }
    for module in &found.damaged {
        output.print_module("damaged", module)?;
    }
    if found.damaged_records > 0 {
        let line = json!({"status": "damaged", "records": found.damaged_records});
        output.print_result(
            &line,
            format_args!("damaged: {}", count(found.damaged_records, "record")),
        )?;
    }
    for detail in &found.unreadable {
        output.print_result(&json!({"status": "unreadable", "detail": detail}), detail)?;
    }
    let is_intact = found.damaged.is_empty() && found.damaged_records == 0;
    let mut summary =
        format!("{} intact, {} damaged", count(found.intact.len(), "module"), found.damaged.len());
    if found.damaged_records > 0 {
        summary += &format!(", and {}", count(found.damaged_records, "damaged record"));
    }
    if !found.unreadable.is_empty() {
        summary +=
            &format!("; {} could not be read and stayed", count(found.unreadable.len(), "file"));
    }
    if found.damaged.iter().any(|module| module.path.exists()) {
        summary += "; the cache is read-only, so what is damaged stays there, but is never served";
    } else if !is_intact {
        summary += "; what was damaged has to be pulled or imported again";
    } else if found.intact.is_empty() && found.unreadable.is_empty() {
        summary += "; the cache is empty, so check cacheDir if it should not be";
    }
    output.print_summary(summary)?;
    Ok(exit_code(is_intact && found.unreadable.is_empty()))
}

const PROTECTED: &str =
    "modules that are pinned, held for a plugin or used in the last minute stay";
