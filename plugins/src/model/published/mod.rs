//! What is offered to Envoy, and what Envoy runs.

pub(super) mod delivery;
pub(super) mod gate_offer;
pub(super) mod proxy;
pub(super) mod publication;
pub(super) mod replace_rule;
pub(super) mod version_label;
