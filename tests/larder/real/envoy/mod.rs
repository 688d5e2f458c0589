//! Runs plugins in real Envoy.

pub(super) mod delivery;
mod examples;
mod exchanges;
mod fail_closed;
mod lost_cache;
mod preflight;
pub(super) mod relay;
mod rollouts;
mod secrets;
mod status;

use super::*;
