//! Formats sizes, counts and times for people, in the terminal and on the status page.

use std::time::{Duration, SystemTime};

pub(crate) fn size(bytes: u64) -> String {
    bytesize::ByteSize(bytes).to_string()
}

/// Gives, for example, "1 module" or "2 modules".
pub(crate) fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

pub(crate) fn ago(time: SystemTime) -> String {
    match time.elapsed().unwrap_or_default() {
        elapsed if elapsed.as_secs() < 60 => "just now".to_owned(),
        elapsed => in_largest_unit(elapsed) + " ago",
    }
}

/// Turns an RFC 3339 timestamp into "5m ago" or "in 5m", and a missing one into "-".
pub(crate) fn relative_time(timestamp: Option<&str>) -> String {
    match timestamp.and_then(|text| humantime::parse_rfc3339(text).ok()).map(|time| time.elapsed())
    {
        None => "-".to_owned(),
        Some(Ok(elapsed)) => in_largest_unit(elapsed) + " ago",
        Some(Err(ahead)) => format!("in {}", in_largest_unit(ahead.duration())),
    }
}

/// Like [`relative_time`], for something that is planned. One that is overdue is under way.
pub(crate) fn due_time(timestamp: Option<&str>) -> String {
    let time = timestamp.and_then(|text| humantime::parse_rfc3339(text).ok());
    if time.is_some_and(|time| time <= SystemTime::now()) {
        "now".to_owned()
    } else {
        relative_time(timestamp)
    }
}

fn in_largest_unit(duration: Duration) -> String {
    match duration.as_secs() {
        seconds @ ..60 => format!("{seconds}s"),
        seconds @ ..3600 => format!("{}m", seconds / 60),
        seconds @ ..86_400 => format!("{}h", seconds / 3600),
        seconds => format!("{}d", seconds / 86_400),
    }
}
