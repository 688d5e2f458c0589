use std::process::ExitCode;

use larder_cache::{Listing, Store};

use super::output::Output;
use crate::{
    wire::Listed,
    words::{SHORT_DIGEST, ago, count, short, size},
};

pub(super) fn run(store: &Store, output: Output) -> anyhow::Result<ExitCode> {
    let listings = store.list()?;
    if !listings.is_empty() {
        output.summary(row(["SHA256", "SIZE", "LAST USED", "PINNED", "URL"]))?;
    }
    for listing in &listings {
        output.result(&Listed::from(listing), rows(listing))?;
    }
    let bytes = listings.iter().map(|listing| listing.module.size).sum();
    let limit = size(store.limits().max_cache_size);
    output.summary(format_args!(
        "{}, {} of {limit}",
        count(listings.len(), "module"),
        size(bytes)
    ))?;
    Ok(ExitCode::SUCCESS)
}

fn rows(listing: &Listing) -> String {
    let mut urls = listing.entries.iter().map(|entry| entry.label.as_str());
    let first = row([
        short(&listing.module.digest.hex()),
        &size(listing.module.size),
        &ago(listing.last_used),
        if listing.pinned {
            "yes"
        } else if listing.held {
            "plugin"
        } else {
            "no"
        },
        urls.next().unwrap_or("(replaced by a newer version)"),
    ]);
    urls.fold(first, |rows, url| rows + "\n" + &row(["", "", "", "", url]))
}

fn row([digest, size, used, pinned, url]: [&str; 5]) -> String {
    format!("{digest:<SHORT_DIGEST$}  {size:>10}  {used:<9}  {pinned:<6}  {url}")
}
