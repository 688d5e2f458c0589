//! Draws a progress bar for each download, if stderr is a terminal.

use std::collections::HashMap;

use indicatif::{MultiProgress, ProgressBar, ProgressStyle};
use larder_fetcher::{Event, Source};
use parking_lot::Mutex;

#[derive(Default)]
pub(super) struct Progress {
    screen: MultiProgress,
    bars: Mutex<HashMap<Source, ProgressBar>>,
}

impl Progress {
    pub(super) fn on_fetch_event(&self, source: &Source, event: Event) {
        if self.screen.is_hidden() {
            return;
        }
        let mut bars = self.bars.lock();
        match event {
            Event::Downloading { size, .. } => {
                let bar =
                    bars.entry(source.clone()).or_insert_with(|| self.screen.add(bar(source)));
                bar.reset();
                match size {
                    Some(size) => bar.set_length(size),
                    None => bar.unset_length(),
                }
            }
            Event::Received { bytes, .. } => {
                bars.get(source).into_iter().for_each(|bar| bar.inc(bytes))
            }
            Event::Finished { .. } => {
                bars.remove(source).iter().for_each(ProgressBar::finish_and_clear)
            }
            _ => {}
        }
    }

    /// Takes the bars off the screen while `print` runs.
    pub(super) fn suspend<T>(&self, print: impl FnOnce() -> T) -> T {
        self.screen.suspend(print)
    }
}

fn bar(source: &Source) -> ProgressBar {
    let style =
        ProgressStyle::with_template("[{bar:20}] {bytes:>10} / {total_bytes:<10} {wide_msg}");
    let style = style.unwrap_or_else(|_| ProgressStyle::default_bar()).progress_chars("=> ");
    ProgressBar::no_length().with_style(style).with_message(tail(&source.to_string()))
}

/// Keeps the end of a URL, which tells it from others, so that the bar fits in 80 columns.
fn tail(url: &str) -> String {
    match url.char_indices().nth_back(30) {
        Some((at, _)) if at > 0 => format!("…{}", &url[at..]),
        _ => url.to_owned(),
    }
}
