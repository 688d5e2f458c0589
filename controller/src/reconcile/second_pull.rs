//! Makes Istio and Higress pull each release a second time.
//!
//! Their proxies pull once when a resource changes, from any replica. A replica whose watch lags, or
//! which is slow to get the release, still serves the earlier one, and the proxy would keep that. So
//! the record names a time at which the leader changes the resource again.

use std::time::{Duration, SystemTime};

use serde_json::{Value, json};

use crate::resource::{Record, SECOND_PULL};

/// The annotations that make the mesh pull, once that is due.
pub(super) fn due_annotations(record: &Record) -> Option<Value> {
    (record.second_pull_at? <= SystemTime::now()).then(|| json!({SECOND_PULL: null}))
}

/// How long to wait before asking again. An overdue pull waits for a change, and not for a time.
pub(super) fn time_left(record: &Record) -> Option<Duration> {
    let left = record.second_pull_at?.duration_since(SystemTime::now()).ok()?;
    // A tenant can write any time.
    Some(left.min(Record::SECOND_PULL_DELAY))
}
