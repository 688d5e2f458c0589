//! `larder list` shows the modules in the cache.

use std::process::ExitCode;

use larder_cache::Listing;
use larder_fetcher::Fetcher;
use larder_plugins::text::{SHORT_DIGEST, short_digest};

use crate::{
    cli::output::Output,
    format::{ago, count, size},
    http::api_types::ListedModule,
};

pub(in crate::cli) fn run(fetcher: &Fetcher, output: Output) -> anyhow::Result<ExitCode> {
    let listings = fetcher.store().listings()?;
    let usage = listings.usage();
    if usage.modules > 0 {
        output.print_summary(row(["SHA256", "SIZE", "LAST USED", "PINNED", "URL"]))?;
    }
    for listing in listings {
        let listed = ListedModule::new(fetcher, &listing);
        output.print_result(&listed, rows(&listing, &listed))?;
    }
    let limit = size(fetcher.store().limits().max_cache_size);
    output.print_summary(format_args!(
        "{}, {} of {limit}",
        count(usage.modules as usize, "module"),
        size(usage.bytes)
    ))?;
    Ok(ExitCode::SUCCESS)
}

fn rows(listing: &Listing, listed: &ListedModule) -> String {
    let mut urls = listed.sources.iter().flat_map(|source| {
        [source.url.clone()]
            .into_iter()
            .chain(source.describe_trust().map(|trust| format!("  {trust}")))
    });
    let first = row([
        short_digest(&listing.module.digest.hex()),
        &size(listing.module.size),
        &ago(listing.last_used),
        if listing.pinned {
            "yes"
        } else if listing.held {
            "plugin"
        } else {
            "no"
        },
        urls.next().as_deref().unwrap_or("(no URL leads to it any more)"),
    ]);
    urls.fold(first, |rows, url| rows + "\n" + &row(["", "", "", "", &url]))
}

fn row([digest, size, used, pinned, url]: [&str; 5]) -> String {
    format!("{digest:<SHORT_DIGEST$}  {size:>10}  {used:<9}  {pinned:<6}  {url}")
}
