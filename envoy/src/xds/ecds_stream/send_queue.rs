//! The order in which a stream's filters are sent.

use std::collections::BTreeMap;

/// Why a filter is to be sent, most urgent first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Priority {
    /// The filter replaces a version that Envoy runs: a denial, a rollback or an upgrade.
    Replacement,
    Plugin,
    StandIn,
    /// Envoy already runs the version in the filter.
    AlreadyRunning,
}

/// Names of one priority leave in the order of their arrival, so that none can starve another.
#[derive(Default)]
pub(super) struct SendQueue {
    names: BTreeMap<Position, String>,
    count: u64,
}

/// A name's priority and its number of arrival.
pub(super) type Position = (Priority, u64);

impl SendQueue {
    /// Adds, moves or removes a name. A name keeps its position while its priority stays the same.
    pub(super) fn set(
        &mut self,
        name: &str,
        position: &mut Option<Position>,
        priority: Option<Priority>,
    ) {
        if position.map(|(priority, _)| priority) == priority {
            return;
        }
        if let Some(old) = position.take() {
            self.names.remove(&old);
        }
        if let Some(priority) = priority {
            self.count += 1;
            self.names.insert(*position.insert((priority, self.count)), name.to_owned());
        }
    }

    pub(super) fn first(&self) -> Option<(Priority, &String)> {
        self.names.first_key_value().map(|((priority, _), name)| (*priority, name))
    }
}
