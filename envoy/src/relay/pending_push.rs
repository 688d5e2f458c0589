//! A push that the relay has not yet ACKed or NACKed, and what its answer waits for.

use crate::xds::request::ErrorDetail;

#[derive(Default)]
pub(super) struct PendingPush {
    pub(super) version: String,
    pub(super) nonce: String,
    /// The number of the last response that Envoy was sent before this push arrived.
    pub(super) arrived_after: u64,
    /// The number of the response that forwarded the push's other resources to Envoy, or 0.
    pub(super) forwarded_in: u64,
    /// The names of the push's plugins. They are sorted once the whole push is read.
    pub(super) plugins: Vec<String>,
    /// How many of `plugins`, from the first on, Envoy is known to have answered.
    delivered: usize,
    /// The names of the push's filters that have no remote code.
    pub(super) local_filters: Vec<String>,
    /// Makes the answer a NACK.
    pub(super) nack: Option<ErrorDetail>,
}

impl PendingPush {
    pub(super) fn new(version: String, nonce: String, arrived_after: u64) -> Self {
        Self { version, nonce, arrived_after, ..Self::default() }
    }

    pub(super) fn has_plugin(&self, name: &String) -> bool {
        self.plugins.binary_search(name).is_ok()
    }

    /// Whether every plugin is delivered. A plugin that was delivered once is not checked again.
    pub(super) fn all_delivered(&mut self, is_delivered: impl Fn(&str) -> bool) -> bool {
        let undelivered = self.plugins.iter().skip(self.delivered);
        self.delivered += undelivered.take_while(|name| is_delivered(name)).count();
        self.delivered == self.plugins.len()
    }

    /// Estimates the memory that the push takes, counted in names.
    pub(super) fn size(&self) -> usize {
        (self.plugins.len() + self.local_filters.len()).max(Self::MIN_SIZE)
    }

    pub(super) const MIN_SIZE: usize = 16;
}
