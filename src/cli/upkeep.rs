//! `prune` and `verify`.

use std::{process::ExitCode, time::Duration};

use larder_cache::Store;
use serde_json::json;

use super::output::{Output, exit_code};
use crate::{
    config::Span,
    words::{count, size},
};

#[derive(clap::Args)]
pub(super) struct PruneArgs {
    /// Also remove modules that were unused for this long
    #[arg(long, value_name = "DURATION", conflicts_with = "all")]
    unused_for: Option<Span>,

    /// Remove every module that is neither pinned nor in use
    #[arg(long)]
    all: bool,

    #[command(flatten)]
    output: Output,
}

pub(super) fn prune(store: &Store, args: &PruneArgs) -> anyhow::Result<ExitCode> {
    let idle = if args.all { Some(Duration::ZERO) } else { args.unused_for.map(|span| span.0) };
    let removed = store.prune(idle)?;
    for module in &removed {
        args.output.module("removed", module)?;
    }
    let freed = size(removed.iter().map(|module| module.size).sum());
    let kept = store.usage()?;
    let kept = format!("{} ({})", count(kept.modules as usize, "module"), size(kept.bytes));
    args.output.summary(format_args!(
        "removed {} ({freed}), kept {kept}",
        count(removed.len(), "module")
    ))?;
    Ok(ExitCode::SUCCESS)
}

pub(super) fn verify(store: &Store, output: Output) -> anyhow::Result<ExitCode> {
    let found = store.verify()?;
    for module in found.intact.iter().filter(|_| output.json) {
        output.module("intact", module)?;
    }
    for module in &found.damaged {
        output.module("damaged", module)?;
    }
    if found.damaged_records > 0 {
        let line = json!({"status": "damaged", "records": found.damaged_records});
        output
            .result(&line, format_args!("damaged: {}", count(found.damaged_records, "record")))?;
    }
    let sound = found.damaged.is_empty() && found.damaged_records == 0;
    let outlook =
        if sound { "" } else { "; what was damaged is pulled again when it is next asked for" };
    let intact = count(found.intact.len(), "module");
    output.summary(format_args!("{intact} intact, {} damaged{outlook}", found.damaged.len()))?;
    Ok(exit_code(sound))
}
