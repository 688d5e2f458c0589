//! Secrets, the gate, the controller and fleets.

pub(crate) mod controller;
pub(crate) mod fleet;
pub(crate) mod gate;
pub(crate) mod secrets;
