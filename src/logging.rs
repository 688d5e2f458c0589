//! Sets up the log, which goes to stderr.

use std::str::FromStr;

use tracing::level_filters::LevelFilter;
use tracing_subscriber::{
    Layer, filter::Targets, fmt, layer::SubscriberExt, util::SubscriberInitExt,
};

#[derive(Clone, Copy, Default)]
pub(crate) enum Format {
    #[default]
    Text,
    Json,
}

impl FromStr for Format {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.trim().to_ascii_lowercase().as_str() {
            "text" => Ok(Self::Text),
            "json" => Ok(Self::Json),
            _ => Err("a log format is text or json"),
        }
    }
}

/// Only this project's crates may log, since others would log URLs that contain secrets.
pub(crate) fn init(level: Option<LevelFilter>, format: Format, is_serving: bool) {
    let own_crates =
        |level| Targets::new().with_targets([("larder", level), ("wasm_larder", level)]);
    let filter = match level {
        Some(level) => own_crates(level),
        None if is_serving => own_crates(LevelFilter::INFO),
        // Commands print failed pulls and plugins themselves, so the log would repeat them.
        None => own_crates(LevelFilter::WARN).with_targets(
            ["larder_fetcher::pull", "larder_plugins::reconciler::status"]
                .map(|target| (target, LevelFilter::OFF)),
        ),
    };
    let layer =
        fmt::layer().with_writer(std::io::stderr).with_target(false).log_internal_errors(false);
    let layer = match format {
        Format::Text => layer.boxed(),
        Format::Json => layer.json().flatten_event(true).boxed(),
    };
    // A program that embeds this one may have its own subscriber.
    let _ = tracing_subscriber::registry().with(layer).with(filter).try_init();
}
