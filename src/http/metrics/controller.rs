//! The metrics of the controller. Only a process that runs one has them.

use larder_controller::{ControllerStatus, ReviewOutcome};
use prometheus_client::{
    metrics::{counter::Counter, family::Family, gauge::Gauge},
    registry::Registry,
};

use super::{Counters, add};

pub(super) struct ControllerMetrics {
    leader: Gauge,
    watch_up: Gauge,
    write_errors: Counter,
    states: Family<[(&'static str, String); 2], Gauge>,
    pub(super) reviews: Counters,
}

impl ControllerMetrics {
    pub(super) fn new(r: &mut Registry) -> Self {
        let metrics = Self {
            leader: add(r, "controller_leader", "1 on the replica that writes", Gauge::default()),
            watch_up: add(
                r,
                "controller_watch_up",
                "0 while a watch of the controller is failing",
                Gauge::default(),
            ),
            write_errors: add(
                r,
                "controller_write_errors",
                "Events and annotations that could not be written",
                Counter::default(),
            ),
            states: add(
                r,
                "resource_state",
                "The state of each plugin of a resource",
                Family::default(),
            ),
            reviews: add(r, "webhook_reviews", "Reviews by the webhook", Family::default()),
        };
        for result in ReviewOutcome::RESULTS {
            drop(metrics.reviews.get_or_create(&[("result", result)]));
        }
        metrics
    }

    pub(super) fn update(&self, status: &ControllerStatus) {
        self.leader.set(status.leader.into());
        self.watch_up.set(status.problems.is_empty().into());
        self.write_errors.inc_by(status.write_errors.saturating_sub(self.write_errors.get()));
        self.states.clear();
        for it in &status.resources {
            // A tenant chooses an entry's name, which must stay plain text in a dashboard or an alert.
            let resource = it
                .resource
                .replace(|c: char| !c.is_ascii_alphanumeric() && !"/._-".contains(c), "_");
            self.states
                .get_or_create(&[("resource", resource), ("state", it.state.to_string())])
                .set(1);
        }
    }
}
