//! Tests the declared tests and the built-in exchanges with generated modules.

mod declared;
mod mix_ups;
mod parts;
mod regressions;
mod series;
