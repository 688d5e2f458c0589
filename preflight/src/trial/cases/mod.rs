//! What follows the first request: a plugin's declared tests.

pub(super) mod declared;
mod expectations;
#[cfg(test)]
mod tests;
